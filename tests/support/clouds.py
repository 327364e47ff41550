"""Job files for the fake clouds, and a check that nothing still bills."""

import json

POOL = """\
machineSpec: {machineType: n1-standard-16, acceleratorType: NVIDIA_TESLA_V100, acceleratorCount: 2}
replicaCount: 1
containerSpec:
  imageUri: example.com/train:1
  command: [sh, -c]
  args: ['echo "$GREETING from /gcs/my-bucket/in"; exit $0', 5]
  env: [{name: GREETING, value: hello}]
"""
AS_MAPPING = "workerPoolSpecs:\n" + "".join(f"  {line}\n" for line in POOL.splitlines())
AS_LIST = AS_MAPPING.replace("\n  ", "\n    ").replace("    machineSpec", "  - machineSpec")


def job_file(cloud, vertex=(), **content):
    section = {"project": "p", "regions": ["us-a1", "us-b1"], "image": "i", "staging": "gs://bucket/s", **dict(vertex)}
    return cloud.write("job.yaml", json.dumps({**content, "vertex": section}))


def no_cluster_is_billing(cloud):
    assert list((cloud.dir / "sky").glob("*")) == []
