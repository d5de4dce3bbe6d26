"""The acceptance sequence of one node."""
