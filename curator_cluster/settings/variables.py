"""The variables of ours that are no settings. With them, `submit` and the batch script tell the nodes the rest."""

from __future__ import annotations

PREFIX = "CURATOR_CLUSTER_"
PYTHON = PREFIX + "PYTHON"  # the user has named the nodes' Python, so it is the command's too
ACTIVATE, ACTIVATED = PREFIX + "ACTIVATE", PREFIX + "ACTIVATED"  # a job file's `activate`, and its exit code
HOST_DIRS = PREFIX + "HOST_DIRS"  # folders of the host that a container has under /host
BATCH_OUTPUTS = PREFIX + "BATCH_OUTPUTS"  # the files that a Slurm batch script writes to, one a line
BATCH_STARTED = PREFIX + "BATCH_STARTED"  # when Slurm began to bill for it, in seconds since 1970
BROKER = PREFIX + "BROKER"  # the folder under LOGDIR through which the batch script and the nodes talk
JOIN = PREFIX + "JOIN"  # `run --join`
STAGES = PREFIX + "STAGES"  # those of a job file, as JSON
STAGE = PREFIX + "STAGE"  # for the command and the workers: the name of theirs
PLAIN_TASK = PREFIX + "PLAIN_TASK"  # a job file with no `cluster` section: its `envs` are no aliases of our settings
ENV_NAMES = PREFIX + "ENV_NAMES"  # those of a job file's variables that do not travel in `env`
UPLOAD = PREFIX + "UPLOAD"  # on Vertex AI: the archive in `vertex.staging`
SECRETS_UPLOAD = PREFIX + "SECRETS_UPLOAD"  # the file beside it, with the job's `secrets` and its key
PLACEMENT = PREFIX + "PLACEMENT"  # from `submit`, as JSON: fields of Placement
SNAPSHOT = PREFIX + "SNAPSHOT"  # a job file's `snapshot`
SUBMITTED_IN = PREFIX + "SUBMITTED_IN"  # where the nodes have a JOB_DIR of their own: the submitter's, with the record
SHARDS_ERROR = PREFIX + "SHARDS_ERROR"  # for the command: the file in which `map_shards` says why it has raised
# For provenance/hook: the file with the pinned code, the folder that its names start from, the process's role, and
# the hook's own folder.
CODE_VARIABLES = CODE, CODE_WORKDIR, CODE_ROLE, CODE_HOOK = tuple(
    PREFIX + name for name in ("CODE", "CODE_WORKDIR", "CODE_ROLE", "CODE_HOOK")
)
OTHER_VARIABLES = (
    *("SNAPSHOT", "SUBMITTED_IN", "CODE", "CODE_WORKDIR", "CODE_ROLE", "CODE_HOOK"),
    *("PLAIN_TASK", "ENV_NAMES", "UPLOAD", "SECRETS_UPLOAD", "SECRET_NAMES"),
    *("ACTIVATE", "ACTIVATED", "ADDED", "BATCH_OUTPUTS", "BATCH_STARTED", "HOST_DIRS", "JOB", "PLACEMENT", "PYTHON"),
    *("SECRET", "SECRET_ENV", "STAGE", "STAGES", "STEP", "VERTEX_ENDPOINT", "ASKED_BY", "BROKER", "JOIN"),
    *("LIBRARY", "SHARDS_ERROR"),
)
