"""`report`: what a job did and cost, live or ended. One `Report` is shown as a page, as text or as JSON."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from curator_cluster import files, records, text
from curator_cluster.cli import status
from curator_cluster.errors import BadInput, Problem
from curator_cluster.files import Json
from curator_cluster.jobdir.bill import Bill, BriefBill
from curator_cluster.jobdir.job import absolute
from curator_cluster.jobdir.state import Sample
from curator_cluster.jobs import cost
from curator_cluster.jobs.cost import Cost
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.status import collect
from curator_cluster.jobs.status.facts import JobStatus
from curator_cluster.render import bill_text
from curator_cluster.render.report import advice, charts, recommendations, tables

ESTIMATE = "Some attempts kept no counters, as under the first release, so their shares are estimated from samples."
NO_FILES = "The job ran where we see only its output, whose last line has its bill."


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
    job_status = collect.read_status(ref)
    shown, snapshot, whole = job_status.files, job_status.snapshot, cost.of(job_status)
    if not shown and not ref.job.exists():
        raise BadInput(f"job {ref.name} has no directory to report from: it is {job_status.state}.")
    samples = cost.samples(shown) if shown else []
    bill = whole.bills.get(shown.name, Bill()) if shown else Bill()
    # All elements of an array have one job file, which must suit the longest.
    sized = max(job_status.elements.values(), key=lambda element: element.duration or 0, default=job_status)
    lines = recommendations.lines(
        whole if sized is job_status else cost.of(sized), sized.snapshot, has_succeeded=sized.exit_code == 0
    )
    return Report(ref, job_status, whole, samples, advice.advise(snapshot, samples, bill), lines)


def write(ref: JobRef) -> Path:
    report = read(ref)
    shown, folder = report.status.files, ref.job.directory / "profiles"
    if shown and shown.snapshot.profiles_dir and not report.status.facts.is_remote:
        folder = absolute(str(shown.log_dir / shown.snapshot.profiles_dir))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        files.publish(folder / "report.html", page(report).encode(errors="replace"))
    except OSError as error:
        raise Problem(f"cannot write the report into {folder}: {error.strerror}.") from None
    return folder / "report.html"


def as_dict(report: Report) -> Json:
    total, info = report.cost.total, status.as_dict(report.ref, report.status)
    is_known = report.status.facts.has_files
    return {
        **{key: info[key] for key in ("name", "job_id", "platform", "state", "reason", "exit_code", "duration")},
        "detail": report.status.detail,
        "node_seconds": round(total.node_seconds, 2) if is_known else None,
        "gpu_seconds": round(total.gpu_seconds, 2) if is_known else None,
        "task_seconds": round(total.task_seconds, 2) if is_known else None,
        "busy_share": total.busy_share,
        "cpu_share": total.cpu_share,
        "gpu_share": total.gpu_share,
        "is_estimate": report.cost.is_estimate,
        "attempts": [
            {"name": name, "node_seconds": round(bill.node_seconds, 2), "busy_share": bill.busy_share}
            for name, bill in report.cost.bills.items()
        ],
        "stages": [{**status.stage_as_dict(stage), **_cost_as_dict(stage.cost)} for stage in report.status.stages],
        "worker_shapes": [
            {"stage": one.name or None, "call": one.call or None, "workers": one.workers, **_cost_as_dict(one.cost)}
            for one in report.cost.stages
        ],
        "shards": info["shards"],
        "kinds": list(map(records.to_json, report.cost.kinds)),
        "slowest": list(map(records.to_json, report.cost.slowest)),
        "errors": list(map(records.to_json, report.cost.errors)),
        "nodes": list(map(records.to_json, report.cost.by_node())),
        "next_time": list(map(dataclasses.asdict, report.next_time)),
        "advice": report.advice,
    }


def _cost_as_dict(bill: BriefBill) -> Json:
    seconds = {"duration": bill.seconds, "node_seconds": bill.node_seconds, "gpu_seconds": bill.gpu_seconds}
    rounded = {key: round(value, 2) for key, value in seconds.items()}
    return {**rounded, "busy_share": bill.busy_share, "worker_peak": bill.worker_peak}


def as_text(report: Report) -> str:
    overview = [("job", report.ref.name), ("state", status.in_words(report.status))]
    if took := status.time_run(report.status):
        overview.append(("time", took))
    if report.cost.bills:
        overview.append(("bill", bill_text.in_words(report.cost.total)))
    parts = [text.table(overview), report.caveat, report.status.detail, "\n".join(report.advice)]
    if report.next_time:
        parts.append(f"Next time\n{recommendations.as_yaml(report.next_time, report.status.snapshot.platform)}")
    for table in tables.of_work(report.cost, report.status.stages):
        rest = f"\nand {len(table.folded)} more: --json has all" if table.folded else ""
        parts.append(f"{table.title}\n{text.table([table.header, *table.shown], widest=60)}{rest}")
    return "\n\n".join(filter(None, parts))


def page(report: Report) -> str:
    import jinja2  # late: `report --json` needs none

    job_status, snapshot = report.status, report.status.snapshot
    info, began = status.as_dict(report.ref, job_status), snapshot.started or report.ref.created
    done, failed = sum(kind.done for kind in report.cost.kinds), sum(kind.failed for kind in report.cost.kinds)
    if info["tasks"] and not report.cost.kinds:  # these count a task again each time that it is computed
        done, failed = info["tasks"]["done"], info["tasks"]["erred"]
    meta = [
        info["platform"],
        time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(info["started"] or began)),
        status.time_run(job_status),
        text.count(len(job_status.attempts), "attempt") if len(job_status.attempts) > 1 else "",
        text.count(len(info["nodes"]), "node") if info["nodes"] else "",
        f"{text.count(done, 'task')} done, {failed:,} erred" if info["tasks"] else "",
    ]
    source = (resources.files("curator_cluster.render.report") / "report.html").read_text(encoding="utf-8")
    engine = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return engine.from_string(source).render(
        report=report,
        exit_code=info["exit_code"],
        meta=list(filter(None, meta)),
        figures=tables.figures(report.cost.total),
        job_file=recommendations.as_yaml(report.next_time, snapshot.platform),
        work=tables.of_work(report.cost, job_status.stages),
        charts=charts.of_nodes(snapshot, report.samples, began),
        frame=charts,
        background=tables.of_attempt(snapshot, began),
    )
