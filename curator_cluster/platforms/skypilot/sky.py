"""Calls the `sky` program. Each call raises `Problem` if it gets no good answer."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from curator_cluster import programs, text
from curator_cluster.errors import Problem
from curator_cluster.files import Json

# Its exit codes. ERROR is anything that went wrong on the way, and says nothing of the job.
SUCCEEDED, ERROR, BAD_USAGE, FAILED, NOT_FINISHED, NOT_FOUND, CANCELLED = 0, 1, 2, 100, 101, 102, 103
ENDED = (SUCCEEDED, FAILED, CANCELLED)
ANSWER_TIMEOUT = 300
DOWN_TIMEOUT = 1200


@dataclass(frozen=True)
class Launch:
    """The request in SkyPilot's server, which goes on whatever becomes of `sky launch`."""

    id: str
    status: str

    @property
    def has_failed(self) -> bool:
        return self.status in ("FAILED", "CANCELLED")

    @property
    def is_active(self) -> bool:
        return self.status != "SUCCEEDED" and not self.has_failed


def launch_of(cluster: str) -> Launch | None:
    """None if the server never got it, has forgotten it, or is too old to be asked."""
    for request in _listing("api", "status", "--all-status", "--verbose", "--cluster", cluster, is_optional=True):
        if (request.get("name"), request.get("cluster_name")) == ("sky.launch", cluster):
            return Launch(request["request_id"], request["status"])
    return None


def cluster_state(cluster: str, *, refresh: bool = False) -> str | None:
    """UP, INIT or STOPPED; None if there is no such cluster. `refresh` asks the cloud."""
    flags = ["--refresh"] if refresh else []
    listed = _listing("status", *flags, cluster)
    return next((str(one.get("status")) for one in listed if one.get("name") == cluster), None)


def job_state(cluster: str) -> int:
    """The job's state, as an exit code of `sky logs --status`."""
    return programs.call(["sky", "logs", "--status", cluster], ANSWER_TIMEOUT).returncode


def cancel_job(cluster: str) -> None:
    programs.call(["sky", "cancel", "--yes", "--all", cluster], ANSWER_TIMEOUT)


def take_down(cluster: str) -> None:
    """`sky down` exits 0 when it fails, and when the launch has yet to make the cluster. So listings are the proof."""
    if (launch := launch_of(cluster)) and launch.is_active:
        programs.call(["sky", "api", "cancel", launch.id], ANSWER_TIMEOUT)
        launch = launch_of(cluster)
    done = programs.call(["sky", "down", "--yes", cluster], DOWN_TIMEOUT)
    if launch and launch.is_active:
        raise Problem(f"SkyPilot's server goes on with the launch: run `sky api cancel {launch.id}`")
    if cluster_state(cluster):
        raise Problem(f"`sky down {cluster}` left the cluster up: {(done.stderr or done.stdout).strip()}")


def _listing(*argv: str, is_optional: bool = False) -> list[Json]:
    done = programs.call(["sky", *argv, "--output", "json"], ANSWER_TIMEOUT)
    if done.returncode == BAD_USAGE and is_optional:
        return []
    if not done.returncode and (start := re.search(r"^\[(\]|\{|$)", done.stdout, re.MULTILINE)):  # after its log lines
        try:
            return list(json.JSONDecoder().raw_decode(done.stdout, start.start())[0])
        except ValueError:
            pass
    said = text.short((done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2], 200)
    raise Problem(f"`sky {argv[0]}` gave no listing ({said})")
