"""The acceptance sequence of one node, and the table that merges the results of many."""
