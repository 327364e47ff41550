"""The control channel: one TLS connection from each node to rank 0.

    node -> rank 0    hello, meet (a stage and its facts), ping (with usage), note, failed
    rank 0 -> node    go (a stage's decision), ping, stop (the outcome)
    owner -> rank 0   status, stop: one request and one reply

End of file before `stop` is a death, and so is silence. Silence is counted in pings rather than
seconds, so that a job which is suspended as a whole survives.
"""

from __future__ import annotations

import asyncio
import dataclasses
import ssl
from collections import defaultdict
from collections.abc import Callable

from curator_cluster import text
from curator_cluster.control.channel import LONGEST_LINE, Link
from curator_cluster.errors import BAD_INPUT, Outcome, cluster_failed
from curator_cluster.files import Json
from curator_cluster.node.context import Node

PING = 1.0
Decide = Callable[[dict[int, Json]], Json]


class Leader:
    """Rank 0's end."""

    def __init__(self, node: Node, answer: Callable[[str], Json], note: Callable[[str], None]) -> None:
        self.node, self.answer, self.note = node, answer, note
        self.links: dict[int, Link] = {}
        self.spares: set[Link] = set()
        self.labels = {0: node.label}
        self.members = set(range(node.place.size))  # less the nodes that the job went on without
        self.usage: dict[int, Json] = {}
        self.on_lost: Callable[[int], None] = lambda rank: None
        self.stage = "joined"
        self._facts: dict[str, dict[int, Json]] = defaultdict(dict)
        self._changed = asyncio.Event()
        self._server: asyncio.Server | None = None

    async def listen(self, host: str, port: int, tls: ssl.SSLContext) -> int:
        self._server = await asyncio.start_server(
            self._serve, host, port, ssl=tls, ssl_handshake_timeout=20, backlog=4096, limit=LONGEST_LINE
        )
        self.node.start(self._ping())
        return int(self._server.sockets[0].getsockname()[1])

    async def meet(self, stage: str, facts: Json, decide: Decide) -> Json:
        """Wait for every node's facts, decide, and tell them all."""
        self.stage = stage
        gathered = self._facts[stage]
        gathered[0] = facts
        await self._until(lambda: len(gathered) >= len(self.members) and self.members <= gathered.keys())
        decision = decide({rank: gathered[rank] for rank in sorted(self.members)})
        for link in self.links.values():
            link.send("go", stage=stage, decision=decision)
        return decision

    def missing(self) -> list[int]:
        return sorted(self.members - self._facts[self.stage].keys())

    def label(self, rank: int) -> str:
        return self.labels.get(rank) or self.node.place.name_of(rank)

    def lose(self, ranks: list[int], outcome: Outcome) -> None:
        """End the job, unless it has chosen to go on without these nodes."""
        least = self.node.settings.min_nodes
        if self.node.ended.done() or not self.members.intersection(ranks):
            return
        left = self.members.difference(ranks)
        if not least or 0 in ranks or outcome.exit_code == BAD_INPUT:
            self.node.end(outcome)
        elif len(left) < least:
            reason = f"{outcome.reason[:-1]}; that leaves fewer than the {least} nodes of --min-nodes."
            self.node.end(cluster_failed(reason, outcome.detail))
        else:
            self.members = left
            self.note(f"{outcome.reason} The job goes on with {text.count(len(left), 'node')}.")
            for rank in ranks:
                self.usage.pop(rank, None)
                self.on_lost(rank)
                if link := self.links.pop(rank, None):
                    link.send("stop", outcome=dataclasses.asdict(outcome))
            self._changed.set()

    def dismiss(self, outcome: Outcome) -> None:
        if self._server:
            self._server.close()
        for link in (*self.links.values(), *self.spares):
            link.send("stop", outcome=dataclasses.asdict(outcome))

    async def all_arrived(self) -> None:
        await self._until(lambda: self.members <= self.labels.keys())

    async def all_gone(self) -> None:
        await self._until(lambda: not self.links)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        try:
            first = await asyncio.wait_for(link.receive(), 20) or {}
            rank = first.get("rank")
            if first.get("op") in ("status", "stop"):
                link.send("reply", **self.answer(first["op"]))
            elif first.get("op") != "hello" or not isinstance(rank, int):
                return
            elif first.get("spare"):
                self.spares.add(link)
                while await link.receive():
                    pass
            elif rank == 0 or rank not in self.members or rank in self.links:
                refusal = cluster_failed(f"the job has no place for rank {rank}.")
                link.send("stop", outcome=dataclasses.asdict(refusal))
            else:
                self.links[rank], self.labels[rank] = link, str(first.get("label"))
                link.send("ping", heir=self._heir())
                self._changed.set()
                await self._follow(rank, link)
        except (asyncio.TimeoutError, asyncio.CancelledError):
            pass  # before Python 3.13, asyncio logs a traceback for a cancelled handler
        finally:
            link.close()

    async def _follow(self, rank: int, link: Link) -> None:
        while message := await link.receive():
            if message["op"] == "meet":
                self._facts[message["stage"]][rank] = message["facts"]
                self._changed.set()
            elif message["op"] == "ping" and message.get("usage") and rank in self.members:
                self.usage[rank] = message["usage"]
            elif message["op"] == "note":
                self.note(message["text"])
            elif message["op"] == "failed":
                outcome = Outcome(**message["outcome"])
                if self.node.settings.min_nodes and outcome.state == "interrupted":
                    # The same signal may be on its way to us, and then the command keeps every node.
                    asyncio.get_running_loop().call_later(PING, self.lose, [rank], outcome)
                else:
                    self.lose([rank], outcome)
        self.links.pop(rank, None)
        self._changed.set()
        self.lose([rank], cluster_failed(f"{self.label(rank)} died: its process was killed, or its node failed."))

    def _heir(self) -> int:
        """The rank that writes the marker if we die."""
        return next((rank for rank in range(1, self.node.place.size) if rank in self.links), 0)

    async def _ping(self) -> None:
        limit = self.node.settings.silence_timeout
        while True:
            await asyncio.sleep(PING)
            heir = self._heir()
            for link in (*self.links.values(), *self.spares):
                link.missed += 1
                link.send("ping", heir=heir)
            if silent := {rank: link for rank, link in self.links.items() if link.missed * PING > limit}:
                reason = f"{text.some(map(self.label, silent))} fell silent for {text.duration(limit)}"
                self.lose(list(silent), cluster_failed(f"{reason}: the node or its network is down."))
                for link in silent.values():
                    link.abort()


class Follower:
    """Every other rank's end."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.link: Link | None = None
        self.usage: Json = {}
        self.is_heir = node.place.rank == 1
        self.lost = ""  # "closed" or "silent", once rank 0 is gone
        self.verdict: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._decisions: dict[str, asyncio.Future[Json]] = defaultdict(asyncio.get_running_loop().create_future)

    async def connect(self, host: str, port: int, tls: ssl.SSLContext) -> str:
        """Join rank 0, and return the address that reaches it. Raises OSError if it is not there."""
        link = Link(*await asyncio.open_connection(host, port, ssl=tls, limit=LONGEST_LINE))
        link.send("hello", rank=self.node.place.rank, label=self.node.label, spare=self.node.place.spare)
        self.link = link
        self.node.start(self._listen(link))
        self.node.start(self._ping(link))
        return str(link.writer.get_extra_info("sockname")[0])

    async def meet(self, stage: str, facts: Json, decide: Decide) -> Json:
        self.send("meet", stage=stage, facts=facts)
        return await self._decisions[stage]

    def send(self, op: str, **fields: object) -> None:
        if self.link:
            self.link.send(op, **fields)

    def accept(self, outcome: Outcome) -> None:
        if not self.verdict.done():
            self.verdict.set_result(outcome)
        self.node.end(outcome)

    def _lose(self, how: str, what: str) -> None:
        if not self.verdict.done():
            self.lost = how
            self.accept(cluster_failed(f"{self.node.place.name_of(0)} {what}"))

    async def _listen(self, link: Link) -> None:
        while message := await link.receive():
            if message["op"] == "go":
                if not (decision := self._decisions[message["stage"]]).done():
                    decision.set_result(message["decision"])
            elif message["op"] == "ping":
                self.is_heir = message["heir"] == self.node.place.rank
            elif message["op"] == "stop":
                self.accept(Outcome(**message["outcome"]))
        self._lose("closed", "died: its entrypoint was killed, or its node failed.")

    async def _ping(self, link: Link) -> None:
        # A little longer than rank 0 waits, so that its verdict comes first when both can see the files.
        limit = self.node.settings.silence_timeout + 2 * PING
        while link.missed * PING <= limit:
            await asyncio.sleep(PING)
            link.missed += 1
            link.send("ping", usage=self.usage)
        self._lose("silent", f"fell silent for {self.node.label}: a node or the network is down.")
        link.abort()
