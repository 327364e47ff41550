"""One self-contained HTML page on a job, live or ended. Every piece of text in it is escaped."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable, Iterable, Sequence
from html import escape
from pathlib import Path

from curator_cluster import files, text
from curator_cluster.api import status
from curator_cluster.cli import advice, charts
from curator_cluster.errors import Problem
from curator_cluster.files import Json
from curator_cluster.jobdir import summary
from curator_cluster.jobdir.job import Job, absolute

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


def write(job: Job) -> Path:
    view = status.look(job)
    remote = job.record.get("platform") in status.REMOTE or "profiles_dir" not in view.facts
    folder = job.directory / "profiles" if remote else absolute(str(job.log_dir / view.facts["profiles_dir"]))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        files.publish(folder / "report.html", page(job, view, _samples(job)).encode(errors="replace"))
    except OSError as error:
        raise Problem(f"cannot write the report into {folder}: {error.strerror}.") from None
    return folder / "report.html"


def _samples(job: Job) -> list[Json]:
    samples = []
    if (attempt := job.attempt()) and attempt.samples.exists():
        for line in attempt.samples.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # a killed job may have written half a line
                samples.append(json.loads(line))
    return samples


def page(job: Job, view: status.View, samples: Sequence[Json]) -> str:
    info, facts = status.as_dict(job, view), view.facts
    began = facts.get("started") or job.created()
    lasted = (info["finished"] or facts.get("updated") or time.time()) - began
    meta = [info["platform"], time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(began)), text.duration(max(0, lasted))]
    meta += [text.count(len(info["nodes"]), "node")] if info["nodes"] else []
    meta += ["{done} tasks done, {erred} erred".format(**info["tasks"])] if info["tasks"] else []
    code = "" if info["exit_code"] is None else f", exit code {info['exit_code']}"
    detail = f"<pre>{escape(view.outcome.detail)}</pre>" if view.outcome and view.outcome.detail else ""

    events = sorted(
        [(began, "rank 0 started"), *map(tuple, facts.get("timeline", [])), *map(tuple, facts.get("notes", []))]
    )
    rows = facts.get("settings", [])
    given = [row for row in rows if row[2] != "default"]
    header = ("setting", "value", "from")
    described = summary.rows(facts.get("nodes", []))
    versions = next(
        (node["versions"] for node in info["nodes"] if "versions" in node), {"curator-cluster": facts.get("version")}
    )
    sections = {
        "Advice": "".join(f"<p>{escape(tip)}</p>" for tip in advice.advise(facts, samples)),
        "Use of each node": _plots(facts, samples, began),
        "Timeline": facts
        and _table(("after", "event"), [(text.duration(max(0, at - began)), what) for at, what in events]),
        "Nodes": described[1:] and _table(described[0], described[1:]),
        "Settings": rows
        and f"{_table(header, given)}<details><summary>All settings</summary>{_table(header, rows)}</details>",
        "Versions": facts and _table(versions, [versions.values()]),
    }
    title = escape(f"Job {info['job_id']}")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{title}</title><style>{STYLE}</style><h1>{title}</h1>"
        f'<div class="meta">{escape(" · ".join(filter(None, meta)))}</div>'
        f'<div class="verdict {escape(view.state)}"><b>{escape(view.state.capitalize() + code)}</b><br>'
        f"{escape(view.reason)}{detail}</div>"
        + "".join(f"<h2>{heading}</h2>{body}" for heading, body in sections.items() if body)
        + "</html>\n"
    )


def _plots(facts: Json, samples: Sequence[Json], began: float) -> str:
    figures = []
    for title, source, key, label, least_top in PLOTS:
        series = {}
        for node in facts.get("nodes", ()):
            readings = (
                (s["time"] - began, s[source].get("nodes", s[source]).get(str(node["rank"]), {})) for s in samples
            )
            name = node["name"] if node["name"] not in series else f"{node['name']} ({node['rank']})"
            series[name] = [(at, reading[key]) for at, reading in readings if key in reading]
        figures.append(charts.chart(title, series, label, least_top))
    return f'<div class="charts">{"".join(figures)}</div>' if any(figures) else ""


def _table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    def row(cells: Iterable[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row(header, 'th')}{''.join(row(cells, 'td') for cells in rows)}</table>"
