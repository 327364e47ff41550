"""The servers' uses of private parts of Dask, dask-cuda and multiprocessing, each with its name and reason.

Any release may move such a part. An optional patch that no longer fits gives one warning, and the job takes
the stock path. A protection checks its result, and fails the job.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from curator_cluster.errors import Problem, in_brief
from curator_cluster.protocol.messages import Note, warning

HINT = "A newer curator-cluster may fit this release."
Report = Callable[[Note], None]


@dataclass(frozen=True)
class Optional:
    name: str
    without: str  # what the stock path costs, which is the reason for the patch

    @contextlib.contextmanager
    def tried(self, report: Report) -> Iterator[None]:
        """The block must find all that it needs before it changes anything."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            report(
                warning(self.name, f"the patch for {self.name} does not fit ({in_brief(error)}), so {self.without}.")
            )


@dataclass(frozen=True)
class Protection:
    failure: str

    @contextlib.contextmanager
    def required(self) -> Iterator[None]:
        try:
            yield
        except Problem:
            raise
        except Exception as error:
            raise Problem(f"{self.failure} ({in_brief(error)}). {HINT}") from None


FORK_SERVER = Optional("the warm fork server", "workers start more slowly and share less memory")
PRELOAD_LIST = Optional("the fork server's preload list", "each node imports pandas once more")
WARM_CACHES = Optional("Dask's caches", "each worker fills its own")
SEMAPHORE_NAMES = Optional("the names of semaphores", "a node that is killed may leave some in /dev/shm")
FINALIZERS = Optional("multiprocessing's finalizers", "semaphores are removed later")
NANNY_TIMERS = Optional("the Nannies' timers", "idle workers take more CPU")
CRASH_REPORTS = Optional("crash reports", "only the worker logs show a worker that crashes or runs out of memory")
PRELOAD_ERRORS = Optional("preload errors", "a preload that fails is only logged")
QUICK_TLS = Optional("reading TLS in bursts", "transfers into a worker that runs Python are slow")
VERSIONS = Optional("comparing versions", "thousands of workers take minutes to register")
RMM_METRIC = Optional("the RMM metric", "CPU workers may touch CUDA")
SAMPLES = Optional("the scheduler's samples", "`status` shows no tasks, and no stalled or idle cluster is noticed")
RUN_CALLS = Optional("watching client.run", "a node may be released in the middle of such a call")
LOST_WORKERS = Optional("removing a lost node's workers", "Dask waits minutes before it moves their tasks")
SCRIPT_FOLDERS = Optional("following the script", "workers stay in the job's working directory")
RUNNING_TASKS = Optional("watching tasks run", "`tasks` lists none, and no slow task is noticed or ended")
TASK_INPUTS = Optional("reading a task's arguments", "tasks are shown by their keys alone")
WORK = Optional("the account of the work", "there is no progress line, and no failed or stuck task is named")
RESTARTS = Optional("restarting a worker", "a worker that is stuck stays so")
PACKING = Optional("filling the first nodes first", "a few tasks may keep many nodes from being given back")
LEAVING = Optional("retiring a node's workers", "no node is released, and one that must go loses its work")
CAUSE_FOR_CLIENTS = Optional("telling clients of the end", "their futures say only that the connection was lost")
CPU_AFFINITY = Optional("the CPUs of GPU workers", "dask-cuda chooses them")

HTTP_PORT = Protection("Dask's HTTP port cannot be closed, and would answer anyone on the node")
DASHBOARD_OWNER = Protection("the dashboard cannot be kept from the node's other users")
SCRIPTS_APART = Protection("the tasks of two scripts cannot be kept in their own folders")
STAGES = Protection("the scheduler cannot tell what would be lost with the workers, or cannot let them finish")
GPU_SIZES = Protection("dask-cuda's workers cannot be given the pool and the spill limit of their own GPU")
