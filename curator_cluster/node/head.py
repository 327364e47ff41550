"""Rank 0's part: it keeps the job's state, watches its deadlines and gives the verdict."""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import itertools
import json
import os
import signal
import time
from pathlib import Path

from curator_cluster import __version__, plan, text
from curator_cluster.coordinator.health import Health
from curator_cluster.errors import Outcome, cluster_failed, exited_early
from curator_cluster.files import Json
from curator_cluster.jobdir import summary
from curator_cluster.jobdir.job import marker_of
from curator_cluster.jobdir.writer import FILE_PATIENCE, Record
from curator_cluster.machine.placement import hostname, user
from curator_cluster.node import rendezvous
from curator_cluster.node.context import Node, off_loop
from curator_cluster.node.control import Decide, Leader
from curator_cluster.settings import ACTIVATED, shell_text

LINGER = 10  # seconds that a failed rank 0 waits for nodes that have yet to hear of it
MOST_NOTES = 200


class Head:
    def __init__(self, node: Node) -> None:
        self.node, place = node, node.place
        self.record = Record(node.layout, place)
        self.leader = Leader(node, self._answer, self.note)
        self.health = Health(node.settings)
        self.command_end: float | None = None
        self._joining: asyncio.Task[None] | None = None
        self._warned: set[str] = set()
        self.state: Json = {
            **{name: getattr(place, name) for name in ("job_id", "attempt", "aliases", "platform", "size")},
            "version": __version__,
            "host": hostname(),
            "login": place.login,
            "user": user(),
            "mode": node.settings.mode,
            "serves": node.settings.serves_notebook,
            "profiles_dir": os.path.relpath(node.layout.profiles_dir, node.layout.log_dir),
            "scheduler_log": os.path.relpath(node.layout.scheduler_log, node.layout.log_dir),
            "done_marker": os.path.relpath(node.layout.done_marker, node.layout.log_dir),
            "deadline": node.settings.deadline or place.deadline,
            "phase": "starting",
            "started": time.time(),
            "timeline": [],
            "notes": [],
        }

    async def prepare(self) -> None:
        await off_loop(self.record.make_directories)
        earlier = await off_loop(self.record.verdict) if self.node.place.restarts_failures else None
        if earlier and earlier.state == "failed":
            self.node.end(earlier)  # the platform is about to end the job: the command must not run twice
            await asyncio.Future()
        await off_loop(self.record.begin)
        settings = self.node.settings
        lost = (
            []
            if ACTIVATED in self.node.environ
            else shell_text.lost_activation(settings.setup or "", settings.command or "")
        )
        for warning in (*self.node.place.warnings, *settings.doubts, *lost):
            self.warn(warning)

    def join(self, secret: str) -> None:
        async def listen() -> None:
            self.state["control"] = await rendezvous.open_for_others(self.node, self.leader, secret)
            await self.save()

        self._joining = self.node.start(listen())
        self.node.start(self._keep_time())
        self.node.start(self._keep_files())

    async def address(self, chosen: plan.Plan) -> str:
        assert self._joining
        self.state["settings"] = plan.rows(self.node.settings, self.node.place, self.node.layout, chosen)
        if self.node.settings.mode == "dask" and chosen.device_why.startswith("auto"):
            self.node.say(f"using {chosen.device.upper()} workers ({chosen.device_why})")
        await asyncio.shield(self._joining)
        return chosen.address

    async def meet(self, stage: str, facts: Json, decide: Decide) -> Json:
        def decide_and_record(nodes: dict[int, Json]) -> Json:
            decision = decide(nodes)
            if stage != "done":
                self.state["nodes"] = list(nodes.values())
                for warning in summary.warnings(self.state["nodes"]):
                    self.warn(warning)
                self._mark({"joined": "all nodes have joined", "ready": "all workers are ready"}[stage])
            return decision

        return await self.leader.meet(stage, facts, decide_and_record)

    async def open_to_clients(self, scheduler: Json) -> Path:
        published = await off_loop(self.record.publish_scheduler, scheduler)
        if published != self.node.layout.scheduler_file:
            self.warn(
                f"another live job uses {self.node.layout.scheduler_file}, so this one's scheduler file is {published}."
            )
        self.state.update(scheduler=scheduler["address"], dashboard=scheduler["services"].get("dashboard"))
        await self.running()
        return published

    async def running(self) -> None:
        self.state["phase"] = "running"
        took = text.duration(time.time() - self.state["started"])
        self.node.say(summary.nodes(self.state["nodes"]))
        self.node.say(f"job {self.node.place.job_id} is ready after {took}; logs in {self.node.layout.log_dir}")
        await self.save()

    def command_ended(self, outcome: Outcome) -> None:
        if not self.node.ended.done():
            self.command_end = time.monotonic()
        if outcome.exit_code and (kills := summary.memory_kills(self.state)):
            earlier = f"after workers had passed their memory limit {text.count(kills, 'time')}"
            outcome = dataclasses.replace(outcome, reason=f"{outcome.reason[:-1]}, {earlier}.")
        self.node.end(outcome)

    def used(self, usage: Json) -> None:
        self.leader.usage[0] = usage

    def sampled(self, sample: Json) -> None:
        self.health.sampled(sample)

    def note(self, message: str) -> None:
        notes = self.state["notes"]
        if len(notes) < MOST_NOTES:
            notes.append([time.time(), message])
            self.node.say(message if len(notes) < MOST_NOTES else "further events are only in the worker logs")

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.note(f"warning: {message}")

    async def save(self, sample: Json | None = None) -> None:
        await off_loop(self.record.update, copy.deepcopy(self._snapshot()), sample)
        if self.record.write_error:
            self.warn(f"{self.record.write_error}: logs may be cut short. Free some space there.")

    async def settle(self, outcome: Outcome) -> Outcome:
        self.state["phase"] = "stopping"
        self._mark("the job is ending")
        if self._joining:
            if self.node.place.leader and outcome.state == "failed":  # the others cannot see our marker
                await self.node.within(LINGER, self._all_told(self._joining))
            self._joining.cancel()
        if "control" in self.state:  # before the port closes, which would otherwise look like a death
            await self.node.within(1, self.save())
        if outcome.state == "interrupted":  # a SIGKILL may follow at any moment
            await self.node.within(2, off_loop(self.record.mark, outcome))
        return outcome

    def dismiss(self, outcome: Outcome) -> None:
        self.leader.dismiss(outcome)

    async def wait_for_others(self, seconds: float) -> None:
        await self.node.within(seconds, self.leader.all_gone())

    async def conclude(self, outcome: Outcome) -> int:
        """Write the marker and say how the job ended."""
        sample = self.health.sample
        if self.command_end and outcome.exit_code == 0 and sample and not sample["seen"]:
            self.warn(
                "the scheduler never ran a task, so the script probably made its own cluster: "
                "connect with Client(), or pass $SCHEDULER_FILE."
            )
        self.state["phase"] = "ended"
        self._mark("all is stopped")

        def write() -> str:
            self.record.update(self._snapshot(), self._sample())
            self.record.retire()
            return self.record.mark(outcome)

        try:
            trouble = await asyncio.wait_for(off_loop(write), FILE_PATIENCE)
        except asyncio.TimeoutError:
            trouble = f"cannot write the done marker {self.node.layout.done_marker} (the file system hangs)"
        if trouble and outcome.exit_code == 0:  # whoever waits for the marker would wait for ever
            outcome = cluster_failed(f"{outcome.reason[:-1]}, but we {trouble}.")
            await self.node.within(2, off_loop(self.record.mark, outcome))  # the attempt's own copy
        elif trouble and self.state.get("control"):
            self.node.say(f"warning: {trouble}")
        place = self.node.place
        if place.prints_marker:
            self.node.say(summary.MARKER_LINE + json.dumps(marker_of(outcome, place.job_id, place.attempt, place.name)))
        self.node.say(str(outcome))
        return outcome.exit_code

    async def _all_told(self, listening: asyncio.Task[None]) -> None:
        await listening
        await self.leader.all_arrived()

    def _mark(self, event: str) -> None:
        self.state["timeline"].append([time.time(), event])

    def _snapshot(self) -> Json:
        waiting = self.leader.missing() if self.state["phase"] == "starting" else []
        return {
            **self.state,
            "waiting_for": list(map(self.leader.label, waiting)),
            "lost": sorted(set(range(self.node.place.size)) - self.leader.members),
            "last_progress": self.health.last_progress,
            "sample": self._sample(),
        }

    def _sample(self) -> Json:
        usage = {str(rank): used for rank, used in self.leader.usage.items()}
        return {"time": time.time(), "usage": usage, "dask": self.health.sample}

    def _answer(self, request: str) -> Json:
        if request == "stop":
            self.stop_on_request("`curator-cluster stop`")
        return self._snapshot()

    def stop_on_request(self, cause: str) -> None:
        if self.node.settings.serves_notebook:
            self.node.end(Outcome("succeeded", 0, f"the job was ended by {cause}."))
        else:
            self.node.end(Outcome("interrupted", 128 + signal.SIGTERM, f"the command was stopped by {cause}."))

    async def _keep_time(self) -> None:
        """Progress and the deadline while the nodes gather; after that, the cluster's health."""
        limit, next_report, deadline = self.node.settings.start_timeout, 5, self.node.settings.start_timeout
        for waited in itertools.count(1):
            await asyncio.sleep(1)
            if self.state["phase"] == "running" and (verdict := self.health.tick()):
                self.node.end(verdict)
            if self.state["phase"] != "starting":
                continue
            missing = self.leader.missing() or [0]
            absent = [rank for rank in missing if rank not in self.leader.labels]
            names = text.some(map(self.leader.label, absent or missing))
            if waited >= deadline:
                deadline += limit  # for the rest, if the job may go on without these
                within = f"within {text.duration(limit)} ({self.node.settings.named('start_timeout')})"
                reason = (
                    f"{names} never arrived {within}: check that the entrypoint starts there."
                    if absent
                    else f"{names} did not get ready {within}: see the logs in {self.node.layout.log_dir}."
                )
                self.leader.lose(absent or missing, cluster_failed(reason))
            elif waited >= next_report:
                next_report += min(next_report, 120)
                self.node.say(f"waiting for {names} to {'arrive' if absent else 'get ready'} ({waited} s)")

    async def _keep_files(self) -> None:
        """Look for a marker made by hand, and keep the state fresh. Samples thin out as the job ages."""
        next_sample = 2.0
        for age in itertools.count(1):
            await asyncio.sleep(1)
            if self.node.ended.done():
                return
            if self.state["phase"] == "starting":
                for rank in await off_loop(self.node.layout.attempt.exited_early) - self.leader.labels.keys():
                    self.leader.lose([rank], exited_early(self.leader.label(rank)))
            if await off_loop(self.record.is_marked_by_hand):
                self.stop_on_request("a done marker made by hand")
            elif age >= next_sample:
                next_sample = age + max(2, age / 200)
                await self.save(self._sample())
            elif age % 5 == 0:
                await self.save()
