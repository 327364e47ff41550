"""The user's code as `submit` finds it, and the snapshot that is made of that."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from curator_cluster import programs, text
from curator_cluster.errors import BadInput, Problem
from curator_cluster.jobdir.job import absolute
from curator_cluster.jobfile import JobFile
from curator_cluster.platforms import activation, ignoring
from curator_cluster.platforms.slurm.batch_script import Runtime
from curator_cluster.provenance import code as reading
from curator_cluster.provenance import environments, search, shell_scripts
from curator_cluster.provenance.code import Code
from curator_cluster.provenance.environments import Environment
from curator_cluster.provenance.pinning import PinnedCode
from curator_cluster.settings import values

SIGNS_OF_A_PROJECT = ("pyproject.toml", "setup.py", "__init__.py", ".git")
PROBE = "import json, os, sys; print(); print(json.dumps([sys.prefix, sys.path, os.environ.get('PYTHONPATH', '')]))"
PROBE_TIMEOUT = 300
INSTALLS_A_COPY = re.compile(r"\bpip3? +install\b(?![^\n;&|]*(?:-e|--editable)\b)[^\n;&|]* ['\"]?\.(?:[\s\[/'\";&]|$)")


@dataclass(frozen=True)
class Project:
    """The stages that share a workdir. Nearly every job has one."""

    workdir: Path
    stages: Mapping[int, JobFile]  # by their number
    is_remote: bool  # the nodes get a copy of the workdir, and see no other folder here

    @property
    def commands(self) -> list[str]:
        return [words for one in self.stages.values() for words in (one.setup, one.run) if words]

    @property
    def all_text(self) -> str:
        """All that may name a file."""
        keys = ("script_path", "preload")
        more = [words for one in self.stages.values() for words in (one.activate, *map(one.cluster.get, keys))]
        return "\n".join([*self.commands, *filter(None, more)])


def projects_of(spec: JobFile, *, is_remote: bool) -> list[Project]:
    """A remote job with no workdir runs the code of its image."""
    by_workdir: dict[Path, dict[int, JobFile]] = {}
    for number, whole in enumerate([stage.whole for stage in spec.stages] or [spec], 1):
        if whole.workdir or not is_remote:
            by_workdir.setdefault(whole.workdir or Path.cwd(), {})[number] = whole
    return [Project(workdir, stages, is_remote) for workdir, stages in by_workdir.items()]


def read(project: Project, environ: Mapping[str, str], *, for_snapshot: bool) -> Code:
    workdir, folders = str(project.workdir), ["."]
    for whole in () if project.is_remote else project.stages.values():
        variables = {**environ, **whole.envs}
        folders += reading.folders_named_in(project.all_text, workdir, variables)
        folders += environments.Environment("", []).code_folders(variables)
        if environment := environment_of(whole, workdir, variables):
            folders += environment.code_folders(variables)
    mounts = _mounted_projects(project) if for_snapshot else {}
    if for_snapshot and not project.is_remote:
        alike = {(one.activate, Runtime.of(one).interpreter): one for one in project.stages.values()}
        folders += [folder for whole in alike.values() for folder in _after_activation(whole, workdir, environ)]
    code = reading.capture(workdir, [*folders, *mounts.values()], project.all_text)
    for target, source in mounts.items():
        inside = [name for name in code.files if search.is_inside(code.path_of(name), [source])]
        code.aliases |= {code.name_of(target + code.path_of(name)[len(source) :]): name for name in inside}
        code.roots.append(code.name_of(target))
    return code


def environment_of(whole: JobFile, workdir: str, environ: Mapping[str, str]) -> Environment | None:
    """The job's, where that shows without running anything."""
    runtime = Runtime.of(whole)
    if runtime.container != "none" and "slurm" in whole.sections:
        return None
    if runtime.python or whole.activate:
        return Environment.named_in(f"{runtime.python or ''}\n{whole.activate}", workdir)
    return Environment.own() if whole.engine else Environment.of_command(whole.run, workdir, environ)


def _after_activation(whole: JobFile, workdir: str, environ: Mapping[str, str]) -> list[str]:
    """Only `activate` itself can tell what it brings. If it fails here, the nodes say what the snapshot lacks."""
    runtime = Runtime.of(whole)
    if runtime.container != "none" or not runtime.brings_package:
        return []
    argv = [*activation.wrapper(whole), os.path.expanduser(runtime.interpreter), "-c", PROBE]
    with contextlib.suppress(Problem, OSError, ValueError, IndexError):
        done = programs.call(argv, PROBE_TIMEOUT, cwd=workdir, env={**environ, **runtime.variables(whole)})
        prefix, import_path, python_path = json.loads(done.stdout.splitlines()[-1])
        return Environment.of_path(prefix, import_path).code_folders({"PYTHONPATH": python_path})
    return []


def _mounted_projects(project: Project) -> dict[str, str]:
    """By their paths in the container. Any other mount is data."""
    pairs = []
    for whole in project.stages.values():
        if not project.is_remote and Runtime.of(whole).container != "none":
            pairs += [(mount.source, mount.target) for mount in whole.local_mounts]
            typed = (f"{one}:{one}".split(":") for one in whole.options("slurm", "mounts", values.names))
            pairs += [(source, target) for source, target, *_ in typed]
    return {
        os.path.normpath(project.workdir / os.path.expanduser(target)): os.path.realpath(absolute(source))
        for source, target in pairs
        if any((absolute(source) / name).exists() for name in SIGNS_OF_A_PROJECT)
    }


def snapshot_of(project: Project, code: Code) -> PinnedCode:
    if code.over_limit:
        raise BadInput(
            f"the code is over a snapshot's limit of {reading.LIMIT}, from {code.over_limit[0]} on: let git "
            "ignore what is not code, or move it out of the workdir."
        )
    contents = code.files | {alias: code.files[name] for alias, name in code.aliases.items()}
    if project.is_remote:  # what stays behind must not travel in the snapshot
        entries = ignoring.walk(Path(code.workdir), Path(), is_workdir=True)
        shipped = {code.name_of(str(entry.path)) for entry in entries if not entry.is_ignored}
        contents = {name: content for name, content in contents.items() if name in shipped}
    return pinned(project, contents, code.roots)


def pinned(project: Project, contents: Mapping[str, bytes], roots: Sequence[str]) -> PinnedCode:
    scripts = shell_scripts.among(contents)
    reached = shell_scripts.reached(project.commands, scripts)
    shell_text = "\n".join([*project.commands, *(os.fsdecode(scripts[name]) for name in reached)])
    if found := shell_scripts.DROPS_THE_HOOK.search(shell_text):
        raise BadInput(
            f"with `{found[0]}`, Python would run your current code and not the snapshot: leave out one of them."
        )
    out_of_reach = b"\n".join(content for name, content in contents.items() if name.endswith(".py"))
    out_of_reach += "\n".join(whole.activate for whole in project.stages.values()).encode()

    def runs_live(name: str) -> bool:
        file = os.path.basename(name)
        if name in scripts and os.fsencode(file) in out_of_reach:
            return True
        is_python = name.endswith(".py") or b"python" in contents[name][:100].partition(b"\n")[0]
        return not (is_python or search.is_configuration(name)) and name not in reached and file in shell_text

    def is_generated(name: str) -> bool:
        return search.is_configuration(name) and shell_scripts.writes(shell_text, os.path.basename(name))

    contents = {name: content for name, content in contents.items() if not is_generated(name)}
    return PinnedCode(dict(contents), is_snapshot=True, roots=list(roots), runs_live=[*filter(runs_live, contents)])


def warnings(project: Project, code: Code) -> list[str]:
    """For a snapshot."""
    found = []
    if folders := [name for name, why in code.left_out.items() if why == search.TOO_LARGE]:
        hint = "if it is data, let git ignore it"
        found.append(f"{text.some(folders, 3)} is {search.TOO_LARGE}, so the snapshot may lack code there: {hint}.")
    if install := next(filter(None, map(INSTALLS_A_COPY.search, project.commands)), None):
        found.append(f"`{install[0].strip()}` installs your current code, not the snapshot: install it with -e.")
    return found
