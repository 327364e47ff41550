# Warned ten minutes before each time limit, and requeued up to five times.
name: long-run
run: python examples/resumable.py 36000
slurm: {time: 4h, cpus: 1, warn_before: 10m, requeue: 5}
