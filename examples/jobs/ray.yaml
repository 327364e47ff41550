# curator-cluster submit examples/jobs/ray.yaml --wait
# The environment needs NeMo Curator 1.x. For its container, add `image:` and `python:` under slurm.
name: curate-ray
num_nodes: 2
workdir: .
run: python examples/curate_ray.py
cluster: {engine: ray}
slurm:
  time: 4:00:00
