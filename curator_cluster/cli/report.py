"""One self-contained HTML page on a job, live or ended. Every piece of text in it is escaped."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable, Iterable, Sequence
from html import escape
from pathlib import Path

from curator_cluster import files, records, text
from curator_cluster.api import gather
from curator_cluster.api.facts import JobStatus
from curator_cluster.api.target import Target
from curator_cluster.cli import advice, charts
from curator_cluster.cli.status import as_dict, time_run
from curator_cluster.errors import BadInput, Problem
from curator_cluster.jobdir import summary
from curator_cluster.jobdir.job import absolute
from curator_cluster.jobdir.state import JobState, Sample

STYLE = """
body{font:15px/1.45 system-ui,sans-serif;color:#1c2430;background:#fff;max-width:980px;margin:2em auto;padding:0 1em}
h1{font-size:1.5em;margin:0}h2{font-size:1.1em;margin:1.6em 0 .4em}.meta,.key,figcaption+svg text{color:#5b6676}
.verdict{border-left:6px solid #5b6676;background:#f3f5f8;padding:.7em 1em;margin:1em 0;overflow-wrap:anywhere}
.succeeded{border-color:#1a7f4b}.failed,.killed{border-color:#c0362c}.interrupted{border-color:#c98a00}
pre{white-space:pre-wrap;overflow-wrap:anywhere;font-size:13px;margin:.6em 0 0}
table{border-collapse:collapse}th,td{text-align:left;vertical-align:top;padding:.2em 1.4em .2em 0}
td{border-top:1px solid #e2e6ec;overflow-wrap:anywhere;white-space:pre-wrap}td:first-child{white-space:nowrap}
.charts{display:grid;grid-template-columns:repeat(auto-fit,minmax(380px,1fr));gap:1em 2em}
figure{margin:0;max-width:480px}figcaption{font-weight:600}svg text{font-size:11px;fill:#5b6676}
.grid{stroke:#e2e6ec}.line{fill:none;stroke-width:2;stroke-linecap:round;stroke-linejoin:round}
.key{font-size:13px}.key span{margin-right:1em}.key i{display:inline-block;width:.8em;height:.8em;margin-right:.3em}
summary{cursor:pointer;margin:.6em 0}
"""
Plot = tuple[str, str, str, Callable[[float], str], float]  # title, source, key, axis label, least top
PLOTS: tuple[Plot, ...] = (
    ("CPUs busy", "usage", "cpus", "{:.1f}".format, 1),
    ("Resident memory", "usage", "memory", text.size, 2**20),
    ("Fullest worker, as a share of its limit", "dask", "fullest", "{:.0f}%".format, 100),
    ("Spilled to disk", "dask", "spilled", text.size, 2**20),
    ("GPUs busy", "usage", "gpu_busy", "{:.0f}%".format, 100),
    ("GPU memory in use", "usage", "gpu_memory", text.size, 2**20),
)


def write(target: Target) -> Path:
    job_status = gather.read_status(target)
    shown, folder = job_status.files, target.job.directory / "profiles"
    if not shown and not target.job.exists():
        raise BadInput(f"job {target.name} has no directory to report from: it is {job_status.state}.")
    if shown and shown.account.profiles_dir and not job_status.facts.is_remote:
        folder = absolute(str(shown.log_dir / shown.account.profiles_dir))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        files.publish(folder / "report.html", page(target, job_status, _samples(job_status)).encode(errors="replace"))
    except OSError as error:
        raise Problem(f"cannot write the report into {folder}: {error.strerror}.") from None
    return folder / "report.html"


def _samples(job_status: JobStatus) -> list[Sample]:
    samples = []
    with contextlib.suppress(OSError):
        for line in job_status.files.attempt.samples.read_bytes().splitlines() if job_status.files else []:
            with contextlib.suppress(ValueError, RecursionError):  # a killed job may have written half a line
                samples.append(records.from_json(Sample, json.loads(line)))
    return samples


def page(target: Target, job_status: JobStatus, samples: Sequence[Sample]) -> str:
    info, account = as_dict(target, job_status), job_status.account
    began = account.started or target.created
    meta = [
        info["platform"],
        time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(info["started"] or began)),
        time_run(job_status),
    ]
    meta += [text.count(len(job_status.attempts), "attempt")] if len(job_status.attempts) > 1 else []
    meta += [text.count(len(info["nodes"]), "node")] if info["nodes"] else []
    meta += ["{done} tasks done, {erred} erred".format(**info["tasks"])] if info["tasks"] else []
    code = "" if info["exit_code"] is None else f", exit code {info['exit_code']}"
    detail = (
        f"<pre>{escape(job_status.outcome.detail)}</pre>" if job_status.outcome and job_status.outcome.detail else ""
    )

    events = sorted([(began, "rank 0 started"), *account.timeline, *account.notes])
    sections = {
        "Advice": "".join(f"<p>{escape(tip)}</p>" for tip in advice.advise(account, samples)),
        "Use of each node": _plots(account, samples, began),
    }
    if account.phase:
        timeline = [(text.duration(max(0, at - began)), what) for at, what in events]
        dropped = sum((account.note_counts or {}).values()) - len(account.notes)
        earlier = f"<p>{text.count(dropped, 'earlier event')} not kept.</p>" if dropped > 0 else ""
        sections["Timeline"] = earlier + _table(("after", "event"), timeline)
    if account.nodes:
        columns, *rows = summary.rows(account.nodes)
        sections["Nodes"] = _table(columns, rows)
    if account.settings:
        header = ("setting", "value", "from")
        given = _table(header, [row for row in account.settings if row[2] != "default"])
        sections["Settings"] = (
            f"{given}<details><summary>All settings</summary>{_table(header, account.settings)}</details>"
        )
    if account.phase:
        versions = (account.nodes[0].versions if account.nodes else None) or {"curator-cluster": account.version}
        sections["Versions"] = _table(versions, [versions.values()])
    title = escape(f"Job {target.name}")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{title}</title><style>{STYLE}</style><h1>{title}</h1>"
        f'<div class="meta">{escape(" · ".join(filter(None, meta)))}</div>'
        f'<div class="verdict {escape(job_status.state)}"><b>{escape(job_status.state.capitalize() + code)}</b><br>'
        f"{escape(job_status.reason)}{detail}</div>"
        + "".join(f"<h2>{heading}</h2>{body}" for heading, body in sections.items() if body)
        + "</html>\n"
    )


def _reading(sample: Sample, source: str, key: str, rank: int) -> float | None:
    if source == "usage":
        return getattr(sample.usage.get(str(rank)), key, None)
    return getattr(sample.dask.nodes.get(str(rank)), key, None) if sample.dask else None


def _plots(account: JobState, samples: Sequence[Sample], began: float) -> str:
    figures = []
    for title, source, key, label, least_top in PLOTS:
        series = {}
        for node in account.nodes or []:
            readings = [(sample.time - began, _reading(sample, source, key, node.rank)) for sample in samples]
            name = node.name if node.name not in series else f"{node.name} ({node.rank})"
            series[name] = [(at, reading) for at, reading in readings if reading is not None]
        figures.append(charts.chart(title, series, label, least_top))
    return f'<div class="charts">{"".join(figures)}</div>' if any(figures) else ""


def _table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    def row(cells: Iterable[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row(header, 'th')}{''.join(row(cells, 'td') for cells in rows)}</table>"
