# curator-cluster submit examples/jobs/local.yaml --wait
name: curate
run: python examples/curate.py
cluster: {device: cpu}
