"""What this machine is and has: its place in the job, its CPUs, memory, GPUs and network."""
