# Three stages, each with its own workers. On Slurm, add: --set slurm.time=4h --set slurm.requeue=5
name: pipeline
envs: {INPUT: "", WORK: ""}  # left empty, it generates a corpus, and works in the job's directory
cluster: {device: cpu}
stages:
  - {name: filter, run: python examples/pipeline.py filter}
  - {name: dedup, run: python examples/pipeline.py dedup, cluster: {threads: 2}}
  - {name: score, run: python examples/pipeline.py score, cluster: {workers: 1}}
