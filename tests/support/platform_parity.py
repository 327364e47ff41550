"""One job file with a section for each platform."""

import json
from pathlib import Path

from curator_cluster import jobfile, platforms
from curator_cluster.jobdir.job import JobDirectory
from support.harness import ROOT

JOB = JobDirectory(Path("/jobs/j"))
SECTIONS = {"ssh": {"hosts": ["a", "b", "c"]}, "vertex": {"image": "i", "staging": "gs://bucket", "regions": "us-a1"}}


def made(platform, tree, *sets, **overrides):
    spec = jobfile.parse(json.dumps(tree), Path("job.yaml"), {}, overrides, sets)
    return platforms.named(platform).request(spec, JOB, {})


def task(**resources):
    return {"run": "x", "resources": resources, **SECTIONS}


# The rule: a value for each key of SkyPilot's schema and of Vertex AI's CustomJob.
TASK_VALUES = {
    "": {
        "name": "other",
        "workdir": str(ROOT / "examples/jobs"),
        "num_nodes": 2,
        "setup": "y",
        "run": "y",
        "envs": {"A": "b"},
        "secrets": {"A": "b"},
        "resources": {"ports": 80},
        "event_callback": "y",
        "job": {"wait_for_scheduling_timeout": "1h"},
        "file_mounts": {"/other": "gs://other"},
        "service": {"replicas": 1},
        "pool": {"workers": 1},
        "managed_secrets": ["A"],
        "inputs": {"gs://a": 1},
        "outputs": {"gs://a": 1},
        "volumes": {"/v": "v"},
        "config": {"docker": {"run_options": "-t"}},
        "volume_mounts": [{"path": "/v"}],
        "api_server_access": False,
        "file_mounts_mapping": {"a": "b"},
    },
    "resources": {
        "cloud": "gcp",
        "region": "us-c1",
        "zone": "us-c1-a",
        "infra": "gcp",
        "cpus": 16,
        "memory": 100,
        "instance_type": "n1-highmem-8",
        "use_spot": True,
        "job_recovery": "FAILOVER",
        "volumes": [{"path": "/v"}],
        "disk_size": 200,
        "ephemeral_storage": 9,
        "disk_tier": "high",
        "network_tier": "best",
        "ports": 80,
        "local_disk": "nvme:100+",
        "max_hourly_cost": 2,
        "labels": {"a": "b"},
        "image_id": "docker:other",
        "accelerator_args": {"tpu_vm": True},
        "autostop": 5,
        "priority": 5,
        "priority_class": "high",
        "accelerators": "L4",
        "any_of": [{"cpus": 16}, {"cpus": 8}],
        "ordered": [{"cpus": 16}, {"cpus": 8}],
    },
    "file_mounts./data": {
        "name": "kept",
        "source": "gs://other",
        "store": "gcs",
        "persistent": False,
        "mode": "COPY",
        "type": "DATASET_RO",
        "config": {"mount": {"read_only": True}},
    },
}
