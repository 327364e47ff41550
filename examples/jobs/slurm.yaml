# curator-cluster submit examples/jobs/slurm.yaml --wait
# To run it in a container, add `image: /path/to/image.sqsh` under slurm.
name: curate
num_nodes: 2
workdir: .
run: python examples/curate.py
cluster: {device: cpu}
slurm:
  time: 4:00:00
