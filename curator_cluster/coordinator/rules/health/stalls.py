"""Finds the tasks and workers that are stuck, and says why. cluster_health.py judges the cluster as a whole."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from curator_cluster import text
from curator_cluster.coordinator.rules.clock import Clock
from curator_cluster.coordinator.rules.nodes.roster import Roster
from curator_cluster.errors import Outcome, cluster_failed, memory_advice
from curator_cluster.protocol.engine_messages import RestartWorker
from curator_cluster.protocol.messages import Note, warning
from curator_cluster.protocol.reports import ClusterSample, NoteKind
from curator_cluster.protocol.work import TaskInfo, Trouble, TroubledWorker, Unrunnable, Work
from curator_cluster.render.task_text import on_node
from curator_cluster.settings import Settings

FAR_LONGER = 4  # times the mean of its kind
FRUITLESS_RESTARTS = 3  # of one worker
MAX_SLOW_TASKS = 20  # that are named. Then the warnings stop.
ORDER_AGAIN = 30  # seconds, should a task outlast the order to end it
OWN_CLUSTER_HINT = "connect with Client(), or pass $SCHEDULER_FILE."

Finding = Note | RestartWorker | Outcome


class Stalls:
    def __init__(self, settings: Settings, clock: Clock, roster: Roster) -> None:
        self.settings, self.clock, self.roster = settings, clock, roster
        self._waited = settings.time_in_words("stall_timeout")
        self._lasted: dict[Hashable, float] = {}  # how long each condition has held without a break
        self._held_before: dict[Hashable, float] = {}
        self._most_done: dict[str, int] = {}  # at each worker's last restart
        self._fruitless: Counter[str] = Counter()
        self._slow: set[str] = set()

    def check(self, sample: ClusterSample, work: Work) -> list[Finding]:
        found: list[Finding] = [*self.overdue(work)]
        if work.unrunnable:
            found += self._unrunnable(work.unrunnable, sample)
        for worker in work.troubled:
            found += self._troubled(worker, sample, work)
        return found + self._slow_tasks(sample, work) + self._unused(sample, work)

    def _time(self, *condition: Hashable) -> float:
        """Call it at each tick at which the condition holds. Returns for how long it has."""
        self._lasted[condition] = self._held_before.get(condition, 0) + self.clock.step
        return self._lasted[condition]

    def _is_due(self, *condition: Hashable) -> bool:
        """True at the one tick at which the condition has held for the stall timeout."""
        lasted = self._time(*condition)
        return lasted - self.clock.step <= self.settings.stall_timeout < lasted

    def overdue(self, work: Work) -> list[RestartWorker]:
        """A tick begins with this."""
        self._held_before, self._lasted = self._lasted, {}
        limit, found = self.settings.task_timeout, []
        answers_not = {worker.name for worker in work.troubled if worker.trouble is not Trouble.PAUSED}
        for task in work.oldest:
            if limit and task.seconds > limit:
                lasted = self._time("overdue", task.key, task.worker)
                if (lasted - self.clock.step) % ORDER_AGAIN < self.clock.step:
                    why = f"it ran for more than {self.settings.time_in_words('task_timeout')}"
                    found.append(RestartWorker(task.worker, task.worker not in answers_not, task.key, why))
        return found

    def _unrunnable(self, stuck: Unrunnable, sample: ClusterSample) -> list[Finding]:
        """While other tasks run, the script may yet add a worker or cancel this one."""
        is_new = self._is_due("unrunnable")
        is_all_that_is_left = not sample.running and self._is_due("only unrunnable", sample.done)
        if not (is_new or is_all_that_is_left):
            return []
        reason = f"task {stuck.task.title} has waited {self._waited} for {_needs(stuck)}"
        if is_all_that_is_left and not self.settings.serves_notebook:
            return [cluster_failed(reason)]
        return [warning(f"unrunnable {_needs(stuck)}", reason)] if is_new else []

    def _troubled(self, worker: TroubledWorker, sample: ClusterSample, work: Work) -> list[Finding]:
        title, doing = f"worker {worker.name} on {worker.node}", f" in task {worker.task.title}" if worker.task else ""
        if worker.trouble is Trouble.SILENT:  # a long native call is no fault, and Dask has its own limit for it
            if not self._is_due("silent", worker.name):
                return []
            why = "as when native code holds the GIL: `curator-cluster tasks --stacks` shows where"
            return [Note(NoteKind.STALL, f"warning: {title} has not answered for {self._waited}{doing}, {why}.")]
        if worker.trouble is Trouble.FROZEN:
            is_due = self._is_due("frozen", worker.name)
            state, hint = f"has been frozen for {self._waited}{doing}", "see what stops it there"
        else:  # it may recover while it spills or runs a task. If all are paused, a restart would not help.
            is_stuck = work.pending and not worker.task and sample.paused < sample.workers
            is_due = bool(is_stuck) and self._is_due("paused", worker.name, worker.spilled)
            held = f"{text.size(worker.memory)} of its {text.size(worker.memory_limit)}"
            state = f"has been paused for {self._waited}, holding {held} that it cannot spill"
            usual = "find what the tasks leak, or give the workers more memory"
            hint = memory_advice(usual, cudf_spill=self.roster.has_cudf_spill)
        if not is_due:
            return []
        if work.done > self._most_done.get(worker.name, -1):
            self._most_done[worker.name], self._fruitless[worker.name] = work.done, 0
        self._fruitless[worker.name] += 1
        if self._fruitless[worker.name] > FRUITLESS_RESTARTS and not self.settings.serves_notebook:
            return [cluster_failed(f"{title} {state}, after {FRUITLESS_RESTARTS} restarts that did not help: {hint}.")]
        restart = RestartWorker(worker.name, can_hand_over=worker.trouble is Trouble.PAUSED)
        return [Note(NoteKind.STALL, f"{title} {state}, so it is restarted: {hint}"), restart]

    def _slow_tasks(self, sample: ClusterSample, work: Work) -> list[Finding]:
        idle = max(0, work.threads - work.running)
        is_still = self._time("still", sample.done) > self.settings.stall_timeout
        found: list[Finding] = []
        for task in work.oldest:
            if task.seconds <= self.settings.stall_timeout or task.key in self._slow:
                continue
            usual = _mean_seconds(task, work)
            # With none to compare it with, a task stands out only by being nearly alone.
            stands_out = task.seconds > FAR_LONGER * usual if usual is not None else idle > work.running
            if stands_out and (idle or is_still) and len(self._slow) < MAX_SLOW_TASKS:
                self._slow.add(task.key)
                found.append(Note(NoteKind.STALL, self._slow_task(task, usual, idle, work.threads)))
        return found

    def _slow_task(self, task: TaskInfo, usual: float | None, idle: int, threads: int) -> str:
        ran = f"warning: task {on_node(task)} has run for {text.duration(task.seconds)}"
        others = "" if usual is None else f", where others of its kind take {text.duration(max(0.1, usual))}"
        waiting = f", while {idle} of {text.count(threads, 'worker thread')} idle" if idle else ""
        hint = "" if self.settings.task_timeout else ", and --task-timeout would end it"
        return f"{ran}{others}{waiting}. `curator-cluster tasks --stacks` shows where it is{hint}."

    def _unused(self, sample: ClusterSample, work: Work) -> list[Finding]:
        is_idle = not (work.pending or sample.busy or sample.closed or self.settings.serves_notebook)
        is_unused = work.has_other_cluster or not sample.seen or not sample.clients
        if not (is_idle and is_unused and self._is_due("unused", sample.seen)):
            return []
        idled = f"the job's cluster has idled for {self._waited}"
        if work.has_other_cluster:
            return [warning("idle cluster", f"{idled}, while the script uses its own cluster: {OWN_CLUSTER_HINT}")]
        state = "and the script is not connected" if not sample.clients else "and has never run a task"
        guess = "If the script makes its own cluster, as with LocalCluster or SLURMRunner"
        return [warning("idle cluster", f"{idled}, {state}. {guess}, {OWN_CLUSTER_HINT}")]


def _mean_seconds(task: TaskInfo, work: Work) -> float | None:
    return next((kind.seconds / kind.runs for kind in work.kinds if kind.name == task.kind and kind.runs), None)


def _needs(stuck: Unrunnable) -> str:
    lacking = {name: need for name, need in stuck.resources.items() if stuck.most_offered.get(name, 0) < need}
    if stuck.workers and not lacking:
        having = f" with {text.resources(stuck.resources)}" if stuck.resources else ""
        return f"the worker {text.some(stuck.workers)}{having}, and the job has no such worker: correct its `workers`."
    offered = {name: stuck.most_offered[name] for name in lacking if stuck.most_offered.get(name)}
    most = f" (the most is {text.resources(offered)})" if offered else ""
    needs = text.resources(stuck.resources)
    return f"a worker with the resources {needs}, and none has them{most}: start the job with --resources {needs}."
