"""Every setting, declared once.

A field of `Settings` is a flag of `run`, a variable, a key under `cluster:` in a job file and a row in
docs/settings.md. A flag overrides our variable, which overrides NeMo Curator's name for it.
"""

from __future__ import annotations

import dataclasses
import difflib
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from curator_cluster import text
from curator_cluster.engines import registry
from curator_cluster.settings import paths, values
from curator_cluster.settings.stages import OF_A_STAGE, StageList
from curator_cluster.settings.values import Ports, Size, boolean, choice, clean, names, or_auto, seconds, size, whole
from curator_cluster.settings.variables import (
    ACTIVATED,
    ENV_NAMES,
    OTHER_VARIABLES,
    PLAIN_TASK,
    PREFIX,
    SNAPSHOT,
    STAGES,
)

JOB_FILES = ("log_dir", "profiles_dir", "scheduler_file", "scheduler_log", "done_marker")  # which may leave JOB_DIR
PATHS = ("job_dir", "base_job_dir", *JOB_FILES, "scratch_dir", "workdir", "base_dir", "script_path", "secret_file")
LONGEST_VALUE = 100_000
MAX_WORKERS = 4096
RELEASE_IDLE = 120


@dataclass(frozen=True)
class Setting:
    parse: Callable[[str], object]
    help: str
    shown_default: str
    alias: str  # the variable that NeMo Curator's scripts, or another tool, use for it
    name: str = ""
    kind: str = ""  # its annotation

    @property
    def is_switch(self) -> bool:
        return self.kind.startswith("bool")

    @property
    def is_list(self) -> bool:
        return self.parse in (names, values.resources)

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variables(self) -> tuple[str, ...]:
        return (PREFIX + self.name.upper(), *filter(None, [self.alias]))


def setting(parse: Callable[[str], object], help: str, default: object = None, shown: str = "", alias: str = "") -> Any:
    shown = shown or (str(default).lower() if default not in (None, ()) else "none")
    return field(default=default, metadata={"setting": Setting(parse, help, shown, alias)})


@dataclass(frozen=True)
class Stage:
    """A stage of a job file, with all that holds in it."""

    name: str
    settings: Settings
    env: Mapping[str, str] = field(default_factory=dict)  # the variables that it adds to the job's


# fmt: off
@dataclass(frozen=True)
class Settings:
    # What runs
    command: str | None = setting(
        values.script, "The command as shell text, run by bash -c. A command after -- overrides it.",
        shown="serve a notebook", alias="SCRIPT_COMMAND")
    script_path: str | None = setting(
        clean, "With no command, run this Python script with --scheduler-file and --device.",
        alias="SCRIPT_PATH")
    setup: str | None = setting(values.script, "Shell text that runs once on each node before the cluster starts.")
    mode: str = setting(
        choice("dask", "per-node", "per-gpu"),
        "dask starts a Dask or Ray cluster and runs the command once. per-node and per-gpu start no cluster, "
        "and run the command on each node or for each GPU.",
        "dask")
    engine: str = setting(choice(*registry.BY_NAME), "The cluster's engine: dask or ray.", "dask")
    workdir: str | None = setting(
        clean, "Working directory of the command and the workers.", shown="the current directory")
    env: dict[str, str] | None = setting(
        values.variables, "Environment variables for the job, as a JSON object. They override an image's.")

    # Files
    job_dir: str | None = setting(
        clean, "The job's directory.", shown="BASE_JOB_DIR/<job id>", alias="JOB_DIR")
    base_job_dir: str = setting(clean, "Where job directories go.", "curator-jobs", alias="BASE_JOB_DIR")
    log_dir: str | None = setting(
        clean, "The folder for logs. On Slurm every node must see it.", shown="JOB_DIR/logs", alias="LOGDIR")
    profiles_dir: str | None = setting(
        clean, "Where the report goes.", shown="JOB_DIR/profiles", alias="PROFILESDIR")
    scheduler_file: str | None = setting(
        clean, "The file with the scheduler's address.", shown="LOGDIR/scheduler.json", alias="SCHEDULER_FILE")
    scheduler_log: str | None = setting(
        clean, "The scheduler's log.", shown="LOGDIR/scheduler.log", alias="SCHEDULER_LOG")
    done_marker: str | None = setting(
        clean, "The file that records how the job ended.", shown="LOGDIR/done.txt", alias="DONE_MARKER")
    scratch_dir: str | None = setting(
        clean, "A local disk for spilled data. The job's folder there is removed at the end.",
        shown="Dask's temporary-directory; else a disk among SLURM_TMPDIR, TMPDIR, /tmp and /var/tmp")

    # Workers
    device: str = setting(
        choice("auto", "cpu", "gpu"),
        "cpu, gpu or auto. auto means gpu if the job has a GPU and dask-cuda is installed.", "auto", alias="DEVICE")
    workers: int | None = setting(
        or_auto(whole(1, MAX_WORKERS), "-1"),
        f"CPU workers on each node, {MAX_WORKERS} at most. With Ray, the CPUs that each node offers.",
        shown="one for each allocated CPU", alias="CPU_WORKER_PER_NODE")
    threads: int = setting(whole(1, 1024), "Threads in each worker.", 1)
    memory_limit: Size | None = setting(
        or_auto(size),
        "Host memory of each worker: a size, a share of the node's allocated memory, or 0 for no limit.",
        shown="an equal share of the allocated memory", alias="CPU_WORKER_MEMORY_LIMIT")
    resources: dict[str, float] | None = setting(
        values.resources,
        "Resources of each Dask worker or Ray node, as NAME=AMOUNT,... The names keep their letter case.")
    object_store_memory: Size | None = setting(
        or_auto(size), "Ray's object store on each node: a size, or a share of the node's allocated memory.",
        shown="30%, if that fits into /dev/shm")
    preload: tuple[str, ...] = setting(
        names, "Dask worker preloads, modules or files, for CPU and GPU workers alike.", ())
    warm_imports: tuple[str, ...] = setting(
        names, "Your own heavy modules, imported once per node before CPU workers are forked.", ())
    fork: bool | None = setting(
        or_auto(boolean),
        "Fork CPU workers from one process that has imported Dask. With off, each starts from nothing.",
        shown="on for Linux")

    # GPUs
    gpus: int | None = setting(
        or_auto(whole(0, 1024)), "Use only this many of the node's GPUs.", shown="all allocated GPUs")
    rmm_pool_size: Size | None = setting(
        or_auto(size), "RMM pool of each GPU worker: a size, a share of the GPU, or 0 for no pool.",
        shown="85% of free memory; 70% on the first node's first GPU", alias="RMM_WORKER_POOL_SIZE")
    rmm_maximum_pool_size: Size | None = setting(size, "The size to which the pool may grow.", shown="the whole GPU")
    rmm_async: bool | None = setting(
        or_auto(boolean), "Use CUDA's asynchronous pool.", shown="on if RMM_WORKER_POOL_SIZE sets the pool")
    rmm_managed_memory: bool = setting(boolean, "Use CUDA managed memory.", False)
    device_memory_limit: Size | None = setting(
        or_auto(size), "GPU memory at which results move to the host; 0 for never.",
        shown="80% of the maximum pool; for cuDF's own spilling, a full GPU")
    cudf_spill: bool = setting(
        boolean, "Let cuDF spill to host memory, also within a task. With off, frames go on to the scratch disk.",
        True, alias="CUDF_SPILL")
    rmm_scheduler_pool_size: Size | None = setting(
        size, "The scheduler's RMM pool. It is created only with UCX.", alias="RMM_SCHEDULER_POOL_SIZE")

    # Network
    interface: str | None = setting(
        or_auto(values.interfaces),
        "Network interface for the cluster's traffic: a name, a pattern (`ib*`) or a subnet, or several in order "
        "of preference.", shown="one that reaches the other nodes", alias="INTERFACE")
    ports: Ports | None = setting(
        or_auto(values.ports), "LOW-HIGH: the range for the cluster's ports that other nodes must reach.",
        shown="any free ports")
    protocol: str = setting(
        choice("tls", "tcp", "ucx"),
        "tls, tcp or ucx. With tcp or ucx, anyone can connect to a Dask cluster. PROTOCOL=tcp still means tls.",
        "tls", alias="PROTOCOL")
    secret_file: str | None = setting(
        clean, "A file with the job's secret, for nodes that share no private directory.")

    # Time and failure
    start_timeout: float = setting(seconds(1), "Seconds for every node to arrive and be ready.", 1200)
    grace_period: float = setting(seconds(0), "Seconds that an interrupted command keeps its cluster.", 7)
    silence_timeout: float = setting(seconds(2), "Seconds of silence after which a node is lost.", 25)
    stall_timeout: float = setting(
        seconds(1), "Seconds that work may be stuck before the job says why, and restarts a worker or ends.", 120)
    task_timeout: float | None = setting(
        values.or_off(seconds(1), None), "Fail a task that has run for this many seconds, and restart its worker.")
    deadline: int | None = setting(
        whole(1, 2**40), "When the time limit is reached, in seconds since 1970.", shown="Slurm's, if known")
    warn_before: float | None = setting(
        seconds(1), "Send the command SIGUSR1 this many seconds before the deadline.")

    # Size
    min_nodes: int | None = setting(
        whole(1, values.MAX_RANKS),
        "Go on after lost nodes, as long as this many are left. A job that sizes itself keeps at least this many.",
        shown="all; 1 if the job sizes itself")
    max_nodes: int | None = setting(
        whole(1, values.MAX_RANKS), "Let the job size itself, with up to this many nodes from Slurm.",
        shown="the number of nodes at the start")
    release_idle: float | None = setting(
        seconds(0), "Let the job size itself, and release a node that has been idle for this many seconds.",
        shown=f"{RELEASE_IDLE} with --max-nodes")

    # Output
    progress: float = setting(
        values.or_off(seconds(1), 0), "Seconds between progress lines in the job's output, or off.", 30)
    log_level: str = setting(
        values.log_level, "The lowest level of `logging` in tasks that reaches the worker logs.", "info")
    log_limit: int = setting(
        values.log_limit, "The largest size of each log, or off. A longer log keeps its start and its end.",
        64 * 2**20, shown="64MiB")

    # per-node and per-gpu
    rank_map: tuple[int, ...] | int | None = setting(
        values.rank_map, "The rank of each GPU in host order, or a seed for a shuffle that keeps rank 0.",
        shown="in order")
    master_port: int | None = setting(
        whole(1, 65535), "MASTER_PORT for the ranks.", shown="a free port", alias="MASTER_PORT")

    # Notebook
    base_dir: str | None = setting(
        clean, "The folder that JupyterLab shows.", shown="the working directory", alias="BASE_DIR")
    notebook_port: int | None = setting(whole(1, 65535), "JupyterLab's port.", shown="a free port")
    notebook_listen: str = setting(
        choice("loopback", "interface"),
        "loopback, or interface for sites that allow no ssh to compute nodes.", "loopback")
    dashboard: bool | None = setting(
        or_auto(boolean),
        "Serve the engine's dashboard on the first node's loopback.", shown="on for a notebook")
    idle_timeout: float | None = setting(seconds(1), "End a job with no command after this many idle seconds.")
    lease: float | None = setting(
        seconds(5),
        "Set by cc.Cluster: start no JupyterLab, and end after this many seconds of silence from its Python process.")

    argv: tuple[str, ...] = ()  # the command, where it came after `--`
    stages: tuple[Stage, ...] = ()  # in its place: those of a job file that run in this allocation
    stages_before: int = 0  # how many the file has before them
    stages_after: tuple[str, ...] = ()  # the names of those in later allocations
    stages_left_out: tuple[str, ...] = ()  # those after the last that --to allows
    prefers_rmm_async: bool = False  # where `rmm_async` is left open
    is_plain_task: bool = False
    has_snapshot: bool = False
    env_names: frozenset[str] = frozenset()  # of all variables that the user has given the job
    origins: Mapping[str, str] = field(default_factory=dict)  # the flag or variable behind each given value
    variables: Mapping[str, str] = field(default_factory=dict)  # each given value as it was typed, for a joiner
    errors: tuple[str, ...] = ()  # a bad value is kept here, so that the marker can still be written
    warnings: tuple[str, ...] = ()  # variables that look like ours and are not
    path_variables: Mapping[str, str] | None = field(default=None, repr=False, compare=False)  # once `expanded`

    @property
    def serves_notebook(self) -> bool:
        return not (self.argv or self.command or self.script_path or self.stages)

    @property
    def each_stage(self) -> tuple[Stage, ...]:
        """A job with no stages is one stage with no name."""
        return self.stages or (Stage("", self),)

    @property
    def active_engine(self) -> registry.Engine | None:
        return registry.active(self.mode, self.engine)

    @property
    def shows_dashboard(self) -> bool:
        return self.serves_notebook if self.dashboard is None else self.dashboard

    @property
    def has_cluster(self) -> bool:
        """Whether the command runs once, on a cluster. Otherwise it runs on every node."""
        return self.active_engine is not None

    @property
    def can_resize(self) -> bool:
        """Whether nodes may join, leave and be lost."""
        return bool(self.active_engine and self.active_engine.can_resize)

    @property
    def sizes_itself(self) -> bool:
        return bool(self.max_nodes) or self.release_idle is not None

    @property
    def fewest_nodes(self) -> int | None:
        """The fewest nodes with which the job survives a loss. None if it needs all of its first allocation."""
        return 1 if self.sizes_itself else self.min_nodes

    @property
    def untouchable(self) -> frozenset[str]:
        """The variables that we neither read nor set, whatever their names."""
        return self.env_names if self.is_plain_task else frozenset()

    def named(self, name: str) -> str:
        """What the user called a setting, for messages."""
        return self.origins.get(name, SETTINGS[name].flag)

    def time_in_words(self, name: str) -> str:
        """A time setting with its name, as in "2 min (--stall-timeout)"."""
        return f"{text.duration(getattr(self, name))} ({self.named(name)})"

    def expanded(self, environ: Mapping[str, str], only: Sequence[str] = (*PATHS, "preload")) -> Settings:
        """These settings with the variables of `environ` and `env` in their paths. An unset variable is an error."""
        own = self.env or {}
        variables = {**own, **environ} if ACTIVATED in environ else {**environ, **own}  # `activate` comes after `env`
        chosen: dict[str, Any] = {}
        errors, origins = list(self.errors), dict(self.origins)
        for name in (name for name in only if name in self.origins):
            typed = getattr(self, name)
            try:
                if name == "preload":  # which may be a script's text too
                    chosen[name] = tuple(paths.expand(one, variables) if one.endswith(".py") else one for one in typed)
                else:
                    chosen[name] = paths.expand(typed, variables)
            except ValueError as allowed:
                shown = ",".join(typed) if name == "preload" else typed
                errors.append(f"{origins.pop(name)}={shown!r} is not valid on {socket.gethostname()}: {allowed}.")
                chosen[name] = getattr(Settings(), name)
        chosen["stages"] = tuple(
            Stage(one.name, one.settings.expanded({**environ, **one.env}, only), one.env) for one in self.stages
        )
        return dataclasses.replace(self, **chosen, origins=origins, errors=tuple(errors), path_variables=variables)

    def less_those_of_workers(self) -> Settings:
        """For a rank 0 that runs only the scheduler. The joiners still get these, among `variables`."""
        names = ("setup", "scratch_dir", "preload", "interface", "warn_before")
        defaults = {name: getattr(Settings(), name) for name in names}
        origins = {name: origin for name, origin in self.origins.items() if name not in names}
        return dataclasses.replace(self, **defaults, device="cpu", origins=origins)

    def changed(self, given: Mapping[str, str]) -> Settings:
        """These settings, with those of a job file's stage or of `cc.stage` laid over them."""
        own = resolve(given, {PLAIN_TASK: given.get("plain_task", "")})
        if self.path_variables is not None:
            own = own.expanded({**self.path_variables, **(own.env or {})})
        names = {*given, *own.origins} & {*OF_A_STAGE}
        chosen: dict[str, Any] = {name: getattr(own, name) for name in names}
        chosen["env"] = {**(self.env or {}), **(own.env or {})}
        chosen["env_names"] = self.env_names | own.env_names
        chosen["is_plain_task"] = own.is_plain_task if "mode" in given else self.is_plain_task
        origins = {name: origin for name, origin in self.origins.items() if name not in names}
        origins |= {name: name if name in given else own.origins[name] for name in names & own.origins.keys()}
        return dataclasses.replace(self, **chosen, origins=origins, errors=(*self.errors, *own.errors))

    def with_stages(self, listed: StageList) -> Settings:
        stages = []
        for one in listed.here:
            own = self.changed({"setup": "", **one.settings})  # the job's own `setup` has run by then
            stages.append(Stage(one.name, own, values.variables(one.settings.get("env", "{}"))))
        return dataclasses.replace(
            self, stages=tuple(stages), stages_before=listed.before, stages_after=tuple(listed.after),
            stages_left_out=tuple(listed.left_out),
        )
# fmt: on


SETTINGS = {
    f.name: dataclasses.replace(f.metadata["setting"], name=f.name, kind=str(f.type))
    for f in dataclasses.fields(Settings)
    if f.metadata
}


def parse(name: str, raw: str) -> object:
    if len(raw) > LONGEST_VALUE:
        raise ValueError(f"a value holds at most {LONGEST_VALUE} characters")
    return SETTINGS[name].parse(raw)


def resolve(flags: Mapping[str, str], environ: Mapping[str, str], argv: tuple[str, ...] = ()) -> Settings:
    given: dict[str, Any] = {}
    origins, typed, errors = {}, {}, []
    is_plain_task, env_names = bool(environ.get(PLAIN_TASK)), frozenset(names(environ.get(ENV_NAMES, "")))
    for name in ("env", *(name for name in SETTINGS if name != "env")):  # `env` may hold the others
        declared = SETTINGS[name]
        variables = declared.variables[:1] if is_plain_task and declared.alias in env_names else declared.variables
        sources = [(declared.flag, flags.get(name, "")), *((v, environ.get(v, "")) for v in variables)]
        origin, raw = next(((origin, raw) for origin, raw in sources if clean(raw)), ("", ""))
        if not origin:
            continue
        try:
            value = parse(name, raw)
        except ValueError as allowed:
            shown = "" if name == "env" else f"={raw.strip()[:80]!r}"  # `env` may hold tokens
            errors.append(f"{origin}{shown} is not valid: {allowed}.")
            continue
        if origin == "PROTOCOL" and value == "tcp":  # NeMo Curator's scripts export it to say "not UCX"
            value = "tls"
        if value is not None:
            given[name], origins[name] = value, origin
            typed[declared.variables[0] if origin == declared.flag else origin] = raw
        if name == "env":
            environ, env_names = {**environ, **given["env"]}, env_names.union(given["env"])
    if origins.get("rmm_pool_size") == "RMM_WORKER_POOL_SIZE":  # NeMo Curator always paired it with that kind of pool
        given["prefers_rmm_async"] = True
    listed = StageList([])
    try:
        if environ.get(STAGES):
            listed, typed[STAGES] = StageList.of(environ[STAGES]), environ[STAGES]
    except ValueError:
        errors.append(f"{STAGES} is for `submit` to set: unset it, and give the stages in a job file.")
    known = [declared.variables[0] for declared in SETTINGS.values()]
    strays = [name for name in environ if name.startswith(PREFIX) and name not in known]
    warnings = [
        f"{name} is not a setting: did you mean {PREFIX}{near[0]}?"
        for name in strays
        if name.removeprefix(PREFIX) not in OTHER_VARIABLES
        and (near := difflib.get_close_matches(name.removeprefix(PREFIX), list(map(str.upper, SETTINGS)), n=1))
    ]
    if environ.get(SNAPSHOT):
        given["has_snapshot"], typed[SNAPSHOT] = True, environ[SNAPSHOT]
    given |= {"is_plain_task": is_plain_task, "env_names": env_names}
    job = Settings(**given, argv=argv, origins=origins, variables=typed, errors=tuple(errors), warnings=tuple(warnings))
    return job.with_stages(listed)
