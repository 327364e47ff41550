"""The process that runs `sky launch`, stays with the job until that has ended, and takes its cluster down."""

from __future__ import annotations

import contextlib
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from curator_cluster import files, masking, pauses, text
from curator_cluster.errors import Problem
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.jobdir.state import SkyResult
from curator_cluster.platforms import base
from curator_cluster.platforms.skypilot import output, sky

TASK = "task.yaml"
RESULT = "sky.json"  # written once the supervisor is done
# Seconds without news of the job. One that was running is left alone for long: most likely our network is down.
BROKEN_TIMEOUT, UNREACHABLE_TIMEOUT = 300, 7 * 86400
GRACE = 60  # seconds for a cancelled job's output to end
DRAIN = 10  # seconds for the rest of a stream, which a server that `sky` has started may hold open
DOWN_TRIES, DOWN_RETRY_TIMEOUT = 3, 30  # it goes on until both are used up


class Supervisor:
    def __init__(self, job: JobDirectory, cluster: str, offset: int) -> None:
        self.job, self.cluster, self.offset = job, cluster, offset
        self.is_stopped = False
        self._relay = output.Relay(sys.stdout.fileno(), masking.own())
        self._heard = time.monotonic()
        self._was_cut_off = False

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._stop)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        status = sky.ERROR
        try:
            # --down is for the case that this machine goes away.
            status = self._stream(
                "launch", "--yes", "--down", "--cluster", self.cluster, str(self.job.directory / TASK)
            )
            if not (status in sky.ENDED and base.printed_verdict(self.job, self.offset)):
                status = self._follow(status)
        finally:
            finish(self.job, self.cluster, status, stopped=self.is_stopped)

    def _stop(self, *_: object) -> None:
        self.is_stopped = True

    def _follow(self, status: int) -> int:
        """`sky launch` ends with its connection, which the launch and the job outlive. Returns how they ended."""
        for _ in pauses.polling(lambda: not self.is_stopped):
            try:
                if (ending := self._look(status or sky.ERROR)) is not None:
                    return ending
            except Problem as trouble:
                if not self._was_cut_off:
                    text.log.warning(f"{trouble}, so the job is left alone until SkyPilot answers")
                self._was_cut_off = True
                if self._is_silent_for_too_long(may_be_healthy=True):
                    break
        return sky.CANCELLED if self.is_stopped else sky.ERROR

    def _look(self, failure: int) -> int | None:
        """Attaches to whatever still runs. None is for "look again"."""
        launch = sky.launch_of(self.cluster)
        if launch and (launch.is_active or (launch.has_failed and self._was_cut_off)):
            self._stream("api", "logs", launch.id)
        if launch and launch.status != "SUCCEEDED":
            return failure if launch.has_failed else None
        state = sky.job_state(self.cluster)
        if state in (*sky.ENDED, sky.NOT_FINISHED):
            self._stream("logs", "--tail", "0", self.cluster)
            return state if state in sky.ENDED else None
        cluster_state = sky.cluster_state(self.cluster, refresh=True)
        if state == sky.NOT_FOUND or not cluster_state:
            return sky.NOT_FOUND if launch or output.has_started(self.job, self.offset) else failure
        return failure if self._is_silent_for_too_long(may_be_healthy=cluster_state == "UP") else None

    def _is_silent_for_too_long(self, *, may_be_healthy: bool) -> bool:
        is_spared = may_be_healthy and output.has_started(self.job, self.offset)
        return time.monotonic() - self._heard > (UNREACHABLE_TIMEOUT if is_spared else BROKEN_TIMEOUT)

    def _stream(self, *argv: str) -> int:
        process = subprocess.Popen(["sky", *argv], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        copying = threading.Thread(target=self._relay.copy, args=[process.stdout], daemon=True)
        copying.start()
        for _ in pauses.polling(lambda: process.poll() is None and not self.is_stopped, longest=0.5):
            pass
        if process.poll() is None:
            with contextlib.suppress(Problem, subprocess.TimeoutExpired):
                if output.has_started(self.job, self.offset):  # let the command have its grace period
                    sky.cancel_job(self.cluster)
                    process.wait(GRACE)
            process.kill()
        copying.join(DRAIN)
        self._heard = time.monotonic()
        return process.wait()


def finish(job: JobDirectory, cluster: str, status: int, *, stopped: bool) -> None:
    files.remove(job.directory / TASK)  # it holds the secrets
    result: SkyResult = {"status": status, "stopped": stopped, "billing": not _take_down(cluster)}
    files.publish_json(job.directory / RESULT, dict(result))


def _take_down(cluster: str) -> bool:
    deadline = time.monotonic() + DOWN_RETRY_TIMEOUT
    troubles: list[Problem] = []
    for _ in pauses.polling(lambda: len(troubles) < DOWN_TRIES or time.monotonic() < deadline, first=1):
        try:
            sky.take_down(cluster)
            return True
        except Problem as trouble:
            troubles.append(trouble)
    text.log.warning(troubles[-1])
    return False


def start(job: JobDirectory, cluster: str, offset: int, environ: Mapping[str, str]) -> int:
    """Returns its process id. A `stop` that comes at once waits until it is ready for that."""
    argv = [sys.executable, "-c", f"from {__name__} import main; main()", str(job.directory), cluster, str(offset)]
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        return base.detach(argv, job, environ).pid
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def main() -> None:
    text.show_log()
    Supervisor(JobDirectory(Path(sys.argv[1])), sys.argv[2], int(sys.argv[3])).run()
