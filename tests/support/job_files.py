"""Parses a job file's text, and makes a platform's request of it."""

from pathlib import Path

from curator_cluster import jobfile, platforms
from curator_cluster.jobdir.job import JobDirectory


def parse(content, **environ):
    return jobfile.parse(content, Path("job.yaml"), environ, {})


def request(platform, content):
    return platforms.named(platform).request(parse(content), JobDirectory(Path("/jobs/j")), {})
