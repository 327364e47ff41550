"""Line charts as inline SVG, so that the report needs no script and no other file."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from html import escape

from curator_cluster import text

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 460, 200, 64, 22, 10, 24
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#777777")
Series = Mapping[str, Sequence[tuple[float, float]]]  # a node's name: seconds since the start, and a value


def chart(title: str, series: Series, label: Callable[[float], str], least_top: float) -> str:
    points = [point for line in series.values() for point in line]
    if not points:
        return ""
    end, top = max(1, *(x for x, _ in points)), max(least_top, *(y for _, y in points))

    def at(x: float, y: float) -> tuple[float, float]:
        across, up = x / end * (WIDTH - LEFT - RIGHT), y / top * (HEIGHT - TOP - BOTTOM)
        return round(LEFT + across, 1), round(HEIGHT - BOTTOM - up, 1)

    parts = []
    for share in (0, 0.5, 1):
        x, y = at(share * end, share * top)
        parts.append(f'<path class="grid" d="M{LEFT} {y}H{WIDTH - RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y + 4}" text-anchor="end">{label(share * top)}</text>')
        parts.append(f'<text x="{x}" y="{HEIGHT - 6}" text-anchor="middle">{text.duration(share * end)}</text>')
    legend = []
    for index, (name, line) in enumerate(series.items()):
        if line:
            color = COLORS[index % len(COLORS)]
            path = "L".join("{} {}".format(*at(*point)) for point in (line[0], *line))
            parts.append(f'<path class="line" stroke="{color}" d="M{path}"><title>{escape(name)}</title></path>')
            legend.append(f'<span><i style="background:{color}"></i>{escape(name)}</span>')
    key = "".join(legend) if len(legend) <= len(COLORS) else f"{len(legend)} nodes: point at a line for its name"
    drawing = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    return f'<figure><figcaption>{escape(title)}</figcaption>{drawing}<div class="key">{key}</div></figure>'
