# Eight hosts of eight GPUs: 64 ranks, in order. The hosts are in an MPI-style hostfile.
name: eight-by-eight
workdir: examples
run: python all_reduce.py
cluster: {mode: per-gpu}
ssh:
  user: ubuntu
  hosts_file: hosts-8x8.txt
