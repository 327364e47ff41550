"""Decides what a call does with each shard, or refuses the call. It reads no file and no clock.

A real run, a dry run and `curator-cluster shards` all go by `reason_to_do`, so they cannot disagree.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from curator_cluster import text
from curator_cluster.errors import BadInput
from curator_cluster.shards.recipes import OF_THE_RECIPE, Comparison, Reason
from curator_cluster.shards.record import Record, Stamp, Status
from curator_cluster.shards.worker.locations import resolve
from curator_cluster.shards.worker.stamps import BY_CONTENT, UNSURE

Identity = tuple[Stamp, str]  # an input's stamp, and the digest that it had with that stamp


class Shard(NamedTuple):
    name: str  # of its target, under the output folder
    path: str  # of its input
    real_path: str  # the same with no link in it
    source: str  # the same, relative to the output
    stamp: Stamp
    is_folder: bool = False

    @property
    def size(self) -> int:
        return self.stamp[0]

    @property
    def weight(self) -> int:
        """The shard's share of the work. An empty input takes some time too."""
        return self.stamp[0] + 1


class Whereabouts(enum.Enum):
    """Where a record's input is, if this call does not list it under that name."""

    PRESENT = enum.auto()
    LISTED = enum.auto()  # the call reaches the same file by another path
    GONE = enum.auto()
    NO_OUTPUT = enum.auto()  # it is gone, or another input has its name, and no output of it is left to lose
    WITHDRAWN = enum.auto()  # by the `map_shards` that wrote it
    REGROUPED = enum.auto()  # it lies in a folder that is an input now, or it is a folder whose files are


@dataclass
class Facts:
    output: str
    shards: Mapping[str, Shard]  # these five by the name of the output
    records: Mapping[str, Record]
    damaged: Collection[str]  # a file is missing, or not of its recorded size
    whereabouts: Mapping[str, Whereabouts]
    identities: Mapping[str, Identity | None]  # for `needs_digest`. A shard that is not among them has to wait.
    comparison: Comparison
    earlier_attempts: Collection[str] = ()  # the runs of this Slurm job before its requeue


@dataclass(frozen=True)
class Choices:
    orphans: str | None = None
    redo_limit: float | None = None
    limit: int | None = None
    max_failed: float = 0


class Task(NamedTuple):
    shard: Shard
    reason: Reason


@dataclass
class Plan:
    to_do: list[Task] = field(default_factory=list)
    deferred: list[Task] = field(default_factory=list)  # by `limit`
    skipped: list[Record] = field(default_factory=list)
    set_aside: list[tuple[Shard, Record]] = field(default_factory=list)  # by an earlier attempt of this job
    refreshed: list[Record] = field(default_factory=list)  # skipped ones whose input has a new time or place
    withdrawn: list[Record] = field(default_factory=list)
    forgotten: list[Record] = field(default_factory=list)  # their inputs are gone, and they have no output
    kept: int = 0  # outputs whose inputs are gone
    change: str = ""  # of the recipe, in words
    accept_code: str = ""


def needs_digest(shard: Shard, record: Record | None) -> bool:
    """Size and time decide first. A record of release 0.2.0 takes the digest of an input that looks unchanged."""
    if not record or not record.is_whole or record.stamp[0] != shard.size:
        return False
    if not record.digest:
        return record.stamp[1] == shard.stamp[1]
    return not _looks_unchanged(shard, record)


def _looks_unchanged(shard: Shard, record: Record) -> bool:
    is_same_stamp = record.stamp == shard.stamp and shard.stamp[2] != UNSURE
    return is_same_stamp and (record.source == shard.source or shard.stamp[2] == BY_CONTENT)


def has_same_input(shard: Shard, record: Record, identity: Identity | None) -> bool:
    if not record.digest:
        return record.stamp[:2] == shard.stamp[:2]
    if identity:
        return identity[1] == record.digest
    return _looks_unchanged(shard, record)


def reason_to_do(record: Record, comparison: Comparison, *, is_same_input: bool, is_damaged: bool) -> Reason | None:
    """None if the shard's outputs are current. A changed function comes last, as only that is subject to a limit."""
    if record.failure:
        return Reason.FAILED
    if not record.is_whole:
        return Reason.UNFINISHED if record.status is Status.TO_DO else Reason.NEW
    of_recipe = comparison.reason(record.recipe)
    if of_recipe is Reason.VERSION:
        return of_recipe
    if not is_same_input:
        return Reason.INPUT
    return Reason.OUTPUT if is_damaged else of_recipe


def decide(facts: Facts, choices: Choices) -> Plan:
    plan, tasks, displaced, moved_folders = Plan(), [], [], set()
    for name, shard in facts.shards.items():
        record, identity = facts.records.get(name), facts.identities.get(name)
        if not record:
            tasks.append(Task(shard, Reason.NEW))
            continue
        if name not in facts.identities and needs_digest(shard, record):
            continue
        is_same_input = has_same_input(shard, record, identity)
        if record.source not in ("", shard.source) and is_same_input:
            moved_folders.add(_move_of(record, shard))
        elif record.source not in ("", shard.source) and record.files:
            displaced.append((shard, record))
        reason = reason_to_do(record, facts.comparison, is_same_input=is_same_input, is_damaged=name in facts.damaged)
        if reason is Reason.FAILED and _is_set_aside_by_this_job(shard, record, facts):
            plan.set_aside.append((shard, record))
        elif reason:
            tasks.append(Task(shard, reason))
        else:
            _skip(plan, shard, record, identity)
    if len(plan.set_aside) > choices.max_failed:
        tasks += [Task(shard, Reason.FAILED) for shard, _ in plan.set_aside]
        plan.set_aside = []

    renamed, orphans = _sort_out_unlisted(plan, facts, choices)
    orphans += _sort_out_displaced(plan, facts, displaced, moved_folders, choices)
    _decide_on_orphans(plan, facts, orphans, choices)
    if renamed:
        tasks = [Task(shard, Reason.RENAMED if shard.source in renamed else reason) for shard, reason in tasks]
    tasks.sort(key=lambda task: task.reason is Reason.FAILED)
    limit = len(tasks) if choices.limit is None else choices.limit
    plan.to_do, plan.deferred = tasks[:limit], tasks[limit:]
    _weigh_change(plan, facts, choices)
    return plan


def _skip(plan: Plan, shard: Shard, record: Record, identity: Identity | None) -> None:
    if identity or record.status is not Status.DONE or record.source not in ("", shard.source):
        stamp, digest = identity or (record.stamp, record.digest)
        record = record._replace(status=Status.DONE, source=shard.source, stamp=stamp, digest=digest, was_cut_off=False)
        plan.refreshed.append(record)
    plan.skipped.append(record)


def _is_set_aside_by_this_job(shard: Shard, record: Record, facts: Facts) -> bool:
    """A requeue goes on with the same work, so it does not try again what has failed in just this way."""
    is_unchanged = record.stamp[:2] == shard.stamp[:2] and not facts.comparison.reason(record.recipe)
    return record.status is Status.FAILED and record.run in facts.earlier_attempts and is_unchanged


def _move_of(record: Record, shard: Shard) -> tuple[str, str]:
    """The old and the new place of the folder that the output's name is relative to."""
    depth = shard.name.count("/") + 1
    return record.source.rsplit("/", depth)[0], shard.source.rsplit("/", depth)[0]


def _sort_out_unlisted(plan: Plan, facts: Facts, choices: Choices) -> tuple[set[str], list[Record]]:
    """Goes through the records that no shard has the name of. Returns the renamed sources, and the orphans."""
    renamed: set[str] = set()
    orphans: list[Record] = []
    unlisted = [(facts.records[name], where) for name, where in facts.whereabouts.items() if name not in facts.shards]
    sources = {shard.source for shard in facts.shards.values()} if unlisted else set()
    for record, where in unlisted:
        if record.source in sources:
            renamed.add(record.source)
            plan.withdrawn.append(record)
        elif where in (Whereabouts.WITHDRAWN, Whereabouts.REGROUPED):
            plan.withdrawn.append(record)
        elif where is Whereabouts.GONE:
            orphans.append(record)
        elif where is Whereabouts.NO_OUTPUT:
            (plan.withdrawn if choices.orphans == "remove" else plan.forgotten).append(record)
    return renamed, orphans


def _sort_out_displaced(
    plan: Plan,
    facts: Facts,
    displaced: Iterable[tuple[Shard, Record]],
    moved_folders: Collection[tuple[str, str]],
    choices: Choices,
) -> list[Record]:
    """Goes through the shards whose output was made from another input, with other content. Returns the orphans."""
    orphans: list[Record] = []
    for shard, record in displaced:
        where = facts.whereabouts[record.name]
        has_moved = where is Whereabouts.GONE and _move_of(record, shard) in moved_folders
        if where in (Whereabouts.LISTED, Whereabouts.NO_OUTPUT) or has_moved:  # nothing of another input is lost
            continue
        if where is Whereabouts.PRESENT or (where is Whereabouts.GONE and choices.orphans == "keep"):
            raise BadInput(
                f"the output {facts.output}/{shard.name} belongs to the input {_path(record, facts)}, and "
                f"{shard.path} would replace it: choose another output, or give the inputs' common folder. If the new "
                'input takes the place of the old one, remove the old one and pass orphans="remove".'
            )
        (orphans if where is Whereabouts.GONE else plan.withdrawn).append(record)
    return orphans


def _decide_on_orphans(plan: Plan, facts: Facts, orphans: Sequence[Record], choices: Choices) -> None:
    if choices.orphans == "remove":
        plan.withdrawn += orphans
    elif choices.orphans == "keep":
        plan.kept = len(orphans)
    elif orphans:
        inputs = text.some((text.short(_path(record, facts), 300) for record in orphans), 3)
        raise BadInput(
            f"{facts.output} has the outputs of {text.count(len(orphans), 'input')} that "
            f'{"is" if len(orphans) == 1 else "are"} gone: {inputs}. After a takedown, pass orphans="remove" to '
            'withdraw those outputs. If the inputs were only cleared away, pass orphans="keep".'
        )


def _path(record: Record, facts: Facts) -> str:
    return resolve(facts.output, record.source) if record.source else f"the input of {record.name}"


def _weigh_change(plan: Plan, facts: Facts, choices: Choices) -> None:
    def records_of(tasks: Iterable[Task], *reasons: Reason) -> list[Record]:
        return [facts.records[task.shard.name] for task in tasks if task.reason in reasons]

    tasks, comparison = [*plan.to_do, *plan.deferred], facts.comparison
    changed = Counter(one.recipe for one in records_of(tasks, *OF_THE_RECIPE))
    if not changed:
        return
    plan.change = comparison.change(changed.most_common(1)[0][0])
    plan.accept_code = comparison.accept_code({one.recipe for one in records_of(tasks, Reason.FUNCTION)})
    redone = records_of(plan.to_do, Reason.FUNCTION)
    seconds = sum(record.seconds or 0 for record in redone)
    if choices.redo_limit is not None and seconds > choices.redo_limit:
        raise BadInput(
            f"the function has changed: {plan.change}. Doing {text.count(len(redone), 'shard')} of {facts.output} "
            f"again would take {text.duration(seconds)} of the workers' time, and redo_limit allows "
            f"{text.duration(choices.redo_limit)}. To do them again, raise redo_limit, pass redo_limit=None, or change "
            f'version. If the change does not affect the outputs, pass accept="{plan.accept_code}" to keep them.'
        )


def seconds_per_byte(records: Iterable[Record]) -> float | None:
    seconds = weight = 0.0
    for record in records:
        if record.seconds is not None:
            seconds, weight = seconds + record.seconds, weight + record.stamp[0] + 1
    return seconds / weight if weight else None


def estimate(shards: Sequence[Shard], records: Mapping[str, Record]) -> float | None:
    """The workers' time for these shards: each one's own past time, or else that of as many bytes."""
    if not shards:
        return 0
    if (rate := seconds_per_byte(records.values())) is None:
        return None
    total = 0.0
    for shard in shards:
        record = records.get(shard.name)
        own = record.seconds if record and record.stamp[0] == shard.size else None
        total += rate * shard.weight if own is None else own
    return total
