"""The rules for the job's size: when to ask Slurm for a node, and when to give one back."""
