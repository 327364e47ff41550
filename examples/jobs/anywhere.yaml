# One job for every platform. Put in your own hosts, image, project and bucket, and then:
#   curator-cluster submit examples/jobs/anywhere.yaml --on skypilot,vertex --wait
name: count-unique
num_nodes: 2
resources: {cpus: 4+, image_id: "docker:python:3.12"}
workdir: examples
run: python3 count_unique.py
cluster: {device: cpu}
slurm: {time: 10m, container: none}
ssh: {hosts: [node1, node2]}
vertex:
  project: my-project
  regions: [us-central1, europe-west4, asia-east1]
  staging: gs://my-bucket/staging
