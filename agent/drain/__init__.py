"""Keeping the node's state in Slurm in step with its gate."""
