"""Putting healthctl on a node (`setup`), and examining the result (`doctor`)."""
