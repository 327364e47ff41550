"""The arguments of `SLURMCluster`, each from the call, else from Dask's configuration, else its default."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import dask.config

from curator_cluster import text, user_files
from curator_cluster.errors import BadInput, suggestion
from curator_cluster.platforms.slurm import options
from curator_cluster.settings import values

T = TypeVar("T")
# These are keys of jobqueue.yaml too.
DEFAULTS: dict[str, object] = {
    **dict.fromkeys(("cores", "memory", "processes", "python", "interface", "queue", "account", "job_cpu", "job_mem")),
    **dict.fromkeys(("local_directory", "log_directory", "shared_temp_directory", "scheduler_options")),
    **dict.fromkeys(("worker_command", "worker_extra_args", "job_script_prologue")),
    **dict.fromkeys(("job_extra_directives", "job_directives_skip")),
    "job_name": "dask-worker",
    "walltime": "00:30:00",
    "death_timeout": 60,
    "shebang": "#!/usr/bin/env bash",
}
ONLY_IN_A_CALL = ("nanny", "protocol", "security", "scheduler_cls", "cluster", "slurm")
OLDER_NAMES = {
    "project": "account",
    "extra": "worker_extra_args",
    "job_extra": "job_extra_directives",
    "env_extra": "job_script_prologue",
    "header_skip": "job_directives_skip",
}
REFUSED = {
    "dashboard_address": "give it in scheduler_options",
    "host": "give it in scheduler_options",
    "job_cls": "curator-cluster writes the batch script. Change it with job_extra_directives and job_script_prologue",
}


class BadArgument(BadInput, ValueError):
    """dask-jobqueue raises a ValueError for one."""


def refusal(name: str, why: str) -> BadArgument:
    return BadArgument(f"SLURMCluster cannot honour {name}: {why}.")


class Arguments:
    def __init__(self, given: Mapping[str, Any], config_name: str | None) -> None:
        for name, value in given.items():
            if name in REFUSED and value is not None:
                raise refusal(name, REFUSED[name])
            if name not in (known := (*DEFAULTS, *ONLY_IN_A_CALL, *OLDER_NAMES, *REFUSED)):
                raise BadArgument(
                    f"SLURMCluster got an unexpected keyword argument {name!r}: {suggestion(name, known)}"
                )
        in_call = {name: value for name, value in given.items() if value is not None}
        self._values = {**DEFAULTS, **_renamed(_configured(config_name)), **_renamed(in_call)}

    def __getitem__(self, name: str) -> Any:
        return self._values.get(name)

    def parsed(self, name: str, parser: Callable[[str], T]) -> T | None:
        return None if self[name] is None else values.argument(name, self[name], parser)

    def word(self, name: str) -> str | None:
        """A value that goes into one line of the batch script."""
        return _one_line(name, values.clean(str(self[name]))) or None if self[name] is not None else None

    def lines(self, name: str) -> list[str]:
        """A list. YAML's `{-C fast}` is a mapping with one key, and a variable may hold plain text."""
        value = self[name] or []
        if not isinstance(value, Iterable):
            raise BadArgument(f"{name}={value!r:.80} is not valid: use a list of strings.")
        return [str(item) for item in ([value] if isinstance(value, str) else value) if item or item == 0]

    def directives(self) -> list[str]:
        return [_one_line("job_extra_directives", line.strip()) for line in self.lines("job_extra_directives")]


def _one_line(name: str, value: str) -> str:
    if options.CONTROL_CHARACTER.search(value.replace("\t", " ")):
        raise BadArgument(f"{name} cannot hold a line break or a control character: {value!r:.80}.")
    return value


def _renamed(given: Mapping[str, Any]) -> dict[str, Any]:
    result = {name: value for name, value in given.items() if name not in OLDER_NAMES}
    for older, name in OLDER_NAMES.items():
        if given.get(older) is not None:
            warnings.warn(
                f"{older} has been renamed to {name}, which is used if both are given.", FutureWarning, stacklevel=5
            )
            if not result.get(name) and given[older]:
                result[name] = given[older]
    return result


def _configured(config_name: str | None) -> dict[str, Any]:
    """A section of jobqueue.yaml, with the DASK_JOBQUEUE__ variables and `dask.config.set` laid over it."""
    sections = _by_key(_by_key(dask.config.config).get("jobqueue"))
    if config_name not in (None, "slurm") and _key(config_name) not in sections:
        raise BadArgument(f"config_name={config_name!r}: Dask's configuration has no section jobqueue.{config_name}.")
    section = _by_key(sections.get(_key(config_name or "slurm")))
    if "name" in section:
        section["job_name"] = section.pop("name")
    if unknown := sorted(section.keys() - {*DEFAULTS, *OLDER_NAMES}):
        where = f"jobqueue.{config_name or 'slurm'}"
        warnings.warn(f"{where} has keys that mean nothing on Slurm: {text.some(unknown)}.", stacklevel=4)
    if isinstance(section.get("walltime"), int):
        section["walltime"] = _as_typed(section["walltime"])
    return {name: value for name, value in section.items() if name not in unknown}


def _key(name: object) -> str:
    return str(name).strip().lower().replace("-", "_")


def _by_key(mapping: object) -> dict[str, Any]:
    """Whatever the case of the keys. Where two differ only so, the later is the user's, laid over a default."""
    result: dict[str, Any] = {}
    for name, value in mapping.items() if isinstance(mapping, Mapping) else ():
        earlier = result.get(_key(name))
        if isinstance(earlier, Mapping) and isinstance(value, Mapping):
            result[_key(name)] = _by_key({**earlier, **value})
        else:
            result[_key(name)] = earlier if value is None else value
    return result


def _as_typed(walltime: int) -> int | str:
    """YAML reads 12:00:00 with no quotes as the number 43200, which Slurm would take for minutes."""
    for path, _ in dask.config.collect_yaml(dask.config.paths, return_paths=True):
        for typed in re.findall(r"(?im)\bwalltime\s*:\s*(\d+(?::\d\d?)+)", user_files.read_text(Path(path))):
            if sum(int(part) * 60**place for place, part in enumerate(reversed(typed.split(":")))) == walltime:
                return str(typed)
    return walltime
