"""Holds this node to the stage's code. On rank 0 it also reads that code, compares it, and keeps the record."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from curator_cluster import text
from curator_cluster.background import off_loop
from curator_cluster.errors import Problem, in_brief
from curator_cluster.node.context import Node
from curator_cluster.node.stage_record import StageRecorder
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.messages import CodeDiffers, warning
from curator_cluster.provenance import code as reading
from curator_cluster.provenance import history, pinning, search, shell_scripts
from curator_cluster.provenance.code import Code
from curator_cluster.provenance.environments import changes, is_code_folder
from curator_cluster.provenance.pinning import Pin, PinnedCode, Role
from curator_cluster.provenance.record import RecordedCode

T = TypeVar("T")


class StageCode:
    """One for each stage."""

    def __init__(self, node: Node, workdir: str) -> None:
        self.node, self.workdir = node, workdir
        self._recorder = StageRecorder(node, self.workdir) if node.coordinator else None
        self._snapshot: PinnedCode | None = None
        self._code: Code | None = None
        self._reading: asyncio.Task[object] | None = None
        self._writing: list[asyncio.Task[object]] = []
        self._turn = asyncio.Lock()

    async def pin_snapshot(self) -> None:
        """Before `setup`, which runs the snapshot too."""
        if self.node.job_settings.has_snapshot:
            self.node.pin, self._snapshot = await off_loop(self._read_snapshot)

    def begin(self) -> None:
        """After `setup`. Rank 0 reads the code while the engine starts, and `until_pinned` waits for that."""
        node, settings, placement = self.node, self.node.settings, self.node.placement
        has_several_readers = settings.has_cluster or placement.size > 1
        shares_files = not placement.leader  # else each node has a copy of its own, which nobody edits
        if not self._snapshot and has_several_readers and shares_files and not settings.serves_notebook:
            role = Role.FOLLOWER if settings.active_engine and settings.active_engine.follows_edits else Role.COMMAND
            node.pin = Pin(node.layout.attempt.pinned_code(node.stage.number), self.workdir, role)
        if self._recorder:
            self._reading = node.tasks.start(self._check_snapshot() if self._snapshot else self._read_live())

    async def until_pinned(self) -> None:
        if self._reading:
            await asyncio.shield(self._reading)

    async def follow(self, folders: Sequence[str], takes_edits: bool) -> bool:
        """A script has come that imports from these folders. Returns whether another version is pinned now."""
        if self._snapshot:
            await self._tried(self._warn_of_folders_outside, folders)
        elif self.node.pin and self._code:
            async with self._turn:
                return await self._read_live(folders, takes_edits)
        return False

    async def finish(self) -> None:
        if self._recorder and self._reading and self._reading.done():
            self._reading = None
            await self.node.tasks.within(timeouts.RECORD_AT_END, asyncio.gather(*self._writing, self._check_again()))

    async def _write_entry(self, code: Code | RecordedCode | None) -> None:
        """The command waits only for an entry that is printed, as their output would mix."""
        assert self._recorder
        self._writing.append(self.node.tasks.start(self._tried(self._recorder.write, code)))
        if self.node.placement.prints_marker:
            await self._writing[-1]

    async def _tried(self, work: Callable[..., T], *arguments: object) -> T | None:
        """Whatever goes wrong with the record, the job goes on."""
        try:
            return await asyncio.wait_for(off_loop(work, *arguments), timeouts.FILE)
        except Exception as error:
            self._warn("record", f"the record of what this job ran is incomplete ({in_brief(error)}).")
            return None

    def _warn(self, topic: str, words: str) -> None:
        """From any thread."""
        self.node.loop.call_soon_threadsafe(self.node.control.report, warning(f"{topic} {self.node.stage.name}", words))

    # The live folder

    async def _read_live(self, folders: Sequence[str] = (), takes_edits: bool = True) -> bool:
        assert self._recorder
        if not (code := await self._tried(self._capture, folders, takes_edits)):
            return False
        self._code = code
        self._say_what_differs(await self._tried(self._recorder.compare, code) or [])
        await self._write_entry(code)
        return True

    def _capture(self, folders: Sequence[str], takes_edits: bool) -> Code | None:
        """None if what is pinned still holds."""
        assert self._recorder
        node, before, command = self.node, self._code, self._recorder.command
        new = [folder for folder in folders if is_code_folder(folder) and not (before and before.covers(folder))]
        if before and not new and not (takes_edits and before.edited_since()):
            return None
        baseline = self._recorder.baseline()  # it has the folders and the files that only other stages name
        roots = before.roots if before else [".", *self._recorder.code_folders()]
        named = [root for root in baseline.roots if root not in {one.path for one in baseline.repositories}]
        code = reading.capture(self.workdir, [*roots, *named, *new], command, known=baseline.digests)
        if before and not takes_edits:
            code.files, code.stamps = code.files | before.files, code.stamps | before.stamps
        if node.pin:
            modules = {name: content for name, content in code.files.items() if name.endswith(".py")}
            stamps = {name: code.stamps[name] for name in modules}
            PinnedCode(modules, stamps).write(node.pin.file)
        if node.pin and (cut := [name for name in code.over_limit if not name.startswith("/")]):
            hint = "let git ignore what is not code"
            limit = f"the code is over the limit of {reading.LIMIT}"
            self._warn("limit", f"{limit}, so an edit of {text.some(cut, 3)} may reach only some nodes: {hint}.")
        return code

    def _say_what_differs(self, names: Sequence[str]) -> None:
        assert self._recorder
        self.node.control.report(CodeDiffers(list(names), list(self._recorder.history.differs)))

    async def _check_again(self) -> None:
        if self._snapshot:
            await self._compare_with_snapshot()
        elif self.node.pin and self._code and (edited := await self._tried(self._edited_modules)):
            self._warn("edited", f"{edited} changed while the command ran, and every node kept the earlier version.")

    def _edited_modules(self) -> str:
        assert self._code
        return self._less_own_writes([name for name in self._code.edited_since() if name.endswith(".py")])

    def _less_own_writes(self, names: Sequence[str]) -> str:
        """In words."""
        assert self.node.pin
        own = (reading.read(str(self.node.pin.file.with_suffix(pinning.WRITTEN))) or b"").split(b"\0")
        others = (name for name in names if os.fsencode(os.path.join(self.workdir, name)) not in own)
        return text.some(text.short(name, 100) for name in others)

    # A snapshot

    def _read_snapshot(self) -> tuple[Pin, PinnedCode]:
        node = self.node
        folder = history.shipped_to(self.workdir) or node.layout.job_dir / history.FOLDER
        for file in (folder / pinning.snapshot_of_stage(node.stage.number), folder / pinning.SNAPSHOT):
            if snapshot := PinnedCode.read(file):
                scripts = shell_scripts.among(snapshot.contents)
                by_path = {os.path.join(self.workdir, name): content for name, content in scripts.items()}
                return Pin(file, self.workdir, scripts=by_path), snapshot
        raise Problem(f"{node.label} cannot read the job's snapshot in {folder}, and must run no other code.")

    async def _check_snapshot(self) -> None:
        assert self._recorder and self._snapshot
        await self._compare_with_snapshot()
        await self._tried(self._check_environment)
        await self._write_entry(self._snapshot.recorded)

    async def _compare_with_snapshot(self) -> None:
        assert self._recorder
        self._say_what_differs(await self._tried(self._recorder.compare_live_programs, self._snapshot) or [])
        if edited := await self._tried(self._edited_configuration):  # perhaps by a program of the job's own
            self._warn(edited, f"{edited} has changed since the job was submitted, and Python reads the snapshot's.")

    def _edited_configuration(self) -> str:
        assert self._snapshot
        kept = {name: content for name, content in self._snapshot.contents.items() if search.is_configuration(name)}
        live = {name: reading.read(os.path.join(self.workdir, name)) for name in kept}
        return self._less_own_writes([name for name in kept if live[name] not in (None, kept[name])])

    def _check_environment(self) -> None:
        assert self._recorder and self._snapshot
        self._warn_of_folders_outside(self._recorder.code_folders())
        environment = self._recorder.environment
        if changed := changes(self._snapshot.packages, environment.packages(self.node.stage.environ)):
            self._warn("packages", f"packages have changed since the job that this one repeats: {changed}.")

    def _warn_of_folders_outside(self, folders: Sequence[str]) -> None:
        assert self._snapshot
        covered = Code(self.workdir, self._snapshot.roots)
        for folder in filter(is_code_folder, folders):
            if os.path.isdir(folder) and not covered.covers(folder):
                self._warn(
                    folder, f"the snapshot lacks {text.short(folder, 200)}, so the code there runs as it is now."
                )
