# Three stages, each with its own workers. On Slurm, add: --set slurm.time=4h --set slurm.requeue=5
name: pipeline
envs:
  INPUT: ""       # a folder, a pattern or a URL; left empty, it generates a corpus
  WORK: ""        # a folder or a URL; left empty, it works in the job's directory
  MIN_WORDS: 20
  MAX_FAILED: 0   # how many bad inputs may be set aside
  ORPHANS: ""     # keep or remove, once an input is gone
cluster: {device: cpu}
stages:
  - {name: filter, run: python examples/pipeline.py filter}
  - {name: dedup, run: python examples/pipeline.py dedup, cluster: {threads: 2}}
  - {name: score, run: python examples/pipeline.py score, cluster: {workers: 1}}
