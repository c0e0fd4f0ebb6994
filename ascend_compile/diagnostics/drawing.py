"""Draw a layer's launches as a graph, in SVG. Data flows downwards."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from html import escape

_WIDTH, _HEIGHT, _ACROSS, _DOWN, _MARGIN = 156, 32, 168, 48, 20
_MOST_SIDE_BY_SIDE, _LONGEST_TEXT = 4, 23


@dataclass(frozen=True)
class Launch:
    name: str
    op: str
    shape: str
    sources: Sequence[str]
    """The names of the launches whose results it reads."""


@dataclass(frozen=True)
class Step:
    """What one pass did to a layer."""

    layer: str
    change: str
    before: Sequence[Launch]
    after: Sequence[Launch]


def _rows(sources: Mapping[str, Sequence[str]]) -> list[list[str]]:
    """Each launch lies below all that it reads. One that reads no other lies just above its first reader."""
    depths: dict[str, int] = {}
    for name, read in sources.items():
        depths[name] = 1 + max((depths[each] for each in read), default=-1)
    for name in (name for name, read in sources.items() if not read):
        depths[name] = min((depths[other] for other, read in sources.items() if name in read), default=1) - 1
    levels = defaultdict(list)
    for name, depth in depths.items():
        levels[depth].append(name)
    return [
        names[first : first + _MOST_SIDE_BY_SIDE]
        for _, names in sorted(levels.items())
        for first in range(0, len(names), _MOST_SIDE_BY_SIDE)
    ]


def _centres(sources: Mapping[str, Sequence[str]]) -> tuple[dict[str, tuple[float, float]], int, int]:
    """With the drawing's width and height. A row is ordered by where its sources lie, so that few edges cross."""
    rows = _rows(sources)
    width = max([2, *map(len, rows)]) * _ACROSS + 2 * _MARGIN
    centres: dict[str, tuple[float, float]] = {}
    for depth, row in enumerate(rows):
        row.sort(key=lambda name: statistics.fmean([centres[each][0] for each in sources[name]] or [width]))
        for place, name in enumerate(row):
            centres[name] = width / 2 + (place - (len(row) - 1) / 2) * _ACROSS, (depth + 0.5) * _DOWN
    return centres, width, len(rows) * _DOWN


def _edge(start: tuple[float, float], end: tuple[float, float], width: int) -> str:
    (x0, y0), (x1, y1) = start, end
    if y1 - y0 <= _DOWN:
        top, bottom = y0 + _HEIGHT / 2, y1 - _HEIGHT / 2
        return f"<path d='M{x0} {top}C{x0} {bottom} {x1} {top} {x1} {bottom}'/>"
    # An edge that skips rows goes around the launches between, on its nearer side.
    side = 1 if x0 + x1 > width else -1
    x0, x1 = x0 + side * _WIDTH / 2, x1 + side * _WIDTH / 2
    bend = min(max(side * (max(side * x0, side * x1) + 8 + (y1 - y0) / 4), 0), width)
    return f"<path class='long' d='M{x0} {y0}C{bend} {y0} {bend} {y1} {x1} {y1}'/>"


def _shortened(text: str) -> str:
    return escape(text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 1]}\N{HORIZONTAL ELLIPSIS}")


def draw(launches: Sequence[Launch], marked: Collection[str], mark: str) -> str:
    """The launches whose names are `marked` get the CSS class `mark`."""
    names = {each.name for each in launches}
    sources = {each.name: [name for name in each.sources if name in names] for each in launches}
    centres, width, height = _centres(sources)
    shapes = [_edge(centres[each], centres[name], width) for name, read in sources.items() for each in read]
    for launch in launches:
        x, y = centres[launch.name]
        shapes.append(
            f"<g class='{mark * (launch.name in marked)}'><title>{escape(launch.op)} {escape(launch.shape)}</title>"
            f"<rect x='{x - _WIDTH / 2}' y='{y - _HEIGHT / 2}' width='{_WIDTH}' height='{_HEIGHT}' rx='6'/>"
            f"<text x='{x}' y='{y - 2}'>{_shortened(launch.op)}</text>"
            f"<text class='shape' x='{x}' y='{y + 11}'>{_shortened(launch.shape)}</text></g>"
        )
    return f"<svg role='img' width='{width}' viewBox='0 0 {width} {height}'>{''.join(shapes)}</svg>"
