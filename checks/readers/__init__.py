"""Readers of the node that several checks share."""
