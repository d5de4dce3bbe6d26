"""Taking racks and pods through every phase of an acceptance, as Slurm jobs."""
