"""Slurm: a batch script that ends in one `srun`."""

from __future__ import annotations

import math
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from curator_cluster import files, settings, values
from curator_cluster.errors import BadInput, Outcome, Problem, cluster_failed
from curator_cluster.job import Job, absolute
from curator_cluster.jobfile import JobFile, task
from curator_cluster.jobfile.sections import SBATCH_KEYS
from curator_cluster.platforms import base, shipping
from curator_cluster.platforms.base import Request, Sending, Standing

HONOURED = ("resources.accelerators", "resources.cpus", "resources.memory")
WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")
STOPPED = ("CANCELLED", "TIMEOUT", "PREEMPTED", "DEADLINE")
ENDED = (*STOPPED, "COMPLETED", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL")
OURS = {
    "output": "the job directory holds it",
    "wrap": "use `run`",
    "wait": "use submit --wait",
    "nodes": "use num_nodes",
    "array": "submit one job for each element",
    "parsable": "submit passes it",
}
DEFAULT_WARNING = "300"

# The submitter's copy of the package is used where it lies in the job directory, so that any image
# with Python and Dask will do.
IN_IMAGE = 'if [ -f "$1" ]; then exec "$0" "$1" run; fi; exec "$0" -m curator_cluster run'
DEADLINE = """\
# Slurm gives the job's end in a variable only from 23.02.
deadline=${SLURM_JOB_END_TIME:-$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e)}
if [[ $deadline =~ ^[0-9]+$ ]]; then export CURATOR_CLUSTER_DEADLINE=$deadline; fi"""
VERDICT = """\
# srun reports the highest code of any node. The marker has the job's own.
recorded=$(sed -n 's/^  "exit_code": \\([0-9]*\\),$/\\1/p' "$marker" 2>/dev/null)
status=${recorded:-$status}"""
REQUEUE = """\
if grep -qs '^  "out_of_time": true' "$marker"; then
  if ((${{SLURM_RESTART_COUNT:-0}} < {most})); then
    echo "curator-cluster: out of time; requeueing" >&2
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "curator-cluster: out of time, and not requeued: slurm.requeue allows {most}" >&2
  fi
fi"""


def request(spec: JobFile, job: Job, environ: Mapping[str, str]) -> Request:
    base.needs_run(spec)
    section = spec.sections.get("slurm", {})
    image = spec.option("slurm", "image", values.clean) or spec.image
    runtime = spec.option("slurm", "container", values.choice("pyxis", "apptainer", "none"))
    runtime = runtime or ("pyxis" if image else "none")
    if runtime != "none" and not image:
        raise section["container"].error(f"{runtime} needs an image: give slurm.image or resources.image_id.")
    requeue = spec.option("slurm", "requeue", values.whole(0, 1000)) or 0

    variables = {**spec.variables(), **base.places(job, spec.workdir)}
    if spec.option("slurm", "warn_before", values.seconds(1)):
        variables["CURATOR_CLUSTER_WARN_BEFORE"] = section["warn_before"].text()
    elif requeue:
        variables.setdefault("CURATOR_CLUSTER_WARN_BEFORE", DEFAULT_WARNING)
    options = _options(spec, job, requeue)
    workdir = spec.workdir or Path.cwd()
    launch = _launch(spec, job, options, runtime, image or "", workdir)
    log_dir = settings.resolve({}, {**environ, **spec.envs, **variables}).log_dir
    attempts = (absolute(log_dir) if log_dir else job.directory / "logs") / "attempts"
    script = "\n".join(
        [
            "#!/bin/bash",
            *(f"#SBATCH {_flag(name, value, quoted=True)}" for name, value in options.items()),
            "",
            *base.exports(variables),
            DEADLINE,
            "",
            "trap : TERM  # stay for srun, which needs a moment to stop the nodes in order",
            " \\\n  ".join(map(shlex.join, launch)),
            "status=$?",
            "",
            f'marker={shlex.quote(str(attempts))}/"$SLURM_JOB_ID.${{SLURM_RESTART_COUNT:-0}}.0"/done.json',
            VERDICT,
            *([REQUEUE.format(most=requeue)] if requeue else []),
            'exit "$status"\n',
        ]
    )

    # The flags go on the command line too, because SBATCH_* variables would beat the script's.
    flags = [_flag(name, value) for name, value in options.items()]

    def trial() -> str:
        done = base.call(["sbatch", "--test-only", *flags, "--wrap=true"], 60, env=environ)
        if done.returncode:
            raise BadInput("Slurm would refuse the job:", done.stderr)
        return done.stderr.strip().removeprefix("sbatch: ") or "Slurm would accept the job"

    def send(_: Sending) -> None:
        path = job.directory / "job.sbatch"
        files.publish(path, script.encode(), mode=0o600)  # envs may hold tokens
        if runtime != "none":
            files.publish(job.directory / shipping.PACKAGE, shipping.package())
        done = base.call(["sbatch", "--parsable", *flags, str(path)], 120, env={**environ, **spec.secret_variables()})
        found = re.search(r"^(\d+)(?:;(\S+))?$", done.stdout, re.MULTILINE)
        if done.returncode or not found:
            raise BadInput(f"Slurm refused the job, whose script is {path}.", done.stderr or done.stdout)
        sys.stderr.write(done.stderr)
        job.save({"id": found[1], "cluster": found[2] if "clusters" in options else None})

    return Request(script, send, _warnings(spec, runtime, options), trial)


def _options(spec: JobFile, job: Job, requeue: int) -> dict[str, str | None]:
    """Flags of sbatch. None is a flag with no value."""
    section = spec.sections.get("slurm", {})
    options: dict[str, str | None] = {
        "job-name": " ".join(spec.name.split()),
        "nodes": str(spec.num_nodes or 1),
        "ntasks-per-node": "1",
        "chdir": str(spec.workdir or Path.cwd()),
        "output": str(job.output) if "\\" in str(job.output) else str(job.output).replace("%", "%%"),
        "open-mode": "append",
    }
    options |= {
        key: ",".join(values.clean(i.text()) for i in section[key].items()) for key in SBATCH_KEYS if key in section
    }
    if "time" in section:
        options["time"] = section["time"].parse(time_limit)
    gpus = spec.option("slurm", "gpus", values.whole(0, 1024))
    if gpus := spec.gpus if gpus is None else gpus:
        kind = spec.option("slurm", "gpu_type", values.clean)
        options.setdefault("gres", f"gpu:{kind}:{gpus}" if kind else f"gpu:{gpus}")
    cpus = spec.option("slurm", "cpus", task.cpus) or spec.cpus
    memory = spec.option("slurm", "memory", task.memory) or spec.memory
    extra = _extra_options(spec)
    if cpus:
        options["cpus-per-task"] = str(math.ceil(cpus.number))
    elif not {"cpus-per-task", "cpus-per-gpu", "oversubscribe"} & extra.keys():
        options["exclusive"] = None  # or Slurm would grant one CPU on each node
    if memory:
        options["mem"] = f"{math.ceil(memory.number * 1024)}M"
    elif "exclusive" in options and not {"mem-per-cpu", "mem-per-gpu"} & extra.keys():
        options["mem"] = "0"
    if requeue:
        options["requeue"] = None
    if "min_nodes" in spec.cluster:
        options["no-kill"] = None
    options = {name: value for name, value in {**options, **extra}.items() if value != "false"}
    for name, value in options.items():
        if value and not value.isprintable():
            raise BadInput(f"{spec.path}: sbatch's --{name} cannot hold a line break or a control character.")
    return options


def _extra_options(spec: JobFile) -> dict[str, str | None]:
    """`slurm.options`: a mapping, or a list of flags as they are typed."""
    section = spec.sections.get("slurm", {}).get("options")
    if not section:
        return {}
    if isinstance(section.value, dict):
        entries = [(name, item.text().strip(), item) for name, item in section.value.items()]
    else:
        typed = [(re.split(r"[= ]", item.text().strip(), maxsplit=1), item) for item in section.items()]
        entries = [(parts[0], "".join(parts[1:]).strip(), item) for parts, item in typed]
    options = {}
    for key, value, item in entries:
        name = key.strip().lstrip("-").lower().replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise item.error(f"{key!r} is not the long name of an sbatch option, such as mail-type.")
        if name in OURS:
            raise item.error(f"--{name} cannot be set here: {OURS[name]}.")
        switch = {"": None, "true": None, "false": "false"}
        options[name] = switch.get(value.lower(), value)
    return options


def time_limit(typed: str) -> str:
    """Slurm's own forms, in which a bare number is minutes; or a time with a unit."""
    word = values.clean(typed)
    if re.fullmatch(r"(\d{1,4}-)?\d{1,7}(:\d\d?){0,2}|(?i:infinite|unlimited)", word, re.ASCII):
        return word
    try:
        return str(math.ceil(values.seconds(1)(word) / 60))
    except ValueError:
        raise ValueError("use a time such as 04:00:00, 2-00:00:00 or 4h") from None


def _flag(name: str, value: str | None, *, quoted: bool = False) -> str:
    if quoted and value and not re.fullmatch(r"[\w@%+=:,./-]+", value):
        value = '"' + re.sub(r'(["\\#])', r"\\\1", value) + '"'
    return f"--{name}" if value is None else f"--{name}={value}"


def _launch(
    spec: JobFile, job: Job, options: Mapping[str, str | None], runtime: str, image: str, workdir: Path
) -> list[list[str]]:
    """The srun command, in lines. Sites change srun's defaults, so each one that matters is spelled out."""
    nodes = options["nodes"]
    srun = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--export=ALL"]
    srun += ["--kill-on-bad-exit=0", "--wait=0"]
    # Before 23.11, srun does not inherit the first of these.
    srun += [_flag(name, options[name]) for name in ("cpus-per-task", "no-kill") if name in options]
    python = spec.option("slurm", "python", values.clean)
    if runtime == "none":
        return [srun, [python or sys.executable, "-m", "curator_cluster", "run"]]

    listed = spec.sections.get("slurm", {}).get("mounts")
    typed = [mount for item in (listed.items() if listed else ()) for mount in item.parse(values.names)]
    pairs = [(str(workdir),) * 2, (str(job.directory),) * 2, *((m.source, m.target) for m in spec.local_mounts)]
    for path in (path for pair in pairs for path in pair):
        if set(path) & set(",:") or not path.startswith("/"):
            raise BadInput(f"{path!r} cannot be mounted in a container: use an absolute path with no comma or colon.")
    mounts = ",".join(dict.fromkeys([*map(":".join, pairs), *(m if ":" in m else f"{m}:{m}" for m in typed)]))
    inside = ["sh", "-c", IN_IMAGE, python or "python3", str(job.directory / shipping.PACKAGE)]
    is_file = image.startswith(("/", ".", "~")) or image.endswith((".sqsh", ".sif")) or Path(image).exists()
    image = str(absolute(image)) if is_file else image
    if runtime == "pyxis":
        registry, _, rest = image.partition("/")
        if not is_file and rest and re.search(r"[.:]", registry) and not re.search("#|://", image):
            image = f"{registry}#{rest}"  # enroot's spelling
        return [srun, [f"--container-image={image}", f"--container-mounts={mounts}"], inside]
    source = image if is_file or "://" in image else f"docker://{image}"
    gpus = ["--nv"] if any("gpu" in f"{name}={value}" for name, value in options.items() if name[0] == "g") else []
    return [srun, ["apptainer", "exec", *gpus, "--bind", mounts, "--pwd", str(workdir), source], inside]


def _warnings(spec: JobFile, runtime: str, options: Mapping[str, str | None]) -> list[str]:
    section = spec.sections.get("slurm", {})
    contained = runtime != "none"
    honoured = [*HONOURED, "file_mounts", *(["resources.image_id"] if contained else [])]
    warnings = spec.unhonoured("Slurm" if contained else "Slurm with no container", honoured)
    warnings += [
        f"{mount.item.where}Slurm cannot provide file_mounts' {mount.target}: only local paths, in a container."
        for mount in spec.mounts
        if not (contained and mount.is_local)
    ]
    warnings += [
        f"{section[key].where}slurm.{key} is ignored with no container."
        for key in ("image", "mounts")
        if key in section and not contained
    ]
    if spec.gpus and not {"gpu_type", "gres", "constraint", "gpus"} & section.keys():
        warnings.append(
            f"{spec.resources['accelerators'].where}each site has its own names for GPUs, so Slurm is asked for "
            f"{spec.gpus} of any kind. For {spec.accelerator} only, set slurm.gpu_type or slurm.constraint."
        )
    if re.fullmatch(r"\d+:\d+", options.get("time") or ""):
        warnings.append(f"Slurm reads the time {options['time']} as minutes and seconds. For hours, add :00.")
    return warnings


def poll(job: Job) -> Standing:
    return standing(job.record["id"], job.record.get("cluster"))


def standing(job_id: str, cluster: str | None = None) -> Standing:
    """squeue needs no accounting database, and knows a job until a few minutes after its end."""
    words = ["squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T|%r"]
    try:
        done = base.call(words + ([f"--clusters={cluster}"] if cluster else []), 30)
    except Problem as trouble:
        return Standing("unknown", str(trouble))
    found = re.search(r"^([A-Z_]+)\|(.*)$", done.stdout, re.MULTILINE)
    if not found:
        forgotten = not done.returncode or "Invalid job id" in done.stderr
        return Standing("ended", "Slurm no longer lists it") if forgotten else Standing("unknown", done.stderr.strip())
    state, reason = found.groups()
    if state not in ENDED:
        why = state if reason == "None" else f"{state} ({reason})"
        return Standing("queued", why) if state in WAITING else Standing("running", state)
    said = f"Slurm ended the job as {state} before it wrote a marker."
    return Standing("ended", state, Outcome("interrupted", 143, said) if state in STOPPED else cluster_failed(said))


def cancel(job: Job) -> None:
    cluster, job_id = job.record.get("cluster"), job.record.get("id", job.directory.name)
    done = base.call(["scancel", *([f"--clusters={cluster}"] if cluster else []), job_id], 60)
    if done.returncode:
        raise Problem("Slurm refused to cancel the job.", done.stderr)
