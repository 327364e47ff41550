"""The shapes of the report's line charts. The page draws them as inline SVG, with no script."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from curator_cluster import text
from curator_cluster.jobdir.state import AttemptSnapshot, Sample

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 460, 200, 64, 22, 10, 24
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#777777")
Points = Sequence[tuple[float, float]]  # seconds since the start, and a value
Plot = tuple[str, str, str, Callable[[float], str], float]  # title, source, key, axis label, least top
PLOTS: tuple[Plot, ...] = (
    ("CPUs busy", "usage", "cpus", "{:.1f}".format, 1),
    ("Resident memory", "usage", "memory", text.size, 2**20),
    ("Fullest worker, as a share of its limit", "dask", "fullest", "{:.0f}%".format, 100),
    ("Spilled to disk", "dask", "spilled", text.size, 2**20),
    ("GPUs busy", "usage", "gpu_busy", "{:.0f}%".format, 100),
    ("GPU memory in use", "usage", "gpu_memory", text.size, 2**20),
)


@dataclass(frozen=True)
class Mark:
    """A step of both axes."""

    x: float
    y: float
    time: str
    value: str


@dataclass(frozen=True)
class Shape:
    name: str
    color: str
    path: str
    is_band: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    marks: list[Mark]
    shapes: list[Shape]


def of_nodes(snapshot: AttemptSnapshot, samples: Sequence[Sample], began: float) -> list[Chart]:
    found = []
    for title, source, key, label, least_top in PLOTS:
        series = {}
        for node in snapshot.all_nodes:
            readings = [(sample.time - began, _reading(sample, source, key, node.rank)) for sample in samples]
            if points := [(at, reading) for at, reading in readings if reading is not None]:
                series[node.name if node.name not in series else f"{node.name} ({node.rank})"] = points
        if series:
            found.append(_chart(title, series, label, least_top))
    return found


def _reading(sample: Sample, source: str, key: str, rank: int) -> float | None:
    if source == "usage":
        return getattr(sample.usage.get(str(rank)), key, None)
    return getattr(sample.dask.nodes.get(str(rank)), key, None) if sample.dask else None


def _chart(title: str, series: Mapping[str, Points], label: Callable[[float], str], least_top: float) -> Chart:
    points = [point for line in series.values() for point in line]
    end, top = max(1, *(x for x, _ in points)), max(least_top, *(y for _, y in points))

    def at(x: float, y: float) -> tuple[float, float]:
        across, up = x / end * (WIDTH - LEFT - RIGHT), y / top * (HEIGHT - TOP - BOTTOM)
        return round(LEFT + across, 1), round(HEIGHT - BOTTOM - up, 1)

    def path(line: Points) -> str:
        return "M" + "L".join("{} {}".format(*at(*point)) for point in (line[0], *line))

    marks = [Mark(*at(part * end, part * top), text.duration(part * end), label(part * top)) for part in (0, 0.5, 1)]
    if len(series) <= len(COLORS):
        shapes = [Shape(name, color, path(line)) for (name, line), color in zip(series.items(), COLORS, strict=False)]
        return Chart(title, marks, shapes)
    by_time = defaultdict(list)
    for x, y in points:
        by_time[x].append(y)

    def across_nodes(choose: Callable[[Iterable[float]], float]) -> Points:
        return [(x, choose(by_time[x])) for x in sorted(by_time)]

    band = path([*across_nodes(min), *reversed(across_nodes(max))])
    spread = Shape(f"lowest to highest of {len(series)} nodes", COLORS[5], band, is_band=True)
    return Chart(title, marks, [spread, Shape("median", COLORS[0], path(across_nodes(statistics.median)))])
