"""The batch script of a job file: shell functions that the job scripts have too, and one `srun`."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from curator_cluster.errors import BadInput
from curator_cluster.jobdir.job import JobDirectory, Layout, absolute
from curator_cluster.jobfile import JobFile
from curator_cluster.platforms import activation, base, shipping
from curator_cluster.platforms.slurm.options import Options, flag
from curator_cluster.settings import paths, values
from curator_cluster.settings.variables import JOIN

DEFAULT_WARNING = """\
# Warn five minutes before the time limit, but no sooner than halfway.
half=$(((${SLURM_JOB_END_TIME:-0} - $(date +%s)) / 2))
export CURATOR_CLUSTER_WARN_BEFORE=$((half > 0 && half < 300 ? half : 300))"""
VERDICT = """\
# srun reports the highest code of any node. The marker has the job's own.
marker=$log_dir/attempts/$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}.0/done.json
recorded=$(sed -n 's/^  "exit_code": \\([0-9]*\\),$/\\1/p' "$marker" 2>/dev/null)
status=${recorded:-$status}"""
REQUEUE = """\
ran_out_of_time() {{ grep -qs '^  "out_of_time": true' "$1"; }}
if ran_out_of_time "$marker"; then
  used=0  # Slurm counts a preemption as a restart too
  for ((restart = 0; restart < ${{SLURM_RESTART_COUNT:-0}}; restart++)); do
    if ran_out_of_time "$log_dir/attempts/$SLURM_JOB_ID.$restart.0/done.json"; then used=$((used + 1)); fi
  done
  if ((used < {most})); then
    echo "curator-cluster: out of time; requeueing" >&2
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "curator-cluster: out of time, and not requeued: slurm.requeue allows {most}" >&2
  fi
fi"""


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


def shell_functions(*names: str) -> str:
    texts = [(resources.files(__package__) / name).read_text() for name in names]
    return "".join(text.partition("\n")[2] + "\n" for text in texts)  # the first line is for shellcheck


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
    program = [str(job.directory / shipping.PACKAGE)] if runtime.brings_package else ["-m", "curator_cluster"]
    entrypoint = [*map(shlex.quote, activation.wrapper(spec)), shipping.quoted(runtime.interpreter)]
    entrypoint += map(shlex.quote, [*program, "run"])
    no_kill = " --no-kill" if "no-kill" in options else ""
    requeue = spec.option("slurm", "requeue", values.whole(0, 1000))
    functions, preparation = ["step.sh", "broker.sh"], ['prepare_step "$log_dir"']
    if runtime.container != "none":
        functions += ["image.sh", "container.sh"]
        preparation = _container(spec, job, layout, late, runtime)
    if requeue and "CURATOR_CLUSTER_WARN_BEFORE" not in variables:
        preparation.append(DEFAULT_WARNING)
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {flag(name, value, quoted=True)}" for name, value in options.items()),
        "",
        *base.exports(variables),
        "",
        shell_functions(*functions),
        "exit_if_too_late",
        *([f"if [[ -z ${{{JOIN}:-}} ]]; then {shlex.join(spec.after_check)} || exit; fi"] if spec.after_check else []),
        *([] if "log_dir" in late else [f"log_dir={shlex.quote(str(layout.log_dir))}"]),
        *(f"{name}=$(whole_path {shlex.quote(path)}) || exit" for name, path in late.items()),
        *preparation,
        "trap : TERM USR1 USR2  # stay for srun, which needs a moment to stop the nodes in order",
        'start_broker "$log_dir"',
        f'"${{srun[@]}}"{no_kill} "${{before[@]}}" {" ".join(entrypoint)}',
        "status=$?",
        "stop_broker",
        "",
        VERDICT,
    ]
    if requeue:
        lines.append(REQUEUE.format(most=requeue))
    return "\n".join([*lines, 'exit "$status"\n'])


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
        'prepare_step "$log_dir"',
        shlex.join([f"use_{runtime.container}", _image(runtime), workdir]),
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
    """Both runtimes keep the user's home directory."""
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
