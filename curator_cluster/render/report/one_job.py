"""What a job did and cost, live or ended. One `Report` is shown as a page, as text or as JSON."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from curator_cluster import records, text
from curator_cluster.errors import BadInput
from curator_cluster.files import Json
from curator_cluster.jobdir.bill import Bill, BriefBill
from curator_cluster.jobdir.job import absolute
from curator_cluster.jobdir.state import Sample
from curator_cluster.jobs import cost
from curator_cluster.jobs.cost import Cost
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.status import collect, summary
from curator_cluster.jobs.status.facts import JobStatus
from curator_cluster.render import bill_text
from curator_cluster.render.report import advice, charts, next_time, recommendations, tables

ESTIMATE = "Some attempts kept no totals, as in release 0.1.0, so their shares are estimated from samples."
NO_FILES = "Only the output of this job is available. Its last line has the bill."


@dataclass(frozen=True)
class Report:
    ref: JobRef
    status: JobStatus
    cost: Cost
    samples: Sequence[Sample]  # of the attempt that `status` shows
    advice: list[str]
    next_time: list[recommendations.Line]

    @property
    def caveat(self) -> str:
        if not self.status.facts.has_files:
            return NO_FILES
        return ESTIMATE if self.cost.is_estimate else ""


def read(ref: JobRef) -> Report:
    return of(ref, collect.read_status(ref))


def of(ref: JobRef, job_status: JobStatus) -> Report:
    shown, snapshot, whole = job_status.files, job_status.snapshot, cost.of(job_status)
    if not shown and not ref.job.exists():
        raise BadInput(f"job {ref.name} has no directory to report from: it is {job_status.state}.")
    samples = cost.samples(shown) if shown else []
    bill = whole.bills.get(shown.name, Bill()) if shown else Bill()
    return Report(ref, job_status, whole, samples, advice.advise(snapshot, samples, bill), next_time.lines(job_status))


def profiles_dir(report: Report) -> Path:
    shown = report.status.files
    if shown and shown.snapshot.profiles_dir and not report.status.facts.is_remote:
        return absolute(str(shown.log_dir / shown.snapshot.profiles_dir))
    return report.ref.job.directory / "profiles"


def bill_as_dict(total: Bill, *, is_known: bool = True) -> Json:
    seconds = {"node_seconds": total.node_seconds, "gpu_seconds": total.gpu_seconds, "task_seconds": total.task_seconds}
    shares = {"busy_share": total.busy_share, "cpu_share": total.cpu_share, "gpu_share": total.gpu_share}
    return {key: round(value, 2) if is_known else None for key, value in seconds.items()} | shares


def as_dict(report: Report) -> Json:
    total, info = report.cost.total, summary.as_dict(report.ref, report.status)
    return {
        **{key: info[key] for key in ("name", "job_id", "platform", "state", "reason", "exit_code", "duration")},
        "detail": report.status.detail,
        **bill_as_dict(total, is_known=report.status.facts.has_files),
        **_rates_as_dict(report.cost.in_brief),
        "is_estimate": report.cost.is_estimate,
        "attempts": [
            {"name": name, "node_seconds": round(bill.node_seconds, 2), "busy_share": bill.busy_share}
            for name, bill in report.cost.bills.items()
        ],
        "stages": [{**summary.stage_as_dict(stage), **_cost_as_dict(stage.cost)} for stage in report.status.stages],
        "worker_shapes": [
            {"stage": one.name or None, "call": one.call or None, "workers": one.workers, **_cost_as_dict(one.cost)}
            for one in report.cost.stages
        ],
        "shards": info["shards"],
        "kinds": list(map(records.to_json, report.cost.kinds)),
        "slowest": list(map(records.to_json, report.cost.slowest)),
        "errors": list(map(records.to_json, report.cost.errors)),
        "nodes": list(map(records.to_json, report.cost.by_node())),
        "next_time": [
            {"key": next_time.key_for_set(line, report.status), "value": line.value, "reason": line.reason}
            for line in report.next_time
        ],
        "advice": report.advice,
    }


def _cost_as_dict(bill: BriefBill) -> Json:
    seconds = {"duration": bill.seconds, "node_seconds": bill.node_seconds, "gpu_seconds": bill.gpu_seconds}
    rounded = {key: round(value, 2) for key, value in seconds.items()}
    return {**rounded, "busy_share": bill.busy_share, "worker_peak": bill.worker_peak, **_rates_as_dict(bill)}


def _rates_as_dict(bill: BriefBill) -> Json:
    return {
        "shards_per_second": bill.per_second(bill.shards_done),
        "bytes_per_second": bill.per_second(bill.bytes_done),
    }


def as_text(report: Report) -> str:
    overview = [("job", report.ref.name), ("state", summary.in_words(report.status))]
    if took := summary.time_run(report.status):
        overview.append(("time", took))
    if report.cost.bills:
        overview.append(("bill", bill_text.in_words(report.cost.total)))
    if all(rates := tables.rates(report.cost.in_brief)):
        overview.append(("speed", "{} shards and {} a second".format(*rates)))
    parts = [text.table(overview), report.caveat, report.status.detail, "\n".join(report.advice)]
    if report.next_time:
        parts.append(f"Next time\n{next_time.as_yaml(report.next_time, report.status.snapshot.platform)}")
    parts += map(tables.as_text, tables.of_work(report.cost, report.status.stages))
    return "\n\n".join(filter(None, parts))


def render(template: str, **values: object) -> str:
    import jinja2  # late: `report --json` needs none

    def source(name: str) -> str:
        return (resources.files("curator_cluster.render.report") / name).read_text(encoding="utf-8")

    engine = jinja2.Environment(
        loader=jinja2.FunctionLoader(source),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return engine.get_template(template).render(values)


def page(report: Report) -> str:
    job_status, snapshot = report.status, report.status.snapshot
    info, began = summary.as_dict(report.ref, job_status), snapshot.started or report.ref.created
    done, failed = sum(kind.done for kind in report.cost.kinds), sum(kind.failed for kind in report.cost.kinds)
    if info["tasks"] and not report.cost.kinds:  # these count a task again each time that it is computed
        done, failed = info["tasks"]["done"], info["tasks"]["erred"]
    meta = [
        info["platform"],
        time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(info["started"] or began)),
        summary.time_run(job_status),
        text.count(len(job_status.attempts), "attempt") if len(job_status.attempts) > 1 else "",
        text.count(len(info["nodes"]), "node") if info["nodes"] else "",
        f"{text.count(done, 'task')} done, {failed:,} erred" if info["tasks"] else "",
    ]
    rates = zip(tables.RATES, tables.rates(report.cost.in_brief), strict=True)
    return render(
        "report.html",
        title=f"Job {report.ref.name}",
        caveat=report.caveat,
        report=report,
        exit_code=info["exit_code"],
        meta=list(filter(None, meta)),
        figures=tables.figures(report.cost.total) | {name: rate for name, rate in rates if rate},
        job_file=next_time.as_yaml(report.next_time, snapshot.platform),
        work=tables.of_work(report.cost, job_status.stages),
        charts=charts.of_nodes(snapshot, report.samples, began),
        frame=charts,
        background=tables.of_attempt(snapshot, began),
    )
