"""The requests for Vertex AI and SkyPilot, and the states that they report."""

import base64
import re

import pytest
import yaml

from curator_cluster.errors import BadInput
from curator_cluster.platforms import accelerators, detect
from curator_cluster.protocol import credentials
from support.job_files import request


@pytest.mark.parametrize("platform", ["local", "slurm", "ssh", "vertex", "skypilot"])
def test_no_dry_run_shows_a_secret(platform):
    content = (
        "run: x\nsecrets: {PLAIN: hunter2, ODD: hunter2$}\nvertex: {image: i, staging: 'gs://bucket'}\nssh: {hosts: a}"
    )
    shown = request(platform, content).text
    packed = re.search(r"PACKED\s+value: (\S+)", shown)
    assert "hunter2" not in shown + (base64.b64decode(packed[1]).decode() if packed else "")


@pytest.mark.parametrize(
    ("keys", "refused"),
    [
        ("secrets: {A: b}", "its secrets"),
        ("num_nodes: 2", "the key that its nodes share"),
        ("num_nodes: 2\ncluster: {secret_file: 'gs://bucket/secret'}", None),
        ("", None),
    ],
)
def test_with_no_staging_folder_a_vertex_job_that_has_secrets_is_refused(keys, refused):
    content = f"run: x\nvertex: {{image: i}}\n{keys}"
    if refused:
        with pytest.raises(BadInput, match=f"a bucket to carry {refused} .*vertex.staging: gs://"):
            request("vertex", content)
    else:
        assert credentials.SECRET_VARIABLE + "\n" not in request("vertex", content).text


def test_the_table_agrees_with_the_real_clients_enum():
    from google.cloud import aiplatform_v1

    theirs = {kind.name for kind in aiplatform_v1.AcceleratorType if kind.name.startswith("NVIDIA")}
    assert {entry.vertex for entry in accelerators.TABLE} == theirs - {"NVIDIA_TESLA_K80"}  # retired


def machine_for(resources, extra=""):
    spec = yaml.safe_load(request("vertex", f"run: x\nresources: {{{resources}}}\nvertex: {{image: i{extra}}}").text)
    return spec["workerPoolSpecs"][0]["machineSpec"], spec.get("scheduling")


@pytest.mark.parametrize(
    "name", ["A100-80GB", "A100_80GIB", "NVIDIA_A100_80GB", "a100-80gb", "NVIDIA_TESLA_A100_80GIB", "A100 80G"]
)
def test_every_spelling_of_the_80_gb_a100_gets_its_own_enum_and_machine(name):
    expected = {"machineType": "a2-ultragpu-2g", "acceleratorType": "NVIDIA_A100_80GB", "acceleratorCount": 2}
    assert machine_for(f"accelerators: '{name}:2'", ", flex_start: true") == (expected, {"strategy": "FLEX_START"})


@pytest.mark.parametrize(
    ("resources", "machine"),
    [
        ("accelerators: 'A100:16'", "a2-megagpu-16g"),
        ("accelerators: L4, cpus: 10+", "g2-standard-12"),
        ("accelerators: L4, memory: 100+", "g2-standard-32"),
        ("accelerators: 'V100:2', cpus: 16", "n1-standard-16"),
        ("accelerators: 'V100:2', memory: 100", "n1-highmem-16"),
        ("cpus: 8", "n1-standard-8"),
    ],
)
def test_cpus_and_memory_choose_among_the_valid_machines(resources, machine):
    assert machine_for(resources)[0]["machineType"] == machine


@pytest.mark.parametrize(
    ("resources", "words"),
    [
        ("accelerators: 'L4:3'", "counts of 1, 2, 4, 8, not 3"),
        ("accelerators: Z9000", "A100, A100-80GB, L4"),
        ("accelerators: V100, cpus: 16+", r"The valid ones are n1-standard-4 \(4 CPUs"),
        ("accelerators: A100-80GB, instance_type: a2-highgpu-1g", "valid ones are a2-ultragpu-1g"),
    ],
)
def test_an_impossible_machine_is_refused_with_the_valid_ones(resources, words):
    with pytest.raises(BadInput, match=words):
        machine_for(resources)


def test_skypilot_is_detected_before_slurm():
    environ = {"SKYPILOT_NODE_RANK": "1", "SKYPILOT_NODE_IPS": "10.0.0.1\n10.0.0.2", "SLURM_JOB_ID": "4"}
    place = detect.locate(environ)
    assert (place.platform, place.rank, place.size, place.leader[0]) == ("skypilot", 1, 2, "10.0.0.1")
