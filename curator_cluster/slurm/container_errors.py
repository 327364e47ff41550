"""Finds in a job's output why its container did not start, in the words of pyxis and enroot, or of Apptainer."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from curator_cluster import files, text

SEARCHED = 2**16  # bytes at the end of each file
FAILURE = r"(?i:error|fail|cannot|can't|couldn't|denied|no such|not found|no space|invalid)"
# The most telling comes first. pyxis prints enroot's own log indented, after a line that only names the step.
REASONS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        rf"error: pyxis: {{2,}}(?!\s|\[INFO]|\[WARN])(?=.*{FAILURE})(?:\[ERROR] )?(.+)",
        r"error: pyxis: (?!child \d|printing|\s)(.+)",
        r"^FATAL:   (.+)",
        r"^env: (.apptainer.: No such file or directory)",
        rf"^{text.PREFIX}(there is no image .+|.+ cannot be mounted in a container.+)",
    )
]
NO_PYXIS = "srun: unrecognized option '--container-image"


def reason_in(output: str) -> str:
    """Empty if no container runtime has complained."""
    if NO_PYXIS in output:
        return "this Slurm has no pyxis, so use Apptainer or no image"
    found = next((found[1].strip() for reason in REASONS if (found := reason.search(output))), "")
    return text.short(found, 400).removesuffix(".")


def reason_in_files(outputs: Iterable[str | Path]) -> str:
    return reason_in("\n".join(files.read_end(Path(path), SEARCHED) for path in outputs))
