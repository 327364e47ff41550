"""Facts about this machine: its place in the job, its CPUs, memory, GPUs and network."""
