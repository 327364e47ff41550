"""The job file: SkyPilot's task YAML with our sections, or a Vertex AI `workerPoolSpecs` file."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from curator_cluster import user_files
from curator_cluster.errors import BadInput
from curator_cluster.jobfile import changes, document, resolved, sections, stages, task, worker_pools
from curator_cluster.jobfile.document import Item, bare
from curator_cluster.jobfile.model import JobFile
from curator_cluster.provenance.redaction import PLACEHOLDER
from curator_cluster.settings import values

__all__ = ["JobFile", "laid_over", "of_document", "parse", "read", "secrets_without_value"]


def read(
    path: Path, environ: Mapping[str, str], overrides: Mapping[str, str] | None = None, sets: Sequence[str] = ()
) -> JobFile:
    """`environ` fills variables that the file leaves empty, and `overrides` beat the file's. `sets` are KEY=VALUE."""
    return parse(user_files.read_text(path), path, environ, overrides or {}, sets)


def parse(
    content: str, path: Path, environ: Mapping[str, str], overrides: Mapping[str, str], sets: Sequence[str] = ()
) -> JobFile:
    root = document.load(content, str(path))
    for entry in sets:
        root = changes.apply(root, entry)
    for key, value in resolved.by_key(root) if "<masked:" in content else ():
        if (masked := PLACEHOLDER.search(value)) and key.rpartition(".")[2] not in overrides:
            hint = "use `submit --again` with its job's directory, which asks for the value"
            raise BadInput(f"{path}: {key} holds {masked[0]}, as a job's record does: {hint}.")
    return of_document(root, path, environ, overrides)


def laid_over(spec: object, keys: Mapping[str, Any], environ: Mapping[str, str]) -> JobFile:
    """`spec` is a file's path or a mapping. `keys` beat its own, as those of a stage do."""
    if isinstance(spec, Mapping):
        root, path = changes.from_python(spec, "job"), Path("job")
    elif isinstance(spec, str | os.PathLike):
        root, path = document.load(user_files.read_text(Path(spec)), str(Path(spec))), Path(spec)
    else:
        raise BadInput(f"spec must be the path of a job file or a mapping with its keys, not a {type(spec).__name__}.")
    return of_document(
        stages.laid_over(root, changes.from_python(keys, root.file)) if keys else root, path, environ, {}
    )


def secrets_without_value(root: Item) -> list[str]:
    """Less those that the file tells SkyPilot's server to look up."""
    listed = next((item for key, item in root.mapping().items() if bare(key) == "secrets"), None)
    stored = task.secrets(listed, {}, {})[1] if listed else {}
    return [name for name, item in stored.items() if item.value == name]


def of_document(root: Item, path: Path, environ: Mapping[str, str], overrides: Mapping[str, str]) -> JobFile:
    root = worker_pools.unwrapped(root)
    job = dataclasses.replace(_less_stages(root, path, environ, overrides), document=root)
    keys = {key: item for key, item in root.mapping().items() if bare(key) != "stages"}
    for listed in (item for key, item in root.mapping().items() if key not in keys and item.value is not None):
        rest = dataclasses.replace(root, value=keys)
        job = stages.add(job, rest, listed, lambda whole: _less_stages(whole, path, environ, overrides))
        break
    sections.check_engines(job)
    if not (job.engine or job.run or job.stages or "script_path" in job.cluster or job.vertex_spec):
        raise BadInput(f"{job.path} has no `run`: add a command, or add `cluster:` to hold a Dask cluster.")
    return job


def _less_stages(root: Item, path: Path, environ: Mapping[str, str], overrides: Mapping[str, str]) -> JobFile:
    form = worker_pools if worker_pools.fits(root) else task
    ours = ["activate", "snapshot", "cluster", *sections.PLATFORM_KEYS]
    if form is task:
        ours.append("stages")
    keys = root.section((*form.KEYS, *ours))
    job = form.read(path, {key: item for key, item in keys.items() if key in form.KEYS}, environ, overrides)
    # `cluster:` with nothing under it still counts, so the sections are taken from the root.
    present = {key.strip().lower(): item for key, item in root.mapping().items()}
    own = {name: present[name].section(known) for name, known in sections.PLATFORM_KEYS.items() if name in present}
    job = dataclasses.replace(job, sections=own, activate=keys["activate"].text() if "activate" in keys else "")
    job = dataclasses.replace(job, snapshot="snapshot" in keys and keys["snapshot"].parse(values.boolean))
    job = sections.with_cluster(job, present.get("cluster"))
    _check_encoding(job)
    return job


def _check_encoding(job: JobFile) -> None:
    """What comes from the command line, the environment or the file system may hold any bytes."""
    texts = {f"the value of {name}": value for name, value in {**job.envs, **job.secrets}.items()}
    texts |= {"the file's name, which names the job,": job.name, "the path of workdir": str(job.workdir)}
    texts |= {f"the source of {mount.target}": mount.source for mount in job.mounts}
    for what, value in texts.items():
        if not values.is_utf8(value):
            raise BadInput(f"{job.path}: {what} is not UTF-8 text, and no platform takes that: convert it.")
