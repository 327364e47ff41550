name: stored
run: |
  python -c "from distributed import Client; import sys, time
  print(\"the task gave\", Client().submit(lambda: time.sleep(4) or 3).result()); sys.exit(7)"
cluster: {device: cpu, workers: 1}
