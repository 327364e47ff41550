"""What NFS and Lustre answer differently from a local disk. The failing system call is played by a patch."""

import errno
import fcntl
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from curator_cluster import files
from curator_cluster.errors import Problem
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.platforms.vertex import cloud_logging
from curator_cluster.remote import ssh_agent
from curator_cluster.shards import arguments, claims
from curator_cluster.shards.storage import Storage


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_link_that_nfs_has_made_twice_is_still_the_first_writers(tmp_path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: (link(*paths), link(*paths)))
    files.publish(tmp_path / "marker", b"first", exclusive=True)
    with pytest.raises(FileExistsError):
        files.publish(tmp_path / "marker", b"second", exclusive=True)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"marker": b"first"}


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EACCES])
def test_a_claim_whose_beat_cannot_be_read_is_not_taken_over(tmp_path, monkeypatch, number):
    (layout := arguments.layout_of(storage := Storage(), tmp_path / "out", None, None)).make()
    read = storage.read
    monkeypatch.setattr(claims, "HEARTBEAT_STALE_AFTER", 0.5)
    with claims.Claim(layout, "first", {"a"}) as first:
        monkeypatch.setattr(storage, "read", lambda path: (failing(number) if path.endswith(".beat") else read)(path))
        with pytest.raises(Problem, match=r"first\.beat cannot be read"), claims.Claim(layout, "second", {"a"}):
            pass
        first.check()


def test_with_no_locks_a_vertex_job_still_gets_its_logs(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    entry = {"insertId": "1", "timestamp": "2026-01-01T00:00:00Z", "textPayload": "hello"}
    api = SimpleNamespace(log_pages=lambda *_: [[entry]])
    assert cloud_logging.fetch(api, JobDirectory(tmp_path), {"submitted": time.time(), "resource": "job"})
    assert (tmp_path / "output.log").read_text() == "hello\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has Lustre")
@pytest.mark.parametrize("is_ours", [True, False])
def test_with_no_locks_an_ssh_host_tells_its_node_from_a_process_with_the_same_id(tmp_path, monkeypatch, is_ours):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    environ = {"CURATOR_CLUSTER_LOG_DIR": str(tmp_path if is_ours else tmp_path / "other")}
    with subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environ, bufsize=0) as node:
        node.stdin.write(b"x"), node.stdout.read(1)
        (tmp_path / "alive").write_text(f"{node.pid}\n")
        assert ssh_agent._running(tmp_path) == node.pid * is_ours
    assert ssh_agent._running(tmp_path) == 0
