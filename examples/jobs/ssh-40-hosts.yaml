# Forty hosts with 1, 1, 1, 1 and 4 GPUs, eight times over: 64 ranks, shuffled with the seed 2022.
name: forty-hosts
workdir: examples
run: python all_reduce.py
cluster: {mode: per-gpu, rank_map: 2022}
ssh:
  user: ubuntu
  hosts_file: hosts-40.txt
