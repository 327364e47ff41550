"""The timeouts of a node's connection and shutdown, in seconds. Other timeouts stand beside their code."""

TICK = 0.25  # the rules' clock. Ticks stop while a job is suspended, so a suspension counts as no time
PING = 1
FILE_POLL = 1  # between rank 0's looks for a marker or a note
MEASURE = 2  # between a node's readings of what it uses
LIST_TASKS = 10  # for the scheduler to say what runs, with stacks
GPU_FREE = 15  # for the driver to count the memory of workers that have ended as free
GPU_SETTLED = 5  # in which no more has become free, after which the rest is someone else's
EXEC_OUTPUT = 3600  # for the caller of `exec` to take the last output, as through a pager
HEARTBEAT = 5  # between writes of state.json, at most

# Growing and shrinking.
SLURM_CALL = 150  # sbatch may retry for two minutes
SCALE_ANSWER = 30  # for Slurm to take the requests, before `scale` answers all the same
RELEASE = 1800  # for a node's tasks and shuffles to end. After that it stays, and is tried again.
FORCED_LEAVE = 600  # the same for one that cannot stay. Slurm may allow it much less.
PROMPT_LEAVE = 2  # for one whose work cannot be saved, so that Dask only does not blame its tasks
LEFT = 120  # for a node that is released to remove its scratch, and hang up

# A connection is not a node: it may break and be made again.
REDIAL_AFTER = 3  # of silence. TCP backs off after a loss, so a new connection gets through long before the old
DIAL = 2
DIAL_EVERY = 0.7  # whether or not the last dial is over: one that a cut has caught would stall past the next gap
HANDSHAKE = 20
REDIAL_HANDSHAKE = 5
RECONNECT = 3  # after a connection was closed or refused. The network works then, so a live node is quick

# For a node that cannot reach rank 0.
COORDINATOR_FIRST = 2  # it waits this much longer than rank 0 does, so that rank 0's verdict comes first
HEARTBEAT_STALE_AFTER = 12  # state.json that has not changed for this long shows that rank 0 is gone
BACKUP_STAGGER = 3  # each further rank waits this much longer for the one before to write the marker
MAX_STAGGER = 15
WATCH_FILES = 50  # for a verdict, before it leaves without one
OLD_MARKER = 5  # for rank 0 to clear a marker that was there before the node first looked
REPORT_BY_NOTE = 10  # a node that failed before it joined has left a note, and stays this long for the verdict
REPORT_SETTINGS = 120  # with no shared files; the same settings have probably ended rank 0 too
REPORT_SIGNAL = 2  # SIGKILL may follow

# The end of a job, in the order in which it is spent.
SIGNAL_RACE = 0.5  # where Slurm signals every process, the command may be gone before we hear
TIME_TO_STOP = 8  # before the time limit, beyond the grace period, at which a warned job ends
GRACE_AFTER_FAILURE = 1.5  # with no cluster left there is little to save
SAVE_AFTER_WARNING = 3600  # for a program whose shell a warning has killed, if --warn-before is not set
VERDICT = 15  # beyond the grace period, for a node that has reported its end to be told to stop
LINGER = 10  # for nodes that have yet to arrive, and could not see the marker
WORKERS_CLOSE = 10
WORKERS_CLOSE_AFTER_FAILURE = 1.5
TELL_CLIENTS = 1  # of a `cc.Cluster`, why their futures will not finish
SCHEDULER_CLOSE = 1
LAST_RAY_SAMPLE = 3  # in place of those two
SWEEP = 10
DRAIN_OUTPUT = 5
RECORD_AT_END = 5  # for a stage's entry in the record, whose writing began with the stage
FILE = 30  # that a hung file system may hold up the marker
SCONTROL = 5
FLUSH_OUTPUT = 5
LAST_RESORT = 120  # beyond the grace period, after which a node that is ending is killed
REMOVE_SCRATCH = 600  # after the verdict; much may have been spilled

_STOPPING = (
    max(LINGER, WORKERS_CLOSE + PING) + max(TELL_CLIENTS + SCHEDULER_CLOSE, LAST_RAY_SAMPLE) + SWEEP + DRAIN_OUTPUT
)
assert VERDICT + _STOPPING + max(FILE, WATCH_FILES) + 4 * SCONTROL + FLUSH_OUTPUT < LAST_RESORT
assert 2 * HEARTBEAT < HEARTBEAT_STALE_AFTER
assert HEARTBEAT_STALE_AFTER + MAX_STAGGER < WATCH_FILES


def workers_close(succeeded: bool) -> float:
    return WORKERS_CLOSE if succeeded else WORKERS_CLOSE_AFTER_FAILURE
