"""The part of every rank but 0. It answers the same calls as `Head`, so one life story fits both."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses

from curator_cluster import plan
from curator_cluster.errors import Outcome, Problem
from curator_cluster.files import Json
from curator_cluster.jobdir.writer import FILE_PATIENCE, Record
from curator_cluster.node import rendezvous
from curator_cluster.node.context import Node, off_loop
from curator_cluster.node.control import Decide, Follower


class Member:
    """It reports to rank 0 and does as it is told."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.record = Record(node.layout, node.place)
        self.follower = Follower(node)
        self.command_end: float | None = None
        self._joining: asyncio.Task[str] | None = None

    async def prepare(self) -> None:
        if not self.node.place.leader:  # rank 0 is found through the directory, so failing here is final
            await off_loop(self.record.make_directories)

    def join(self, secret: str) -> None:
        self._joining = self.node.start(rendezvous.join(self.node, self.follower, secret))

    async def address(self, chosen: plan.Plan) -> str:
        assert self._joining
        routed = await asyncio.shield(self._joining)
        return chosen.address if self.node.settings.interface or self.node.place.address == chosen.address else routed

    async def meet(self, stage: str, facts: Json, decide: Decide) -> Json:
        return await self.follower.meet(stage, facts, decide)

    def command_ended(self, outcome: Outcome) -> None:
        self.node.end(outcome)

    def used(self, usage: Json) -> None:
        self.follower.usage = usage

    def sampled(self, sample: Json) -> None:
        pass

    def warn(self, message: str) -> None:
        self.note(f"warning: {message}")

    def note(self, message: str) -> None:
        self.follower.send("note", text=message)

    async def settle(self, outcome: Outcome) -> Outcome:
        """Tell rank 0 what happened here, and wait for its verdict, which may have an earlier cause."""
        node, follower = self.node, self.follower
        if follower.verdict.done() or not self._joining:
            return outcome
        # Unless it hears from us, rank 0 waits out its whole deadline for a node that has already failed.
        await node.within(node.settings.start_timeout if outcome.state == "failed" else 2, self._joining)
        if follower.link:
            follower.send("failed", outcome=dataclasses.asdict(outcome))
            await node.within(node.settings.grace_period + 15, asyncio.shield(follower.verdict))
        return follower.verdict.result() if follower.verdict.done() else outcome

    def dismiss(self, outcome: Outcome) -> None:
        pass

    async def wait_for_others(self, seconds: float) -> None:
        pass

    async def conclude(self, outcome: Outcome) -> int:
        follower = self.follower
        if follower.link:
            follower.link.abort()
        if follower.verdict.done() and not follower.lost:
            return 0  # srun reports the highest code, and ours must not hide the command's
        if follower.lost and follower.is_heir and not self.node.place.spare:
            with contextlib.suppress(asyncio.TimeoutError, Problem):
                await asyncio.wait_for(off_loop(self._inherit, outcome), FILE_PATIENCE)
        if follower.is_heir or not follower.link:
            self.node.say(str(outcome))
        return outcome.exit_code

    def _inherit(self, outcome: Outcome) -> None:
        """Write the marker in rank 0's place, unless it did so or is alive beyond a broken cable."""
        if not self.record.verdict() and not (self.follower.lost == "silent" and self.record.leader_is_writing()):
            self.record.retire()
            self.record.mark(outcome)
