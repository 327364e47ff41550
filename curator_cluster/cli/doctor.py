"""Checks that take seconds here and would cost a wait in the queue there."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import importlib.util
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from curator_cluster import __version__, jobfile, plan, settings, text
from curator_cluster.engines.dask.client import connection
from curator_cluster.errors import BAD_INPUT, BadInput, Problem
from curator_cluster.jobdir.job import Layout
from curator_cluster.jobfile import JobFile, stages
from curator_cluster.jobs.submit import submitter
from curator_cluster.machine import network, resources
from curator_cluster.node.scratch import Disk, Scratch
from curator_cluster.platforms import detect

OLDEST_DASK = (2025, 2)
FILES_PER_WORKER = 10
PROGRAMS = {"slurm": "sbatch", "ssh": "ssh", "skypilot": "sky"}


class Doctor:
    def __init__(self) -> None:
        self.failed = False

    def check(self, title: str, findings: Callable[[], Iterator[str]]) -> None:
        """The first finding says what is so, and any further ones are warnings."""
        try:
            for index, finding in enumerate(findings()):
                self._print("warn" if index else "ok", title, finding)
        except Problem as problem:
            self.failed = True
            self._print("FAIL", title, str(problem))

    @staticmethod
    def _print(verdict: str, title: str, finding: str) -> None:
        color = {"ok": "green", "warn": "yellow", "FAIL": "red"}[verdict]
        finding = finding.strip().replace("\n", "\n" + " " * 19)
        click.echo(f"{click.style(verdict.ljust(4), fg=color)}  {title:<11}  {finding}")


def examine(file: Path | None, on: str | None) -> int:
    doctor = Doctor()
    doctor.check("versions", _versions)
    specs: list[JobFile] = []

    def job_file() -> Iterator[str]:
        assert file
        spec = jobfile.read(file, os.environ)
        specs.append(spec)
        yield f"{spec.name}, {spec.mode_in_words}"

    if not file:
        _this_machine(doctor, settings.resolve({}, os.environ))
    else:
        doctor.check("job file", job_file)
    for spec in specs:
        platforms = submitter.choose(spec, on) if on or not spec.sections else spec.sections
        for name in platforms:
            doctor.check(name, functools.partial(_platform, spec, name))
            if name == "local":
                _this_machine(doctor, stages.allocations(spec)[0].settings_on_nodes(os.environ))
    return BAD_INPUT if doctor.failed else 0


def _versions() -> Iterator[str]:
    found = {}
    for name in ("dask", "distributed", "dask-cuda", "ray", "jupyterlab"):
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    dask, distributed = (tuple(found.get(name, "0.0").split(".")[:2]) for name in ("dask", "distributed"))
    if dask != distributed or tuple(map(int, dask)) < OLDEST_DASK:
        have = ", ".join(f"{name} {found.get(name, 'is missing')}" for name in ("dask", "distributed"))
        raise BadInput(f"{have}: both must be one release, 2025.2 or later. Run pip install -U 'dask[distributed]'.")
    yield ", ".join(
        [f"Python {platform.python_version()}", f"curator-cluster {__version__}", *map(" ".join, found.items())]
    )


def _platform(spec: JobFile, name: str) -> Iterator[str]:
    submission = submitter.plan(spec, [name])
    request = submission.requests[name]
    _writable(submission.job.directory, "BASE_JOB_DIR")
    if name in PROGRAMS and not shutil.which(PROGRAMS[name]):
        raise BadInput(
            f"the file is valid, but there is no `{PROGRAMS[name]}` here: submit from a machine that has it."
        )
    if name == "vertex" and not (
        importlib.util.find_spec("google") and importlib.util.find_spec("google.cloud.aiplatform_v1")
    ):
        raise BadInput("the file is valid, but Google's client is missing: pip install 'curator-cluster[vertex]'.")
    yield request.trial() if request.trial else "the request is valid"
    yield from submission.warnings


def _this_machine(doctor: Doctor, resolved: settings.Settings) -> None:
    resolved = resolved.expanded(os.environ)
    placement = detect.refine(detect.locate(os.environ), resolved, os.environ)
    layout = Layout.of(resolved, placement)

    def given() -> Iterator[str]:
        plan.check(resolved, placement)
        yield ", ".join(resolved.origins.values()) or "all are at their defaults"
        yield from resolved.warnings

    def interfaces() -> Iterator[str]:
        address = network.own_address(resolved, placement)
        yield f"{network.interface_of(address)} ({address}), of {', '.join(network.interfaces())}"

    def directories() -> Iterator[str]:
        for name, path in layout.paths().items():
            _writable(path, settings.SETTINGS[name].alias)
        scratch = Scratch.create(resolved, layout, os.environ, placement.name)
        spill, warnings = scratch.for_spilling(resolved, connection.temporary_directory(), placement.name, os.environ)
        free = Disk.under(spill).free
        scratch.remove()
        yield f"jobs in {layout.job_dir.parent}; scratch in {spill.parent}, with {text.size(free)} free"
        yield from warnings.values()

    def workers(chosen: settings.Settings) -> Iterator[str]:
        valid = dataclasses.replace(chosen, errors=(), interface=None)  # those have been reported
        made = plan.make(valid, placement, plan.survey(valid, placement, os.environ))
        limit = resources.raise_open_files()
        if limit < 64 + FILES_PER_WORKER * made.workers:
            raise BadInput(f"{made.workers} workers need more than the {limit} open files allowed: raise `ulimit -Hn`.")
        pools = "".join(f"; GPU {p.gpu.id} ({p.gpu.name}) gets a pool of {text.size(p.size)}" for p in made.pools)
        each = f" with {text.size(made.memory_limit)} each" if made.memory_limit else ""
        size = f"{made.workers} on {made.device} ({made.device_why}){each}{pools}"
        if made.ray_memory:
            store = f"an object store of {text.size(made.ray_memory.object_store)}"
            gpus = f"{text.count(len(made.gpu_ids), 'GPU')} ({made.device_why})"
            size = f"Ray with {text.count(made.workers, 'CPU')}, {gpus} and {store}"
        yield f"{size}; {limit} open files allowed"
        yield from made.warnings.values()
        if chosen.script_path and not os.path.isfile(chosen.script_path):
            yield f"{chosen.named('script_path')}={chosen.script_path!r} does not exist here."

    for title, findings in (("settings", given), ("interface", interfaces), ("directories", directories)):
        doctor.check(title, findings)
    for stage in resolved.each_stage:
        doctor.check(f"stage {stage.name}" if stage.name else "workers", functools.partial(workers, stage.settings))


def _writable(path: Path, setting: str) -> None:
    nearest = next(folder for folder in path.parents if os.path.exists(folder))
    if not nearest.is_dir() or not os.access(path if os.path.exists(path) else nearest, os.W_OK):
        raise BadInput(f"{path} cannot be written: set {setting} to a place that you own.")
