"""The lines of a job's output that programs read: where its logs are, and copies of its marker and its record."""

from __future__ import annotations

import base64
import contextlib
import json
import re
import zlib
from pathlib import Path

from curator_cluster import files, text
from curator_cluster.files import Json

MARKER_LINE = "marker: "
RECORD_LINE = "for the record: "
SEARCHED = 2**22  # bytes at each end of a job's output, which may be of any size


def ready(job_id: str, took: str, log_dir: Path) -> str:
    return f"job {job_id} is ready after {took}; logs in {log_dir}"


def log_dirs_in(output: Path) -> set[Path]:
    """What `ready` has named there. It is the only way from a Slurm job to a JOB_DIR of the user's choice."""
    content = files.read_start(output, SEARCHED) + "\n" + files.read_end(output, SEARCHED, SEARCHED)
    return set(
        map(Path, re.findall(re.escape(text.PREFIX) + r"job \S+ is ready after [^;\n]*; logs in (/.*)", content))
    )


def markers_in(output: Path, start: int = 0) -> list[Json]:
    """The markers that rank 0 printed, as its files are out of reach or could not be written. Newest first."""
    markers = []
    for line in re.findall(re.escape(text.PREFIX + MARKER_LINE) + r"(\{.*\})", files.read_end(output, SEARCHED, start)):
        with contextlib.suppress(ValueError):
            markers.append(json.loads(line))
    return markers[::-1]


def record_line(entry: Json) -> str:
    """Packed, because it lists every installed package."""
    return RECORD_LINE + base64.b64encode(zlib.compress(json.dumps(entry).encode())).decode()


def records_in(output: Path) -> list[Json]:
    """The entries that rank 0 printed, anywhere in the output. Raises OSError."""
    entries, pattern = [], re.compile(re.escape(text.PREFIX + RECORD_LINE).encode() + rb"([\w+/=]+)")
    with output.open("rb") as file:
        for found in filter(None, map(pattern.search, iter(lambda: file.readline(SEARCHED), b""))):
            with contextlib.suppress(ValueError, zlib.error):
                entries.append(json.loads(zlib.decompressobj().decompress(base64.b64decode(found[1]), SEARCHED)))
    return [entry for entry in entries if isinstance(entry, dict)]
