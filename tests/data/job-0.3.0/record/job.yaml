num_nodes: 2
snapshot: true
envs:
  LANGUAGE_ID: en
cluster:
  workers: 1
slurm:
  time: 10
stages:
- name: clean
  run: python clean.py
- name: takedown
  run: rm in/gone.txt && python clean.py && exit 7
name: job
workdir: /var/tmp/stored
