"""A job file as the options of sbatch, and the variables of the submitter's that sbatch may see."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path

from curator_cluster import settings
from curator_cluster.errors import BadInput
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.jobfile import JobFile
from curator_cluster.jobfile.sections import SBATCH_KEYS
from curator_cluster.platforms import base
from curator_cluster.platforms.slurm import size
from curator_cluster.protocol import credentials
from curator_cluster.settings import values

Options = dict[str, str | None]  # None is a flag with no value

CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
OURS = {
    "output": "the job directory holds it",
    "wrap": "use `run`",
    "wait": "use submit --wait",
    "nodes": "use num_nodes",
    "array": "submit one job for each element",
    "parsable": "submit passes it",
}

# sbatch reads SBATCH_* variables as options. A flag beats the variable of the same option, and most
# others are the site's or the user's fair defaults. These would make the job something else.
NEVER_FROM_VARIABLES = (
    *("ARRAY_INX", "WAIT", "ERROR", "INPUT", "OVERCOMMIT"),
    *("CONTAINER", "CONTAINER_ID", "CONTAINER_TYPE"),
)
# Where the file has one of these options, these variables would add to it or clash with it.
RIVALS = {
    ("gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"): (
        *("GRES", "GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK", "TRES_PER_TASK"),
    ),
    ("cpus-per-task", "cpus-per-gpu", "mincpus"): ("CPUS_PER_GPU", "TRES_PER_TASK"),
    ("mem", "mem-per-cpu", "mem-per-gpu"): ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"),
    ("requeue", "no-requeue"): ("REQUEUE", "NO_REQUEUE"),
    ("oversubscribe",): ("EXCLUSIVE",),
}


def of(spec: JobFile, job: JobDirectory, environ: Mapping[str, str]) -> Options:
    if "\\" in str(job.output):  # how to keep one differs between releases, and the newest have no way
        raise BadInput(
            f"Slurm drops a backslash from the path of a job's output, so it cannot write to {job.directory.parent}: "
            "rename that folder, or set BASE_JOB_DIR to another."
        )
    section = spec.sections.get("slurm", {})
    options: Options = {
        "job-name": " ".join(spec.name.split()),
        "nodes": str(spec.num_nodes or 1),
        "ntasks-per-node": "1",
        "chdir": str(spec.workdir or Path.cwd()),
        "output": str(job.output).replace("%", "%%"),
        "open-mode": "append",
    }
    options |= {
        key: ",".join(values.clean(i.text()) for i in section[key].items()) for key in SBATCH_KEYS if key in section
    }
    if "time" in section:
        options["time"] = section["time"].parse(time_limit)
    gpus = spec.option("slurm", "gpus", values.whole(0, 1024))
    if gpus is None and "gres" not in section:
        base.needs_gpus(spec, "Slurm")
    if gpus := spec.gpus if gpus is None else gpus:
        kind = spec.option("slurm", "gpu_type", values.clean)
        options.setdefault("gres", f"gpu:{kind}:{gpus}" if kind else f"gpu:{gpus}")
    extra = _extra_options(spec)
    sizes, too_small = size.options(spec, extra, clusters(spec, environ))
    options |= sizes
    if too_small:
        extra["exclude"] = ",".join(filter(None, [extra.get("exclude") or options.get("exclude"), *too_small]))
    if spec.option("slurm", "requeue", values.whole(0, 1000)):
        options["requeue"] = None
    if {"min_nodes", "max_nodes", "release_idle"} & spec.cluster.keys():
        options["no-kill"] = None
    if {"ntasks", "ntasks-per-gpu", "ntasks-per-core", "ntasks-per-socket"} & extra.keys():
        del options["ntasks-per-node"]  # they size the allocation; the step still has one task on each node
    for kind, ids in (("afterany", spec.after_any), ("afterok", spec.after)):
        if ids:
            extra["dependency"] = ",".join(filter(None, [":".join([kind, *ids]), extra.get("dependency")]))
    if extra.get("dependency"):
        options["kill-on-invalid-dep"] = "yes"  # by default, Slurm keeps such a job queued for ever
    if export := extra.get("export") or environ.get("SBATCH_EXPORT"):
        extra["export"] = _exported(spec, export, environ)
    options = {name: value for name, value in {**options, **extra}.items() if value != "false"}
    for name, value in options.items():
        if value and CONTROL_CHARACTER.search(value):
            raise BadInput(f"{spec.path}: sbatch's --{name} cannot hold a line break or a control character.")
    return options


def clusters(spec: JobFile, environ: Mapping[str, str]) -> str | None:
    """Where sbatch will send the job, unless that is this machine's own cluster."""
    extra = _extra_options(spec)
    named = (extra.get("clusters"), extra.get("cluster"), environ.get("SLURM_CLUSTERS"), environ.get("SBATCH_CLUSTERS"))
    return next(filter(None, named), None)


def _extra_options(spec: JobFile) -> Options:
    """`slurm.options`: a mapping, or a list of flags as they are typed."""
    section = spec.item("slurm", "options")
    if not section:
        return {}
    if isinstance(section.value, dict):
        entries = [(name, item.text().strip(), item) for name, item in section.value.items()]
    else:
        typed = [(re.split(r"[= ]", values.clean(item.text()), maxsplit=1), item) for item in section.items()]
        entries = [(parts[0], values.clean("".join(parts[1:])), item) for parts, item in typed]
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


def flags(options: Options) -> list[str]:
    return [flag(name, value) for name, value in options.items()]


def flag(name: str, value: str | None, *, quoted: bool = False) -> str:
    return f"--{name}" if value is None else f"--{name}={in_directive(value) if quoted and value else value}"


def in_directive(value: str) -> str:
    """A value as an #SBATCH line must spell it."""
    return value if re.fullmatch(r"[\w@%+=:,./-]+", value) else '"' + re.sub(r'(["\\#])', r"\\\1", value) + '"'


def environment(spec: JobFile, options: Options, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables for sbatch itself, and so for the job."""
    given = {*options, "gres"} if "gpus" in spec.sections.get("slurm", {}) else set(options)  # `gpus: 0` too
    dropped = {*NEVER_FROM_VARIABLES}
    for ours, rivals in RIVALS.items():
        if given.intersection(ours):
            dropped.update(rivals)
    dropped = {f"SBATCH_{name}" for name in dropped}
    return {**{name: value for name, value in environ.items() if name not in dropped}, **spec.secret_variables()}


def _exported(spec: JobFile, asked: str, environ: Mapping[str, str]) -> str:
    """A site may keep the login node's variables from jobs. Our settings and the secrets must still arrive."""
    if asked.upper().split(",")[0] == "ALL":
        return asked
    known = [name for setting in settings.SETTINGS.values() for name in setting.variables]
    needed = [*(name for name in (*known, credentials.SECRET_VARIABLE) if name in environ), *spec.secret_variables()]
    if asked.upper() in ("NONE", "NIL"):
        return ",".join(needed) or asked
    return ",".join([asked, *needed])
