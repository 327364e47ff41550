"""The report of several jobs: one bill, one funnel of counters, and a row for each job."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from curator_cluster import text
from curator_cluster.files import Json
from curator_cluster.jobdir.bill import Bill
from curator_cluster.jobs import cost, job_record
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.status import collect, summary
from curator_cluster.protocol.work import Shards
from curator_cluster.render import bill_text, task_text
from curator_cluster.render.report import one_job, tables
from curator_cluster.render.report.one_job import Report
from curator_cluster.render.report.tables import Table

MAX_COLUMNS = 8  # of settings
MAX_ROWS = 200


@dataclass(frozen=True)
class Campaign:
    jobs: Sequence[Report]
    settings: Sequence[dict[str, str | None]]  # of each job, those in which any two differ

    @cached_property
    def total(self) -> Bill:
        """An attempt counts once, even if it was named both by itself and as a part of its job."""
        bills = {
            attempt.attempt.directory: job.cost.bills[attempt.name]
            for job in self.jobs
            for attempt in job.status.all_attempts
        }
        return Bill([node for bill in bills.values() for node in bill.nodes])

    @cached_property
    def funnel(self) -> dict[tuple[str, str], dict[str, float]]:
        """The counters by stage and function, summed over the jobs."""
        oldest_first = sorted(self.jobs, key=lambda job: job.status.snapshot.started or 0)
        calls = [call for job in oldest_first for call in job.cost.shards]
        # In the order in which the functions first ran, whichever of them was rerun last.
        sums: dict[tuple[str, str], Counter[str]] = {(call.stage, call.function): Counter() for call in calls}
        for call in cost.latest_calls(calls):
            sums[call.stage, call.function].update(call.counters)
        return {key: dict(counters) for key, counters in sums.items() if counters}

    @property
    def caveat(self) -> str:
        unseen = [job.ref.name for job in self.jobs if not job.status.facts.has_files]
        return f"The bill lacks {text.some(unseen)}: only the output is available there." if unseen else ""


def read(refs: Sequence[JobRef]) -> Campaign:
    refs = list({(ref.job.directory, ref.job_id, ref.step): ref for ref in refs}.values())
    jobs = [one_job.of(ref, status) for ref, status in zip(refs, collect.read_all(refs), strict=True)]
    settings = list(map(job_record.settings_of, refs))
    keys = job_record.differing(settings)
    return Campaign(jobs, [{key: (own or {}).get(key) for key in keys} for own in settings])


def as_dict(campaign: Campaign) -> Json:
    rows = zip(campaign.jobs, campaign.settings, strict=True)
    return {
        **one_job.bill_as_dict(campaign.total),
        "counters": _merged(list(campaign.funnel.values())),
        "funnel": [
            {"stage": stage or None, "function": function, "counters": counters}
            for (stage, function), counters in campaign.funnel.items()
        ],
        "jobs": [{**one_job.as_dict(job), "settings": settings} for job, settings in rows],
    }


def _merged(counters: Sequence[dict[str, float]]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for own in counters:
        total.update(own)
    return dict(total)


def _counters_of(calls: Sequence[Shards]) -> str:
    return "; ".join(f"{call.function}: {task_text.counters(call.counters)}" for call in calls if call.counters)


def _tables(campaign: Campaign) -> list[Table]:
    keys = list(campaign.settings[0])
    rows = []
    for job, settings in zip(campaign.jobs, campaign.settings, strict=True):
        bill, values = job.cost.total, [text.short(settings[key] or "", 60) for key in keys[:MAX_COLUMNS]]
        hours = (bill_text.hours(bill.node_seconds), bill_text.hours(bill.gpu_seconds))
        state = (str(job.status.state), summary.time_run(job.status))
        rows.append((job.ref.name, *state, *hours, *values, _counters_of(job.cost.shards)))
    header = ("job", "state", "time", "node-hours", "GPU-hours", *(text.short(key, 60) for key in keys[:MAX_COLUMNS]))
    rest = f"They also differ in {text.some(keys[MAX_COLUMNS:])}: --json has all." if keys[MAX_COLUMNS:] else ""
    sums = [
        (": ".join(dict.fromkeys(filter(None, source))), name, task_text.number(total))
        for source, counters in campaign.funnel.items()
        for name, total in counters.items()
    ]
    once = "A shard that several jobs had as input counts once."
    found = [
        Table("Jobs", (*header, "counters"), rows, MAX_ROWS, rest),
        Table("Counters", ("function", "counter", "sum"), sums, MAX_ROWS, once),
    ]
    return [table for table in found if table.rows]


def _states(campaign: Campaign) -> str:
    return ", ".join(f"{count} {state}" for state, count in Counter(job.status.state for job in campaign.jobs).items())


def as_text(campaign: Campaign) -> str:
    overview = text.table([("jobs", _states(campaign)), ("bill", bill_text.in_words(campaign.total))])
    parts = (f"{tables.as_text(table)}\n{table.remark}".rstrip() for table in _tables(campaign))
    return "\n\n".join(filter(None, [overview, campaign.caveat, *parts]))


def page(campaign: Campaign) -> str:
    return one_job.render(
        "campaign.html",
        title=text.count(len(campaign.jobs), "job"),
        meta=[_states(campaign)],
        figures=tables.figures(campaign.total),
        caveat=campaign.caveat,
        work=_tables(campaign),
    )
