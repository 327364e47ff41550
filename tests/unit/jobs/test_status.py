"""Reading a job's logs, and finding the newest jobs."""

import io

from hypothesis import given
from hypothesis import strategies as st

from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.jobs import log_reader
from curator_cluster.jobs.lookup.search import Search
from support.harness import until


@given(st.lists(st.sampled_from([b"a", b"\n", b"\r", b"\r\n", b"b" * 65_535]), max_size=8), st.integers(0, 5))
def test_the_last_lines_are_those_that_python_would_split_off(pieces, lines):
    content = b"".join(pieces)
    expected = b"".join(content.splitlines(keepends=True)[-lines:]) if lines else b""
    assert content[log_reader.start_of_last(io.BytesIO(content), len(content), lines) :] == expected


def test_a_log_that_is_written_anew_is_followed_from_its_start(tmp_path):
    log, seen = log_reader.Log(tmp_path / "out", "output", 0), []
    reader = log_reader.Reader(seen.append, headings=False)
    for content in (b"first attempt\n", b"first attempt\nmore\n", b"second\n"):
        log.path.write_bytes(content)
        assert reader.catch_up([log])
    assert (seen, reader.catch_up([log])) == ([b"first attempt\n", b"more\n", b"second\n"], False)


def test_the_newest_jobs_are_found_without_opening_the_older_ones(tmp_path, monkeypatch):
    for index in range(40):
        (folder := tmp_path / f"job-{index}").mkdir()
        JobDirectory(folder).write_record({"submitted": folder.stat().st_mtime})
        until(
            lambda folder=folder: (tmp_path / "x").touch() or (tmp_path / "x").stat().st_mtime > folder.stat().st_ctime
        )
    (tmp_path / "job-3/report").touch()  # an old directory may change later
    opened, read = [], JobDirectory.read_record
    monkeypatch.setattr(JobDirectory, "read_record", lambda job: opened.append(job) or read(job))
    newest = Search({"BASE_JOB_DIR": str(tmp_path)}).newest_first()
    assert [next(newest).name for _ in range(3)] == ["job-39", "job-38", "job-37"]
    assert len(opened) <= 5
    assert [target.name for target in newest][-5:] == [f"job-{index}" for index in (4, 3, 2, 1, 0)]
