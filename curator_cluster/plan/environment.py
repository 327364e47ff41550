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
from curator_cluster.settings import (
    ACTIVATED,
    BATCH_OUTPUTS,
    BATCH_STARTED,
    BROKER,
    ENV_NAMES,
    JOIN,
    PLAIN_TASK,
    PREFIX,
    PYTHON,
    SETTINGS,
    STAGE,
    STAGES,
    Settings,
    shell_text,
    values,
)

ADDED = "CURATOR_CLUSTER_ADDED"  # what a job set, so that a job started from inside it can drop that
STEP = "CURATOR_CLUSTER_STEP"
DASHBOARD_LINK = "DASK_DISTRIBUTED__DASHBOARD__LINK"
OUTER_JOB_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_", "SKYPILOT_NODE_", "SKYPILOT_NUM_")
OUTER_JOB_NAMES = (
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "CLUSTER_SPEC"),
    *(BATCH_OUTPUTS, BATCH_STARTED, BROKER, JOIN, STAGE, STAGES, PLAIN_TASK, ENV_NAMES, SECRET_NAMES),
)
# Slurm's commands read these as if they were flags: filters, another cluster, another format.
SLURM_FLAG_PREFIXES = ("SQUEUE_", "SCANCEL_", "SCONTROL_", "SACCT_", "SINFO_")
SLURM_FLAG_NAMES = ("SLURM_CLUSTERS", "SLURM_BITSTR_LEN", "SLURM_DEBUG_FLAGS", "SLURM_JSON", "SLURM_YAML")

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
# Read while a process starts, so Dask's own pre-spawn-environ comes too late for forked workers.
WORKER_DEFAULTS = {
    **dict.fromkeys(THREAD_POOLS, "1"),
    "MALLOC_TRIM_THRESHOLD_": "65536",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",  # a thread would not survive the fork
}
HASH_SEED = "6640"  # Dask's own: hash() must agree between workers for a shuffle to be right

# cuDF 25.04 left GPUDirect Storage to KvikIO, whose setting has the opposite sense.
KVIKIO_MODES = {"OFF": "ON", "GDS": "AUTO", "KVIKIO": "AUTO", "ALWAYS": "OFF"}


def is_nested(environ: Mapping[str, str]) -> bool:
    """Whether we run under a job's command, rather than in a Slurm step that such a command started."""
    return environ.get(STEP) == _step(environ)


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
    noted = set(environ.get(ADDED, "").split())
    inherited = {name for name, value in environ.items() if _fingerprint(name, value) in noted}
    return _without(environ, (inherited - {"PATH", "HOME"}) | {ADDED, INSIDE, STEP})


def outside_any_job(environ: Mapping[str, str]) -> dict[str, str]:
    """For a job that is submitted from inside another: `environ` less all that describes the outer one."""
    kept = without_inherited(environ)
    if INSIDE not in environ and "SLURM_JOB_ID" not in environ:
        return kept
    of_platform = {name for name in kept if name.startswith(OUTER_JOB_PREFIXES)} | set(OUTER_JOB_NAMES)
    return _without(kept, (of_platform | _variables_of(SETTINGS)) - {"SLURM_CONF", "BASE_JOB_DIR"})


def for_slurm_commands(environ: Mapping[str, str]) -> dict[str, str]:
    """For whatever asks Slurm about a job or ends one: `environ` less all that would change the question."""
    flags = {name for name in environ if name.startswith(SLURM_FLAG_PREFIXES)} | set(SLURM_FLAG_NAMES)
    return {**_without(environ, flags), "SLURM_TIME_FORMAT": "%s"}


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


def for_security(protocol: str, key_file: Path) -> dict[str, str]:
    if protocol != "tls":
        return {}
    # Every key is set: a key, cipher or version from the user's own configuration would not fit our certificate.
    files = [
        "CA_FILE",
        "SCHEDULER__CERT",
        "SCHEDULER__KEY",
        "WORKER__CERT",
        "WORKER__KEY",
        "CLIENT__CERT",
        "CLIENT__KEY",
    ]
    keys = {**dict.fromkeys(files, str(key_file)), "CIPHERS": "None", "MAX_VERSION": "None"}
    return {f"DASK_DISTRIBUTED__COMM__TLS__{key}": value for key, value in keys.items()}


def for_dashboard(port: int | None, environ: Mapping[str, str]) -> dict[str, str]:
    """What `client.dashboard_link` gives. Dask's own link names an address where nothing listens."""
    if not port:
        return {DASHBOARD_LINK: "none; to have a dashboard, start the job with --dashboard"}
    return {DASHBOARD_LINK: environ.get(DASHBOARD_LINK, "http://localhost:{port}/status")}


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


def for_client(address: str, scheduler_file: Path, key_file: Path) -> dict[str, str]:
    """With these, Client(), Client(scheduler_file=...) and Client(address) all join."""
    return {
        "SCHEDULER_FILE": str(scheduler_file),
        "SCHEDULER_ADDRESS": address,
        "DASK_SCHEDULER_ADDRESS": address,
        **for_security(address.partition(":")[0], key_file),
    }


def with_device(environ: Mapping[str, str], settings: Settings, plan: Plan) -> dict[str, str]:
    """What the command, the scheduler and the workers must agree on."""
    tasks_own = {name: value for name, value in environ.items() if name in settings.untouchable}
    return _with_device(environ, settings, plan) | tasks_own


def _with_device(environ: Mapping[str, str], settings: Settings, plan: Plan) -> dict[str, str]:
    result = {**environ, "DEVICE": plan.device}
    if plan.device != "gpu":
        return result
    result["CUDA_VISIBLE_DEVICES"] = ",".join(plan.gpu_ids)
    result["CUDF_SPILL"] = "on" if settings.cudf_spill else "off"
    result.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # CUDA then counts GPUs as NVML and Slurm do
    no_initialize = values.clean(result.pop("RAPIDS_NO_INITIALIZE", "")).lower()
    if no_initialize not in ("0", "false", "off", "no"):
        result["RAPIDS_NO_INITIALIZE"] = "1"  # RAPIDS takes any value, even 0, for yes
    if policy := values.clean(result.pop("LIBCUDF_CUFILE_POLICY", "")).upper():
        result["LIBCUDF_CUFILE_POLICY"] = policy
        if policy in KVIKIO_MODES:
            result.setdefault("KVIKIO_COMPAT_MODE", KVIKIO_MODES[policy])
    return result


def for_servers(environ: Mapping[str, str], temporary: Path) -> dict[str, str]:
    """The scheduler's and the workers' variables. The user's own values stay."""
    result = {**environ, "TMPDIR": str(temporary), "PYTHONUNBUFFERED": "1"}
    for name, default in WORKER_DEFAULTS.items():
        result[name] = values.clean(result.get(name, "")) or default
    if result.get("PYTHONHASHSEED", "") in ("", "0", "random"):
        result["PYTHONHASHSEED"] = HASH_SEED
    return result


def for_scheduler(settings: Settings, plan: Plan) -> dict[str, str]:
    if not plan.pools:
        return {}
    result = {}
    if settings.rmm_scheduler_pool_size:  # distributed-ucxx reads the old names too
        result["DASK_DISTRIBUTED__RMM__POOL_SIZE"] = str(settings.rmm_scheduler_pool_size.of(plan.pools[0].gpu.total))
    if settings.protocol == "ucx":
        result["DASK_DISTRIBUTED__COMM__UCX__CREATE_CUDA_CONTEXT"] = "True"
    return result
