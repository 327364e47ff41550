"""The command line of the user's command."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from pathlib import Path

from curator_cluster.errors import KILLED_BY_WARNING
from curator_cluster.settings import Settings, values


def shell(script: str) -> list[str]:
    """The shell outlives a warning signal. But if its program has stopped for the warning, no further line may run."""
    bash = shutil.which("bash")  # under ssh, it would read ~/.bashrc again and undo the job's PATH
    program = [bash, "--norc"] if bash else ["sh"]
    traps = "trap 'case $? in 0) ;; *) exit $? ;; esac' USR1; trap : USR2; "
    if bash:  # Slurm signals one process after another, so the program may die before this shell hears the warning
        traps += f"trap 'case $? in {KILLED_BY_WARNING}) exit $? ;; esac' ERR; "
    return [*program, "-c", traps + _unquoted(script)]


def _unquoted(script: str) -> str:
    """A file of variables may leave its quotes around a whole command. Those that guard a program's name stay."""
    inner = values.clean(script)
    return inner if inner != script.strip() and not inner.startswith("$") and not shutil.which(inner) else script


def command_line(settings: Settings, scheduler_file: Path, device: str) -> list[str]:
    if settings.argv:
        return list(settings.argv)
    if settings.command:
        return shell(settings.command)
    script = settings.script_path or ""
    return [sys.executable, script, "--scheduler-file", str(scheduler_file), "--device", device]


def import_paths(argv: list[str]) -> list[str]:
    """Where the command finds its own modules: beside each script that it names, then where it runs."""
    try:
        argv = argv + [part for word in argv for part in shlex.split(word, comments=True)]
    except ValueError:  # not shell text, or more of it than shlex knows
        argv = argv + [part for word in argv for part in word.split()]
    paths = [os.path.expandvars(word.rstrip(";")) for word in argv]
    scripts = [p for p in paths if os.path.isfile(p) and (p.endswith(".py") or p == paths[0])]
    folders = [os.path.dirname(os.path.realpath(p)) for p in scripts if _is_python(p)]
    return list(dict.fromkeys([*folders, os.getcwd()]))


def _is_python(path: str) -> bool:
    if path.endswith(".py") or not os.access(path, os.R_OK):
        return path.endswith(".py")
    with open(path, "rb") as file:
        first = file.readline(200)
    return first.startswith(b"#!") and b"python" in first
