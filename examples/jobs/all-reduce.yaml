# One process for each GPU, with torchrun's variables and no Dask.
name: all-reduce
num_nodes: 2
resources: {accelerators: "A100:2"}
run: python examples/all_reduce.py
cluster: {mode: per-gpu}
slurm: {time: 10m}
