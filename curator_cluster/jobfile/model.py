"""A job as its file describes it, whatever the file's form and whichever platform will run it."""

from __future__ import annotations

import functools
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from curator_cluster import masking, settings
from curator_cluster.engines import registry
from curator_cluster.errors import BadInput
from curator_cluster.files import Json
from curator_cluster.jobfile.document import Item
from curator_cluster.settings import shell_text, variables
from curator_cluster.settings.stages import StageList

T = TypeVar("T")
Section = dict[str, Item]
EVERYWHERE = ("name", "num_nodes", "workdir", "envs", "secrets", "setup", "run")


@dataclass(frozen=True)
class Amount:
    """SkyPilot's `16`, or `16+`; and for memory, `4x`."""

    number: float
    or_more: bool
    per_cpu: bool = False

    def allows(self, have: float) -> bool:
        return have >= self.number if self.or_more else have == self.number

    def for_cpus(self, cpus: float) -> float:
        return self.number * cpus if self.per_cpu else self.number


@dataclass(frozen=True)
class Mount:
    target: str
    source: str  # a local path, or a URL such as gs://bucket/folder
    copy: bool
    item: Item
    bucket: str = ""  # the `name` of one that SkyPilot would make, and fill from a local source

    @property
    def is_local(self) -> bool:
        return bool(self.source) and "://" not in self.source


@dataclass(frozen=True)
class FileStage:
    name: str
    whole: JobFile  # the file with this stage's keys laid over it
    item: Item


@dataclass(frozen=True)
class JobFile:
    path: Path
    name: str
    num_nodes: int | None = None
    accelerator: str | None = None  # as typed
    gpus: int = 0
    cpus: Amount | None = None
    memory: Amount | None = None  # GiB
    image: str | None = None
    workdir: Path | None = None
    envs: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)
    stored_secrets: Section = field(default_factory=dict)  # in SkyPilot's server. The value is the key that names it.
    mounts: tuple[Mount, ...] = ()
    activate: str = ""
    setup: str = ""
    run: str = ""
    mode: str = "dask"
    mode_why: str = ""
    is_plain_task: bool = False  # it has no `cluster` section, so it was not written with our settings in mind
    cluster: dict[str, str] = field(default_factory=dict)  # settings of `run`, as text
    cluster_items: Section = field(default_factory=dict, repr=False, compare=False)  # the same, with their lines
    resources: Section = field(default_factory=dict)
    sections: dict[str, Section] = field(default_factory=dict)  # each platform's own
    given: Section = field(default_factory=dict)  # every key that a platform has to honour, or report
    task: Section = field(default_factory=dict)  # the file less our sections, for SkyPilot
    vertex_spec: Json | None = None  # the CustomJobSpec, where the file is Vertex AI's
    after: tuple[str, ...] = ()  # from `submit`: the platform's ids of the jobs that must succeed first
    after_check: tuple[str, ...] = ()  # a command that fails if one of those has failed though Slurm says otherwise
    after_any: tuple[str, ...] = ()  # likewise, those that must only have ended
    stages: tuple[FileStage, ...] = ()
    first_stage: int = 0  # from `submit --from`
    last_stage: int | None = None  # from `submit --to`
    snapshot: bool = False
    submitted_in: str = ""  # the job's directory, for nodes that have another
    document: Item | None = field(default=None, repr=False, compare=False)  # all its keys, for the record
    for_nodes: StageList | None = None  # once it has been cut down to one allocation's stages

    @property
    def slug(self) -> str:
        """The name, in a form that every platform and file system takes."""
        name = unicodedata.normalize("NFC", self.name).lower()
        return re.sub(r"[^a-z0-9]+", "-", name)[:30].strip("-") or "job"

    @property
    def engine(self) -> registry.Engine | None:
        return registry.active(self.mode, self.own_settings.engine)

    @property
    def engines(self) -> list[registry.Engine]:
        return [whole.engine for whole in self.chosen_wholes if whole.engine]

    @property
    def chosen_wholes(self) -> list[JobFile]:
        """Each stage that is to run, as a file of its own. A file with no stages is its own."""
        return [stage.whole for stage in self.chosen_stages] or [self]

    @property
    def chosen_stages(self) -> tuple[FileStage, ...]:
        return self.stages[self.first_stage : None if self.last_stage is None else self.last_stage + 1]

    @property
    def mode_in_words(self) -> str:
        if not self.stages:
            return "on a Ray cluster" if self.engine is registry.RAY else f"in {self.mode} mode ({self.mode_why})"
        kinds = (
            (one.name, one.whole.engine.name if one.whole.engine else one.whole.mode) for one in self.chosen_stages
        )
        return "in stages: " + ", ".join(f"{name} ({kind})" for name, kind in kinds)

    @property
    def local_mounts(self) -> list[Mount]:
        return [mount for mount in self.mounts if mount.is_local]

    def item(self, platform: str, key: str) -> Item | None:
        return self.sections.get(platform, {}).get(key)

    def option(self, platform: str, key: str, parser: Callable[[str], T]) -> T | None:
        item = self.item(platform, key)
        return item.parse(parser) if item else None

    def options(self, platform: str, key: str, parser: Callable[[str], Iterable[T]]) -> list[T]:
        """The values of a key that takes a list, each of whose entries may hold several values."""
        item = self.item(platform, key)
        return [value for entry in item.items() for value in entry.parse(parser)] if item else []

    def variables(self, without: Collection[str] = ()) -> dict[str, str]:
        """What tells `curator-cluster run` on each node what to do. It holds none of `secrets`."""
        chosen = {**self.cluster, "mode": self.mode, "setup": self.setup, "command": self.run}
        chosen["env"] = json.dumps(self.envs, indent=2, ensure_ascii=False) if self.envs else ""
        chosen["stages"] = self.for_nodes.as_text() if self.for_nodes else ""
        chosen["plain_task"] = "1" if self.is_plain_task else ""
        chosen |= {"snapshot": "1" if self.snapshot else "", "submitted_in": self.submitted_in}
        passed_otherwise = list(self.envs) if "env" in without else []
        chosen["env_names"] = ",".join([*passed_otherwise, *self.secrets, *self.stored_secrets])
        chosen["secret_names"] = " ".join({**self.secrets, **self.stored_secrets})
        for name, value in chosen.items():
            if len(value.encode()) > settings.LONGEST_VALUE:
                key = {"command": "run", "env": "envs"}.get(name, name)
                raise BadInput(f"{self.path}: {key} is over the limit of {settings.LONGEST_VALUE} bytes: use a file.")
        return {variables.PREFIX + name.upper(): v for name, v in chosen.items() if v and name not in without}

    @functools.cached_property
    def own_settings(self) -> settings.Settings:
        """The settings that the file itself gives."""
        return settings.resolve(self.cluster, {})

    def settings_on_nodes(
        self, environ: Mapping[str, str], added: Mapping[str, str] | None = None
    ) -> settings.Settings:
        """The settings on nodes that inherit `environ`. `added` are the platform's own variables."""
        return settings.resolve({}, {**environ, **self.variables(), **(added or {})})

    def secret_variables(self) -> dict[str, str]:
        """`secrets`, apart from the rest so that they stay out of scripts and dry runs."""
        return {masking.SECRET_ENV: json.dumps(self.secrets)} if self.secrets else {}

    def warnings(self) -> list[str]:
        """The warnings that hold on every platform."""
        if self.stages:
            return [warning for stage in self.chosen_stages for warning in stage.whole.warnings()]
        found = [] if self.activate else shell_text.lost_activation(self.setup, self.run)
        if shell_text.starts_cluster(self.run):
            if self.engine:
                found.append(shell_text.OWN_CLUSTER_BESIDE_OURS)
            elif self.num_nodes != 1 or self.mode == "per-gpu":
                found.append(shell_text.OWN_CLUSTER_ON_EACH_NODE)
        return found

    def unhonoured(self, platform: str, honoured: Collection[str]) -> list[str]:
        return [
            f"{item.where}{platform} cannot honour {key}, so it is ignored."
            for key, item in self.given.items()
            if key not in (*EVERYWHERE, *honoured)
        ]
