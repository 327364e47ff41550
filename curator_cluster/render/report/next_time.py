"""The "Next time" of a job, whatever its stages: lines for each allocation, and the job file that they make."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import yaml

from curator_cluster.jobs import cost
from curator_cluster.jobs.status.facts import JobStatus
from curator_cluster.render.report import recommendations
from curator_cluster.render.report.recommendations import Line


def lines(status: JobStatus) -> list[Line]:
    """Stages that share an allocation get the same machines, or they would no longer share it."""
    # All elements of an array have one job file, which must suit the longest.
    status = max(status.elements.values(), key=lambda element: element.duration or 0, default=status)
    names = [stage.name for stage in status.stages]
    planned = {stage["name"]: stage["allocation"] for stage in status.facts.record.get("stages", [])}
    found: list[Line] = []
    before: list[tuple[str, object]] = []
    for number, part in enumerate(status.allocations or [status]):
        own = recommendations.lines(cost.of(part), part.snapshot, has_succeeded=part.exit_code == 0)
        machines = _unlike([line for line in own if not line.stage], before)
        before = [(line.key, line.value) for line in machines]
        if status.allocations:
            sharing = [name for name in names if planned.get(name) == number]
            machines = [dataclasses.replace(line, stage=name) for name in sharing for line in machines]
        found += [*machines, *(line for line in own if line.stage)]
    return sorted(found, key=lambda line: names.index(line.stage) if line.stage in names else -1)


def _unlike(machines: Sequence[Line], before: Sequence[tuple[str, object]]) -> list[Line]:
    """Neighbours that agree in all would be put into one allocation, with the time of only one."""
    if not machines or [(line.key, line.value) for line in machines] != list(before):
        return list(machines)
    *rest, time = machines
    longer = f"{int(str(time.value).removesuffix('m')) + 1}m"
    return [*rest, Line(time.key, longer, f"{time.reason}; one more minute keeps this stage in its own allocation")]


def key_for_set(line: Line, status: JobStatus) -> str:
    """--set takes a dot for a step into a section, and a number for a place in the list."""
    names = [stage.name for stage in status.stages]
    is_unclear = line.stage in names and bool(set(line.stage) & set(".="))
    return f"stages.{names.index(line.stage) if is_unclear else line.stage}.{line.key}" if line.stage else line.key


def as_yaml(found: Sequence[Line], platform: str) -> str:
    shown = []
    for stage, own in itertools.groupby(found, key=lambda line: line.stage):
        rows = _sections(list(own), platform)
        if stage:
            shown += [] if "stages:" in shown else ["stages:"]
            name = yaml.safe_dump({"name": stage}, allow_unicode=True, width=10**6).strip()
            rows = [f"  - {name}", *(f"    {row}" for row in rows)]
        shown += rows
    return "\n".join(shown)


def _sections(found: Sequence[Line], platform: str) -> list[str]:
    def section_of(line: Line) -> str:
        return line.key.rpartition(".")[0]

    shown = []
    for section, of_section in itertools.groupby(sorted(found, key=section_of), key=section_of):
        rows = [f"{section}:"] if section else []
        for line in of_section:
            indent = "  " if section else ""
            rows += [f"{indent}# {line.reason}", f"{indent}{line.key.rpartition('.')[2]}: {line.value}"]
        if section == "slurm" and platform != "slurm":
            rows = [f"# {row}" for row in rows]
        shown += rows
    return shown
