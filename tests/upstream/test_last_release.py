"""Programs, job files and scripts that were written from the manual of the last release, 0.2.0, still work."""

import re
import shutil
import sys

import pytest

from support import environments
from support.harness import HOLDING, until
from support.scale import held, queue

# Run by each release's own Python. Each setting is tried with every text, under each of its variables.
OFFERED = """
    import inspect, json
    import curator_cluster as cc
    from curator_cluster import cli, errors, settings
    from curator_cluster.jobfile.sections import PLATFORM_KEYS

    TYPED = ["0", "2", "90", "on", "No", "auto", "cpu", "GPU", "tcp", "per-gpu", "interface", "72GiB", "0.9", "90%"]
    TYPED += ["5m", "1:30:00", "0,2,1", "eth0", "a.b c", '{"A": "b"}']
    offered = [*cc.__all__, *(f"{key}: {value}" for key, values in PLATFORM_KEYS.items() for value in values)]
    for function in (cc.connect, errors.Problem):
        parameters = enumerate(inspect.signature(function).parameters.values())
        offered += [f"{function.__name__} {at} {one.name} {one.kind} {one.default}" for at, one in parameters]
    for name, command in cli.main.commands.items():
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        for at, one in enumerate(arguments):
            counts = [0] * (not one.required) + ([1, 2] if one.nargs < 0 else [one.nargs])
            offered += [f"{name} argument {at} takes {count}" for count in counts]
        for option in (one for one in command.params if one not in arguments):
            offered += [f"{name} {flag} {option.is_flag} {option.multiple} {option.required}" for flag in option.opts]
    for name, declared in settings.SETTINGS.items():
        for variable in declared.variables:
            for typed in TYPED:
                read = settings.resolve({}, {variable: typed})
                if name in read.origins:
                    offered.append(f"{variable}={typed} gives {name} {getattr(read, name)!r}")
    print(json.dumps(offered))
"""


def test_every_command_flag_variable_and_function_of_the_release_means_the_same(box):
    script = box.write("offered.py", OFFERED)
    old, new = (box.start(python, script).json() for python in (environments.released() / "python", sys.executable))
    assert {"logs -f True False False", "DEVICE=GPU gives device 'gpu'"} <= set(old)
    assert set(old) - set(new) == {"PROTOCOL=tcp gives protocol 'tcp'"}  # an upgrade step of the changelog


def test_the_releases_job_files_ask_for_the_same(box):
    """Those of its examples and its manual, on each platform that they have a section for."""
    source = environments.released_source()
    shutil.copytree(source / "examples", box.dir / "examples")
    for index, block in enumerate(re.findall(r"```yaml\n(.*?)```", (source / "docs/job-files.md").read_text(), re.S)):
        box.write(f"examples/jobs/manual-{index}.yaml", block)
    compared = 0
    for file in sorted(box.dir.glob("examples/jobs/*.yaml")):
        for platform in re.findall(r"^(slurm|ssh|vertex):", file.read_text(), re.MULTILINE) or ["local"]:
            words = ["submit", file, "--on", platform, "--dry-run"]
            old, new = box.start(environments.released() / "curator-cluster", *words), box.cli(*words)
            asked = asked_for(old.exits(0).stdout)
            assert asked, old.stdout
            assert asked - asked_for(new.exits(0).stdout) == set(), (file.name, platform)
            compared += 1
    assert compared == 16


def asked_for(request):
    """Its machines, its ranks and links, and its settings."""
    machines = (
        r"^#SBATCH (?!--output).*|(?:machineType|acceleratorType|acceleratorCount|replicaCount|imageUri)\W+[\w-]+"
    )
    settings = r"CURATOR_CLUSTER_(?:COMMAND|SETUP|MODE|DEVICE|RANK_MAP|RMM_POOL_SIZE|WARN_BEFORE)=.*"
    return set(
        re.findall(rf"{machines}|{settings}|^\d+ +\S+ +\d.*|^[a-z]+ +[a-z]+ +\d+ +[\d.]+$", request, re.MULTILINE)
    )


@pytest.mark.extras
def test_the_releases_example_gives_its_result(box):
    shutil.copytree(environments.released_source() / "examples", box.dir / "examples")
    box.cli("submit", "examples/jobs/local.yaml", "--wait").exits(0).says("8450 are unique")


def copy_the_releases_scripts(slurm):
    for name in ("start-slurm.sh", "container-entrypoint.sh"):
        slurm.write(f"scripts/{name}", (environments.released_source() / "scripts" / name).read_bytes())


@pytest.mark.parametrize("environ", [{}, {"CURATOR_CLUSTER_MIN_NODES": 1}], ids=["plain", "by the marker"])
def test_the_releases_job_script_runs_this_package(slurm, environ):
    copy_the_releases_scripts(slurm)
    script = slurm.script("sys.exit(Client().submit(abs, -7).result())")
    assert slurm.sbatch("scripts/start-slurm.sh", "python", script, env=environ)[0] == 7
    slurm.ended("failed", 7)


def test_a_job_of_the_releases_script_grows_and_shrinks(slurm):
    copy_the_releases_scripts(slurm)
    words = ["scripts/start-slurm.sh", "python", slurm.script(HOLDING)]
    slurm.main = slurm.queue(*words, env={"CURATOR_CLUSTER_WORKERS": 1})
    for nodes in (1, 3):
        slurm.cli("scale", slurm.main, "--nodes", nodes).exits(0)
        until(lambda: len(held(slurm)) == slurm.status(slurm.main)["workers"] == nodes, f"{nodes} nodes")  # noqa: B023
    slurm.release()
    slurm.cli("wait", slurm.main).exits(0)
    until(lambda: not queue(slurm), "an empty queue")
