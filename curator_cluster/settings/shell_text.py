"""Reads users' shell text, to find mistakes that would otherwise pass in silence."""

from __future__ import annotations

import re

_COMMAND_START = r"(?:^|[;&|({]|\b(?:then|do|else|exec)\s)\s*"
_ACTIVATES = re.compile(
    _COMMAND_START
    + r"((?:source|\.|(?:conda|mamba|micromamba) +activate|module +(?:load|add)|spack +load) +[^\s;&|]+)",
    re.MULTILINE,
)
_ENDS_IN_EXPORT = re.compile(_COMMAND_START + r"(export +\w+)[^\n;&|]*[\s;]*\Z", re.MULTILINE)
_STARTS_CLUSTER = re.compile(
    _COMMAND_START + r"(?:\w+=\S* +|exec +)*(?:\S*curator-cluster|\S*python\S* +-m +curator_cluster) +run\b",
    re.MULTILINE,
)
_RUNS_SCRIPT = re.compile(
    _COMMAND_START + r"(?:\w+=\S* +)*\S*python[\d.]* +(?:-[a-zA-Z] +)*[\"']?([\w./-]+\.py)\b", re.MULTILINE
)
_MAY_GO_ELSEWHERE = re.compile(_COMMAND_START + r"(?:cd|pushd|if|case)\b|\|\|", re.MULTILINE)

OWN_CLUSTER_ON_EACH_NODE = (
    "`curator-cluster run` in a job's command starts a private cluster on each node, so each does all the work. "
    "For one cluster of all nodes, give `run:` the script's own command, and add a `cluster:` section."
)
OWN_CLUSTER_BESIDE_OURS = (
    "`curator-cluster run` in a job's command starts a second cluster on one node, while the job's own stays idle. "
    "Give the job the script's own command."
)


def lost_activation(setup: str, command: str) -> list[str]:
    """`setup` runs in a shell of its own. A command that activates for itself shows that its author knows."""
    found = _ACTIVATES.search(_bare(setup)) or _ENDS_IN_EXPORT.search(_bare(setup))
    if not found or _ACTIVATES.search(_bare(command)):
        return []
    return [
        f"`{found[1]}` in setup lasts only until setup ends, so neither the workers nor the command get it: "
        "put it under `activate` in a job file, or do it before `curator-cluster run`."
    ]


def starts_cluster(command: str) -> bool:
    return bool(_STARTS_CLUSTER.search(_bare(command)))


def python_scripts(command: str) -> list[str]:
    """Those that the command starts with Python, unless it changes its folder or has a condition."""
    bare = _bare(command)
    return [] if _MAY_GO_ELSEWHERE.search(bare) else _RUNS_SCRIPT.findall(bare)


def _bare(script: str) -> str:
    """Without comments, and with single spaces."""
    lines = (" ".join(re.sub(r"(^|\s)#.*", "", line).split()) for line in script.splitlines())
    return "\n".join(filter(None, lines))
