"""A job file's `stages`: each laid over the file, and neighbours that ask for the same machines put together."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Callable

from curator_cluster.errors import BadInput, suggestion
from curator_cluster.jobfile.document import Item, bare
from curator_cluster.jobfile.model import FileStage, JobFile, Section
from curator_cluster.settings import JOB_FILES, values
from curator_cluster.settings.stages import OF_A_STAGE, StageList, StageText, stage_name

KEYS = (
    *("name", "run", "setup", "envs", "cluster"),
    *("num_nodes", "resources", "slurm", "activate", "workdir", "file_mounts"),
)
MERGED = ("cluster", "resources", "slurm", "options")  # key by key. Any other value is replaced whole.
MERGED_BY_OWN_NAMES = ("envs", "filemounts")
PLACES = ("job_dir", "base_job_dir", *JOB_FILES)
MAX_STAGES = 100


def add(job: JobFile, root: Item, listed: Item, read: Callable[[Item], JobFile]) -> JobFile:
    """`job` is what `root`, the file less its stages, says by itself."""
    if job.run or "script_path" in job.cluster:
        raise listed.error("`stages` stands in place of `run`: make that command a stage, or remove the stages.")
    if not isinstance(listed.value, list) or not 0 < len(listed.value) <= MAX_STAGES:
        raise listed.error(f"stages must be a list of 1 to {MAX_STAGES}, each like `- {{name: NAME, run: COMMAND}}`.")
    found: dict[str, FileStage] = {}
    for item in listed.value:
        keys = item.section(KEYS)
        if "name" not in keys:
            raise item.error(f"stage {len(found) + 1} has no name: give it one, such as `name: filter`.")
        name = keys["name"].parse(stage_name)
        if name.lower() in found:
            raise keys["name"].error(f"two stages are called {name}: give each its own name.")
        own = {key: inner for key, inner in item.mapping().items() if bare(key) != "name"}
        whole = read(laid_over(root, dataclasses.replace(item, value=own)))
        if not whole.run and "script_path" not in whole.cluster:
            raise item.error(f"stage {name} has no `run`: add its command.")
        if place := next((key for key in PLACES if whole.cluster.get(key) != job.cluster.get(key)), None):
            raise item.error(f"stage {name} sets cluster.{place}, but all stages share it: set it for the whole file.")
        found[name.lower()] = FileStage(name, whole, item)
    stages = tuple(found.values())
    on_slurm: dict[str, Section] = {"slurm": {}} if any("slurm" in stage.whole.sections for stage in stages) else {}
    return dataclasses.replace(job, stages=stages, sections={**on_slurm, **job.sections})


def laid_over(below: Item, above: Item, *, has_own_names: bool = False) -> Item:
    keys = dict(below.mapping())
    for key, item in above.mapping().items():
        name = key if has_own_names else next((name for name in below.mapping() if bare(name) == bare(key)), key)
        is_merged = not has_own_names and bare(key) in (*MERGED, *MERGED_BY_OWN_NAMES)
        is_merged &= isinstance(item.value, dict | None) and not item.path.lower().endswith("cluster.resources")
        if is_merged and name in keys and isinstance(keys[name].value, dict):
            item = laid_over(keys[name], item, has_own_names=bare(key) in MERGED_BY_OWN_NAMES)
        keys[name] = item
    return dataclasses.replace(above, value=keys)


def between(job: JobFile, first: str | None, last: str | None) -> JobFile:
    """The job with only these stages, and those that lie between them."""
    start, end = _index(job, "--from", first) or 0, _index(job, "--to", last)
    if end is not None and end < start:
        raise BadInput(f"stage {job.stages[end].name} comes before {job.stages[start].name}: swap --from and --to.")
    return dataclasses.replace(job, first_stage=start, last_stage=end)


def _index(job: JobFile, flag: str, name: str | None) -> int | None:
    names = [stage.name for stage in job.stages]
    if name is None:
        return None
    if not names:
        raise BadInput(f"{flag} names a stage, but {job.path} has no `stages`: leave it out.")
    wanted = values.clean(name).lower()
    if wanted not in map(str.lower, names):
        raise BadInput(f"{job.path} has no stage {name!r:.80}: {suggestion(name, names)}")
    return [name.lower() for name in names].index(wanted)


def allocations(job: JobFile) -> list[JobFile]:
    """A job for each allocation, in order. A file with no stages is its own."""
    parts: list[JobFile] = []
    before = job.first_stage
    left_out = [stage.name for stage in job.stages[before + len(job.chosen_stages) :]]
    for _, group in itertools.groupby(job.chosen_stages, key=lambda stage: _machines(stage.whole)):
        stages = list(group)
        after = [stage.name for stage in job.chosen_stages[before - job.first_stage + len(stages) :]]
        listed = StageList([_for_nodes(stage, job) for stage in stages], before, after, left_out)
        whole, modes = stages[0].whole, {stage.whole.mode for stage in stages}
        cluster = {name: value for name, value in job.cluster.items() if name in OF_A_STAGE}
        own_section = {name: section for name, section in whole.sections.items() if name == "slurm"}
        part = dataclasses.replace(
            whole,
            run="",
            setup=job.setup,
            envs=job.envs,
            mode=next(mode for mode in ("dask", "per-gpu", "per-node") if mode in modes),  # which needs the most
            is_plain_task=all(stage.whole.is_plain_task for stage in stages),
            cluster=cluster | {name: value for name, value in whole.cluster.items() if name not in OF_A_STAGE},
            sections={**job.sections, **own_section},
            after=() if parts else job.after,
            after_check=() if parts else job.after_check,
            after_any=() if parts else job.after_any,
            snapshot=job.snapshot,
            stages=tuple(stages),
            for_nodes=listed,
        )
        parts.append(part)
        before += len(stages)
    return parts or [job]


def refusal(first: JobFile, second: JobFile, platform: str) -> BadInput:
    """Why a platform that gives a job one allocation cannot run these stages."""
    earlier, stage = first.stages[-1], second.stages[0]
    before, now = _machines(earlier.whole), _machines(stage.whole)
    keys = ", ".join(key for key in {**before, **now} if before.get(key) != now.get(key))
    return stage.item.error(
        f"stage {stage.name} differs from stage {earlier.name} in {keys}, so it needs an allocation of its own. Only "
        f"Slurm gives one, not {platform}: make them the same, or submit two jobs and use --after."
    )


def _machines(whole: JobFile) -> dict[str, object]:
    """All that holds for an allocation, by the key that sets it."""

    def spelled(item: Item) -> object:
        return values.clean(item.value).lower() if isinstance(item.value, str) else item.plain()

    return {
        "num_nodes": whole.num_nodes or (None if "ssh" in whole.sections else 1),
        **{f"resources.{key}": spelled(item) for key, item in whole.resources.items()},
        **{f"slurm.{key}": str(item.plain()) for key, item in whole.sections.get("slurm", {}).items()},
        **{f"cluster.{name}": value for name, value in whole.cluster.items() if name not in OF_A_STAGE},
        "activate": whole.activate,
        "workdir": whole.workdir,
        "file_mounts": [(mount.target, mount.source) for mount in whole.mounts],
    }


def _for_nodes(stage: FileStage, job: JobFile) -> StageText:
    """What differs from the file."""
    whole = stage.whole
    own = {name: whole.cluster.get(name, "") for name in OF_A_STAGE if whole.cluster.get(name) != job.cluster.get(name)}
    envs = {name: value for name, value in whole.envs.items() if job.envs.get(name) != value}
    if whole.setup != job.setup:
        own["setup"] = whole.setup
    if envs:
        own["env"] = json.dumps(envs, ensure_ascii=False)
    if whole.is_plain_task:
        own["plain_task"] = "1"
    return StageText(stage.name, {"command": whole.run, "mode": whole.mode, **own})
