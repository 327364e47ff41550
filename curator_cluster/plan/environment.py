"""The variables that a job's processes get."""

from __future__ import annotations

import os
import shlex
import sys
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from curator_cluster.jobdir.job import INSIDE, Layout
from curator_cluster.machine.placement import Placement
from curator_cluster.masking import SECRET_ENV, SECRET_NAMES
from curator_cluster.plan import Plan
from curator_cluster.settings import SETTINGS, Settings, shell_text, values
from curator_cluster.settings.variables import (
    ACTIVATED,
    BATCH_OUTPUTS,
    BATCH_STARTED,
    BROKER,
    CODE_HOOK,
    CODE_VARIABLES,
    ENV_NAMES,
    JOIN,
    PLAIN_TASK,
    PREFIX,
    PYTHON,
    SNAPSHOT,
    STAGE,
    STAGES,
    SUBMITTED_IN,
)

ADDED = "CURATOR_CLUSTER_ADDED"  # what a job set, so that a job started from inside it can drop that
STEP = "CURATOR_CLUSTER_STEP"
OUTER_JOB_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_", "SKYPILOT_NODE_", "SKYPILOT_NUM_")
WAY_TO_SLURM = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
OUTER_JOB_NAMES = (
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "CLUSTER_SPEC"),
    *(
        BATCH_OUTPUTS,
        BATCH_STARTED,
        BROKER,
        JOIN,
        STAGE,
        STAGES,
        PLAIN_TASK,
        ENV_NAMES,
        SECRET_NAMES,
        SNAPSHOT,
        SUBMITTED_IN,
    ),
)

# Each of these libraries would otherwise start a thread for every CPU of the machine, in every process.
THREAD_POOLS = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
    *("NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS", "POLARS_MAX_THREADS", "OPENCV_FOR_THREADS_NUM"),
    *("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"),
    "RAYON_NUM_THREADS",  # Hugging Face's tokenizers, and other Rust libraries
)
# Where libraries keep what they compile; by default, in the home directory.
CACHES = (
    *("CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "LIBCUDF_KERNEL_CACHE_PATH", "NUMBA_CACHE_DIR"),
    *("TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "MPLCONFIGDIR"),
)

# cuDF 25.04 left GPUDirect Storage to KvikIO, whose setting has the opposite sense.
KVIKIO_MODES = {"OFF": "ON", "GDS": "AUTO", "KVIKIO": "AUTO", "ALWAYS": "OFF"}


def is_nested(environ: Mapping[str, str]) -> bool:
    """Whether we run under a job's command, rather than in a Slurm step that such a command started."""
    return environ.get(STEP) == _step(environ)


def is_in_ray_job(environ: Mapping[str, str]) -> bool:
    """Whether this is the command of a job, or of a stage, whose engine is Ray."""
    names_ray = environ.get(SETTINGS["engine"].variables[0]) == "ray"  # a Dask stage may inherit that from its job
    return INSIDE in environ and names_ray and "DASK_SCHEDULER_ADDRESS" not in environ


def _step(environ: Mapping[str, str]) -> str:
    return f"{environ.get('SLURM_JOB_ID', '')}.{environ.get('SLURM_STEP_ID', '')}"


def noting(environ: Mapping[str, str], added: Iterable[str]) -> dict[str, str]:
    """`environ`, with a note of which variables are a job's own."""
    fingerprints = [_fingerprint(name, environ[name]) for name in added if name != ADDED]
    return {**environ, ADDED: " ".join(fingerprints)}


def _fingerprint(name: str, value: str) -> str:
    return f"{name}:{zlib.crc32(os.fsencode(value)) & 0xFFFF:x}"  # too short to help guess a secret


def without_inherited(environ: Mapping[str, str]) -> dict[str, str]:
    """Drop what an earlier job set, unless the user has given it a new value since."""
    environ, noted = _without_pinned_code(environ), set(environ.get(ADDED, "").split())
    inherited = {name for name, value in environ.items() if _fingerprint(name, value) in noted}
    return _without(environ, (inherited - {"PATH", "HOME"}) | {ADDED, INSIDE, STEP})


def _without_pinned_code(environ: Mapping[str, str]) -> dict[str, str]:
    if CODE_HOOK not in environ:
        return dict(environ)
    others = [entry for entry in environ.get("PYTHONPATH", "").split(os.pathsep) if entry != environ[CODE_HOOK]]
    kept = _without(environ, {*CODE_VARIABLES, "PYTHONPATH"})
    return kept | ({"PYTHONPATH": os.pathsep.join(others)} if any(others) else {})


def outside_any_job(environ: Mapping[str, str]) -> dict[str, str]:
    """For a job that is submitted from inside another: `environ` less all that describes the outer one."""
    kept = without_inherited(environ)
    if INSIDE not in environ and "SLURM_JOB_ID" not in environ:
        return kept
    of_platform = {name for name in kept if name.startswith(OUTER_JOB_PREFIXES)} | set(OUTER_JOB_NAMES)
    return _without(kept, (of_platform | _variables_of(SETTINGS)) - {*WAY_TO_SLURM, "BASE_JOB_DIR"})


def for_nested_run(environ: Mapping[str, str]) -> dict[str, str]:
    """The outer job's command must not be ours too, or it would start itself for ever."""
    what_runs = _variables_of(["command", "script_path", "setup", "mode"])
    ours = {name for name in _variables_of(SETTINGS) if name.startswith(PREFIX)}
    return _without(without_inherited(environ), what_runs | ours)


def _variables_of(settings: Iterable[str]) -> set[str]:
    return {variable for name in settings for variable in SETTINGS[name].variables}


def _without(environ: Mapping[str, str], dropped: set[str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if name not in dropped}


def for_job(settings: Settings, placement: Placement, layout: Layout, environ: Mapping[str, str]) -> dict[str, str]:
    added = {SETTINGS[name].alias: str(path) for name, path in layout.paths().items()}
    added["WORKER_LOG"] = str(layout.worker_log(placement.rank))
    if deadline := settings.deadline or placement.deadline:
        added[SETTINGS["deadline"].variables[0]] = str(deadline)
    secrets = values.variables(environ.get(SECRET_ENV, "{}"))
    own = settings.env or {}
    if ACTIVATED in environ:  # they were set before `activate`, which may have added to them
        own = {name: environ.get(name, value) for name, value in own.items()}
    added = _without(added, set(settings.untouchable))
    added |= _without({"SKYPILOT_TASK_ID": placement.task_id or layout.job_dir.name}, set(settings.env_names))
    if names := dict.fromkeys([*secrets, *environ.get(SECRET_NAMES, "").split()]):  # SkyPilot sets the values itself
        added[SECRET_NAMES] = " ".join(names)
    return {**own, **secrets, **added, INSIDE: str(layout.attempt.directory), STEP: _step(environ)}


def for_stage(name: str) -> dict[str, str]:
    return {STAGE: name} if name else {}


def for_caches(environ: Mapping[str, str], folder: Path) -> dict[str, str]:
    """With a home that cannot be written, caches go to `folder`. The user's own values stay."""
    home = environ.get("HOME") or os.path.expanduser("~")
    if os.access(home, os.W_OK):
        return {}
    has_downloads = os.path.isdir(f"{home}/.cache")  # such as models, which can still be read there
    names = CACHES if has_downloads else (*CACHES, "XDG_CACHE_HOME")
    return {name: str(folder / name.lower()) for name in names if not environ.get(name)}


def for_python(environ: Mapping[str, str], aliases: Path) -> dict[str, str]:
    """Give children this very package, and this very Python if the user named it. It may write to `aliases`."""
    result = {}
    package = Path(__file__).parents[__name__.count(".")]
    if package.is_file():  # the submitter's zip file, which must beat any release that is installed here
        result["PYTHONPATH"] = _in_front(str(package), environ.get("PYTHONPATH"))
    if environ.get(PYTHON):
        folder = Path(sys.executable).parent
        result["PATH"] = _in_front(str(folder), environ.get("PATH", os.defpath))
        for name in ("python", "python3"):
            if (folder / name).resolve() != Path(sys.executable).resolve():  # as beside /usr/bin/python3.12
                aliases.mkdir(exist_ok=True)
                (aliases / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
                (aliases / name).chmod(0o700)
                result["PATH"] = _in_front(str(aliases), result["PATH"])
    return result


def _in_front(entry: str, search_path: str | None) -> str:
    others = search_path.split(os.pathsep) if search_path else []
    return os.pathsep.join(dict.fromkeys([entry, *others]))


def nested_run_warnings(environ: Mapping[str, str]) -> list[str]:
    """`environ` is that of a `run` under a job's command."""
    if environ.get("GROUP_WORLD_SIZE", "1") != "1" or environ.get("LOCAL_WORLD_SIZE", "1") != "1":
        return [shell_text.OWN_CLUSTER_ON_EACH_NODE] if environ.get("RANK") == "0" else []
    return [shell_text.OWN_CLUSTER_BESIDE_OURS] if "DASK_SCHEDULER_ADDRESS" in environ else []


def with_device(environ: Mapping[str, str], settings: Settings, plan: Plan) -> dict[str, str]:
    """What the command, the scheduler and the workers must agree on."""
    tasks_own = {name: value for name, value in environ.items() if name in settings.untouchable}
    return _with_device(environ, plan) | tasks_own


def _with_device(environ: Mapping[str, str], plan: Plan) -> dict[str, str]:
    result = {**environ, "DEVICE": plan.device}
    if plan.device != "gpu":
        return result
    result["CUDA_VISIBLE_DEVICES"] = ",".join(plan.gpu_ids)
    result.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # CUDA then counts GPUs as NVML and Slurm do
    if plan.ray_memory:  # the rest is for dask-cuda's workers
        return result
    result["CUDF_SPILL"] = "on" if plan.cudf_spill else "off"
    no_initialize = values.clean(result.pop("RAPIDS_NO_INITIALIZE", "")).lower()
    if no_initialize not in ("0", "false", "off", "no"):
        result["RAPIDS_NO_INITIALIZE"] = "1"  # RAPIDS takes any value, even 0, for yes
    if policy := values.clean(result.pop("LIBCUDF_CUFILE_POLICY", "")).upper():
        result["LIBCUDF_CUFILE_POLICY"] = policy
        if policy in KVIKIO_MODES:
            result.setdefault("KVIKIO_COMPAT_MODE", KVIKIO_MODES[policy])
    return result
