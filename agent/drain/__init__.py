"""Keeping the node's state in Slurm in step with its gate. `controller.step` decides; `link` carries it out."""
