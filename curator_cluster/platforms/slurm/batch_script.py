"""The batch script of a job file: its options, its variables, and a few calls into the shell library."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from curator_cluster import files
from curator_cluster.errors import BadInput
from curator_cluster.jobdir.job import JobDirectory, Layout, absolute
from curator_cluster.jobfile import JobFile
from curator_cluster.platforms import activation, base, shipping
from curator_cluster.platforms.slurm.options import Options, flag
from curator_cluster.settings import paths, values
from curator_cluster.settings.variables import JOIN
from curator_cluster.slurm import library


@dataclass(frozen=True)
class Runtime:
    """Where the entrypoint runs on the nodes."""

    container: str  # pyxis, apptainer or none
    image: str
    python: str | None  # if the file names one
    brings_package: bool  # then any Python with Dask will do

    @classmethod
    def of(cls, spec: JobFile) -> Runtime:
        image = spec.option("slurm", "image", values.clean) or spec.image or ""
        container = spec.option("slurm", "container", values.choice("pyxis", "apptainer", "none"))
        container = container or ("pyxis" if image else "none")
        if container != "none" and not image:
            item = spec.sections["slurm"]["container"]
            raise item.error(f"{container} needs an image: give slurm.image or resources.image_id.")
        python = spec.option("slurm", "python", values.clean)
        return cls(container, image, python, bool(container != "none" or python or spec.activate))

    @property
    def interpreter(self) -> str:
        return self.python or ("python3" if self.brings_package else sys.executable)

    def variables(self, spec: JobFile) -> dict[str, str]:
        return activation.variables(spec, self.python, sees_our_python=self.container == "none")


def render(
    spec: JobFile,
    job: JobDirectory,
    layout: Layout,
    late: Mapping[str, str],
    runtime: Runtime,
    options: Options,
    variables: Mapping[str, str],
) -> str:
    """`late` has those of the layout's paths that hold variables, by their setting."""
    requeues = spec.option("slurm", "requeue", values.whole(0, 1000))
    lines = [
        "#!/bin/bash",
        *directives(options),
        *preamble(job, variables),
        *([f"if [[ -z ${{{JOIN}:-}} ]]; then {shlex.join(spec.after_check)}; fi"] if spec.after_check else []),
        *places(spec, job, layout, late, runtime),
        *(["survives_lost_nodes=1"] if "no-kill" in options else []),
        *([f"max_requeues={requeues}"] if requeues else []),
        last_line(spec, job, runtime),
    ]
    return "".join(f"{line}\n" for line in lines)


def warning_variables(spec: JobFile) -> dict[str, str]:
    """For `slurm.warn_before`, if the file has it."""
    if not spec.option("slurm", "warn_before", values.seconds(1)):
        return {}
    return {"CURATOR_CLUSTER_WARN_BEFORE": spec.sections["slurm"]["warn_before"].text()}


def directives(options: Options) -> list[str]:
    return [f"#SBATCH {flag(name, value, quoted=True)}" for name, value in options.items()]


def preamble(job: JobDirectory, variables: Mapping[str, str]) -> list[str]:
    return ["set -eu", "", *base.exports(variables), "", f"source {shlex.quote(str(job.directory / library.NAME))}"]


def places(spec: JobFile, job: JobDirectory, layout: Layout, late: Mapping[str, str], runtime: Runtime) -> list[str]:
    """The lines that set `log_dir`, and that describe the container."""
    return [
        *([] if "log_dir" in late else [f"log_dir={shlex.quote(str(layout.log_dir))}"]),
        *(f"{name}=$(whole_path {shlex.quote(path)})" for name, path in late.items()),
        *(_container(spec, job, layout, late, runtime) if runtime.container != "none" else []),
    ]


def last_line(spec: JobFile, job: JobDirectory, runtime: Runtime, python: str | None = None) -> str:
    """`python` is shell text that stands in place of the runtime's interpreter."""
    program = [str(job.directory / shipping.PACKAGE)] if runtime.brings_package else ["-m", "curator_cluster"]
    entrypoint = [*map(shlex.quote, activation.wrapper(spec)), python or shipping.quoted(runtime.interpreter)]
    return f'run_job "$log_dir" {" ".join(entrypoint)} {shlex.join([*program, "run"])}'


def publish(script: str, path: Path, runtime: Runtime, *, is_first: bool = True) -> None:
    """Writes a batch script into its job's directory, with the files that it needs there."""
    files.publish(path, script.encode(), mode=0o600)  # envs may hold tokens
    if is_first:
        files.publish(path.parent / library.NAME, library.FILE.read_bytes())
    if runtime.brings_package and (is_first or not files.is_listed(path.parent / shipping.PACKAGE)):
        files.publish(path.parent / shipping.PACKAGE, shipping.package())


def _container(
    spec: JobFile, job: JobDirectory, layout: Layout, late: Mapping[str, str], runtime: Runtime
) -> list[str]:
    workdir = str(spec.workdir or Path.cwd())
    typed = spec.options("slurm", "mounts", values.names)
    pairs = [(workdir, workdir), *((mount.source, _in_container(mount.target, workdir)) for mount in spec.local_mounts)]
    written = [layout.log_dir, layout.profiles_dir]
    written += [file.parent for file in (layout.done_marker, layout.scheduler_file, layout.scheduler_log)]
    outside = [str(folder) for folder in dict.fromkeys(written) if not folder.is_relative_to(job.directory)]
    for path in (*(path for pair in pairs for path in pair), str(job.directory), *outside):
        if set(path) & set(",:") or not path.startswith("/"):
            raise BadInput(f"{path!r} cannot be mounted in a container: use an absolute path with no comma or colon.")
    _refuse_missing_buckets(spec, workdir, typed)
    scratch = [spec.envs[name] for name in ("DASK_TEMPORARY_DIRECTORY", "TMPDIR") if name in spec.envs]
    if (own := spec.cluster.get("scratch_dir", "")) != paths.fill_in(own, spec.envs):
        scratch.append(paths.fill_in(own, spec.envs))
    commands = [
        ["add_mounts", ",".join([*map(":".join, pairs), *typed, f"{job.directory}:{job.directory}"])],
        *(["mount_writable", folder] for folder in outside),
    ]
    return [
        *map(shlex.join, commands),
        *(
            f'mount_writable "${name}"' if name.endswith("_dir") else f'mount_writable "${{{name}%/*}}"'
            for name in late
        ),
        shlex.join(["mount_scratch", "/tmp", "/var/tmp", *scratch]),
        'log_dir=$(on_host "$log_dir")',
        f"container=({shlex.join([f'use_{runtime.container}', _image(runtime), workdir])})",
    ]


def _refuse_missing_buckets(spec: JobFile, workdir: str, mounts: Sequence[str]) -> None:
    """What the job writes to a folder that only its container has is gone at the end."""
    targets = [target or source for source, target, *_ in (f"{mount}:".split(":") for mount in mounts)]
    lasting = [_in_container(folder, workdir) for folder in (".", "~", *targets)]
    for mount in (mount for mount in spec.mounts if not (mount.is_local or mount.copy)):
        if not any(map(Path(_in_container(mount.target, workdir)).is_relative_to, lasting)):
            raise mount.item.error(
                f"Slurm cannot mount a bucket, so what the job writes to {mount.target} would vanish with its "
                f"container: add FOLDER:{mount.target} to slurm.mounts."
            )


def _in_container(target: str, workdir: str) -> str:
    """A mount's target as an absolute path. Both runtimes keep the user's home directory."""
    return os.path.normpath(os.path.join(workdir, os.path.expanduser(target)))


def _image(runtime: Runtime) -> str:
    """A file's whole path, or an address that Apptainer takes. `pyxis_image` spells the rest for pyxis."""
    image = runtime.image.removeprefix("file://")
    is_address = "://" in image
    if not is_address and (
        image.startswith(("/", ".", "~")) or image.endswith((".sqsh", ".sif")) or Path(image).exists()
    ):
        return str(absolute(image))
    if runtime.container == "pyxis":
        return image
    return (image if is_address else "docker://" + re.sub("^docker:(?=.*[/:])", "", image)).replace("#", "/")
