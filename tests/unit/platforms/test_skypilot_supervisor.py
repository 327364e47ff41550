"""How long the supervisor of a SkyPilot job waits with no news."""

import itertools
import types

import pytest

from curator_cluster import pauses
from curator_cluster.errors import Problem
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.platforms.skypilot import output, sky, supervisor


@pytest.mark.parametrize(
    ("has_started", "listed_as", "minutes"),
    [(True, None, 7 * 24 * 60), (True, "UP", 7 * 24 * 60), (True, "INIT", 5), (False, None, 5), (False, "UP", 5)],
)
def test_how_long_a_job_with_no_news_is_left_alone(monkeypatch, tmp_path, has_started, listed_as, minutes):
    """SkyPilot cannot ask the job. It lists the cluster, or with None does not answer at all. A look takes a minute."""
    job, clock = JobDirectory(tmp_path), types.SimpleNamespace(monotonic=lambda: 60 * len(looks))
    looks = []
    job.output.write_text(output.STARTED * has_started)

    def launch_of(cluster):
        looks.append(cluster)
        if not listed_as:
            raise Problem("no answer")
        return sky.Launch("id", "SUCCEEDED")

    monkeypatch.setattr(supervisor, "time", clock)
    monkeypatch.setattr(pauses, "polling", lambda _: itertools.repeat(None, 20_000))
    monkeypatch.setattr(sky, "launch_of", launch_of)
    monkeypatch.setattr(sky, "job_state", lambda _: sky.ERROR)
    monkeypatch.setattr(sky, "cluster_state", lambda _, refresh: listed_as)
    assert (supervisor.Supervisor(job, "cluster", 0)._follow(sky.ERROR), len(looks)) == (sky.ERROR, minutes + 1)
