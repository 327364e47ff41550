"""Tells the user's code from the data around it, and looks at only so much of a large tree."""

from __future__ import annotations

import heapq
import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

PYTHON, SHELL = (".py",), (".sh", ".bash")
PROGRAMS = (
    *(*PYTHON, *SHELL, ".sbatch", ".slurm", ".sql", ".awk", ".jq", ".pl", ".r", ".R", ".jl", ".lua", ".js"),
    *(".pyx", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".rs", "Makefile", "Dockerfile"),
)
CONFIGURATION = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".j2", ".jinja", ".ipynb")
MAY_BE_DATA = (".json", ".txt")
NEVER_SEARCHED = {"__pycache__", "node_modules", "site-packages", "dist-packages", "curator-jobs", "nemo-curator-jobs"}
NOT_A_PROJECT = {"pyvenv.cfg", "conda-meta", ".shards"}  # a folder with one of these is an environment, or an output
WRITTEN_BY_US = re.compile(r"curator_cluster_\w+\.py|curator-cluster-lib\.sh|joiner\.sbatch|job(-\d+)?\.sbatch")

MAX_IN_ROOT, MAX_IN_FOLDER = 100_000, 2000  # entries that are listed
MAX_LOOSE_FILES = 300  # more programs than this in a folder that is no package are a corpus of source files
MAX_DATA_FILES = 20  # more files of MAY_BE_DATA in one folder are shards
MAX_FOLDERS_BETWEEN = 3  # with no program, as in src/namespace/package
SEARCH_BUDGET = 20_000  # entries of folders with no program, below each root
COST_OF_A_FOLDER = 40  # as many entries
TOO_LARGE = "too large to search to its end"


@dataclass
class Found:
    """Real paths, in the order in which they matter."""

    programs: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)  # which may be configuration
    not_searched: dict[str, str] = field(default_factory=dict)  # folders, each with the reason


def is_inside(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def is_configuration(name: str) -> bool:
    """For a file that counts as code."""
    return name.endswith((*CONFIGURATION, *MAY_BE_DATA))


def holds_many_projects(folder: str) -> bool:
    return folder in map(os.path.realpath, ("/", "/tmp", "/var/tmp", os.path.expanduser("~")))


def search(root: str, visited: set[str], most: int) -> Found:
    """Folders near code come first. It stops at `most` programs, and adds what it has listed to `visited`."""
    found, budget = Found(), SEARCH_BUDGET
    waiting = [(0, 0, root)]  # how many folders lie between it and code, how many siblings it has, and its path
    while waiting and budget > 0 and len(found.programs) <= most:
        distance, _, folder = heapq.heappop(waiting)
        if folder in visited:
            continue
        entries = _list(folder, MAX_IN_ROOT if folder == root else MAX_IN_FOLDER)
        names = {entry.name for entry in entries}
        if folder != root and _is_no_project(names):
            continue
        visited.add(folder)
        programs = sorted(entry.path for entry in entries if _is_program(entry, len(entries)))
        if folder != root and len(programs) > MAX_LOOSE_FILES and "__init__.py" not in names:
            found.not_searched[folder] = f"data: over {MAX_LOOSE_FILES} source files, and no package"
            continue
        found.programs += programs
        found.others += _others(entries)
        if not programs:
            budget -= len(entries) + COST_OF_A_FOLDER
        if len(entries) >= MAX_IN_FOLDER and folder != root:
            found.not_searched[folder] = f"data: over {MAX_IN_FOLDER:,} entries"
            continue
        below, distance = _subfolders(folder, entries), 0 if programs or folder == root else distance + 1
        for path in below if distance <= MAX_FOLDERS_BETWEEN else ():
            heapq.heappush(waiting, (distance, len(below), path))
    for _, _, folder in waiting:
        found.not_searched.setdefault(os.path.dirname(folder), TOO_LARGE)
    return found


def _is_no_project(names: set[str]) -> bool:
    is_job_directory = {"record", "job.json"} <= names or names in ({"record", "logs"}, {"record", "logs", "profiles"})
    return bool(NOT_A_PROJECT & names) or is_job_directory or any(name.endswith(".dist-info") for name in names)


def _list(folder: str, most: int) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(itertools.islice(entries, most))
    except OSError:
        return []


def _is_program(entry: os.DirEntry[str], siblings: int) -> bool:
    if entry.name.endswith(PROGRAMS):
        return not entry.name.startswith(".") and not WRITTEN_BY_US.fullmatch(entry.name) and entry.is_file()
    if "." in entry.name or siblings > MAX_LOOSE_FILES or not (entry.is_file() and os.access(entry.path, os.X_OK)):
        return False
    try:
        with open(entry.path, "rb") as file:
            return file.read(2) == b"#!"
    except OSError:
        return False


def _others(entries: list[os.DirEntry[str]]) -> list[str]:
    found = []
    for endings, most in ((CONFIGURATION, MAX_LOOSE_FILES), (MAY_BE_DATA, MAX_DATA_FILES)):
        alike = [entry for entry in entries if entry.name.endswith(endings) and not entry.name.startswith(".")]
        found += [entry.path for entry in alike if entry.is_file()] if len(alike) <= most else []
    return sorted(found)


def _subfolders(folder: str, entries: list[os.DirEntry[str]]) -> list[str]:
    """A link often leads to data, and a home to other projects. So from those, only a package counts."""
    found, only_packages = [], holds_many_projects(folder)
    for entry in entries:
        if entry.name.startswith(".") or entry.name in NEVER_SEARCHED or entry.name.endswith(".egg-info"):
            continue
        if entry.is_dir(follow_symlinks=False) and not only_packages:
            found.append(entry.path)
        elif len(entries) < MAX_IN_FOLDER and os.path.isfile(f"{entry.path}/__init__.py"):
            found.append(os.path.realpath(entry.path))
    return found
