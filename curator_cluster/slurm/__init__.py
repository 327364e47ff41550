"""Every call to Slurm, every parser of its output and variables, and the shell library of the batch scripts."""
