"""One job file on the fake clouds: its command sees what it sees on any other platform."""

import json

import yaml

from support.clouds import AS_LIST
from support.platform_parity import TASK_VALUES, made, task


def test_the_values_cover_skypilots_schema(cloud):
    schema = cloud.start("sky", "schema").json()
    public = {where: {key for key in keys if not key.startswith("_")} for where, keys in schema.items()}
    assert public == {where: set(keys) for where, keys in TASK_VALUES.items()}


def test_skypilot_gets_them_as_they_were_meant(cloud):
    asked = {"accelerators": "L4:0.5", "memory": "4x"}
    result = made("skypilot", {**task(gpus="l4:0.5", memory="4x"), "secrets": ["secrets:global.TOKEN"]})
    assert yaml.safe_load(result.text)["secrets"] == {"secrets:global.TOKEN": None}
    (parsed,) = cloud.start("sky", "parse", cloud.write("out.yaml", result.text.encode())).json()
    assert yaml.safe_load(result.text)["resources"] == asked
    assert parsed["resources"]["accelerators"] == {"L4": 0.5}


def test_a_rest_body_is_sent_whole(cloud):
    around = {"displayName": "from REST", "labels": {"team": "a"}, "encryptionSpec": {"kmsKeyName": "k"}}
    body = {**around, "name": "projects/1/locations/us-a1/customJobs/2", "jobSpec": yaml.safe_load(AS_LIST)}
    cloud.cli("submit", cloud.write("body.json", json.dumps(body)), "--project", "p", "--wait").exits(5)
    (job,) = cloud.vertex.jobs.values()
    del job["labels"]["curator-cluster-id"]
    assert {key: job[key] for key in around} == around
