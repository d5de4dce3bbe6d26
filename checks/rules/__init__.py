"""Judging that several checks share. Like a judge, it does no I/O."""
