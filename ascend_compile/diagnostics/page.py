"""The report as a web page: its text, and a drawing of one layer before and after each pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

_ROW, _ARCS, _WIDTH = 22, 90, 470
_STYLE = """
:root { color-scheme: light dark; font-family: system-ui, sans-serif }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
pre { white-space: pre-wrap; overflow-wrap: anywhere }
table { border-collapse: collapse; margin: 1.5rem 0 }
th, td { padding: .25rem 1.5rem .25rem 0; border-bottom: 1px solid #8884; text-align: left }
summary { cursor: pointer; padding: .4rem 0; font-weight: 600 }
details div { display: flex; flex-wrap: wrap; align-items: flex-start }
figure { margin: 0 0 1rem; max-width: 100% }
svg { max-width: 100%; height: auto; font: 13px ui-monospace, monospace }
text { fill: currentColor }
path { fill: none; stroke: gray }
rect { fill: #8882 }
.gone rect { fill: #e5484d55 }
.new rect { fill: #30a46c66 }
"""


@dataclass(frozen=True)
class Launch:
    name: str
    label: str
    sources: Sequence[str]
    """The names of the launches whose results it reads."""


@dataclass(frozen=True)
class Step:
    layer: str
    change: str
    before: Sequence[Launch]
    after: Sequence[Launch]


def render(text: str, steps: Sequence[Step]) -> str:
    sections = [
        f"<details{' open' * (step is steps[-1])}><summary>{escape(step.layer)}, {escape(step.change)}: "
        f"{len(step.before)} launches before, {len(step.after)} after</summary><div>"
        f"{_figure('Before', step.before, step.after, 'gone')}{_figure('After', step.after, step.before, 'new')}"
        "</div></details>"
        for step in steps
    ]
    legend = (
        "<h2>One layer, pass by pass</h2><p>Each row is a launch. Arcs lead to the launches that read its result.</p>"
    )
    return page("ascend_compile report", f"<pre>{escape(text)}</pre>{legend * bool(steps)}{''.join(sections)}")


def page(title: str, body: str) -> str:
    return (
        "<!doctype html><html lang='en'><meta charset='utf-8'><meta name='viewport' content='width=device-width'>"
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>{body}</html>"
    )


def _figure(caption: str, launches: Sequence[Launch], others: Sequence[Launch], changed: str) -> str:
    middles = {each.name: _ROW * row + _ROW // 2 for row, each in enumerate(launches)}
    kept = {(each.name, each.label) for each in others}
    shapes = []
    for launch in launches:
        y, kind = middles[launch.name], "" if (launch.name, launch.label) in kept else changed
        mark = {"gone": "\N{MINUS SIGN}", "new": "+", "": "\N{NO-BREAK SPACE}"}[kind]
        shapes.append(
            f"<g class='{kind}'><rect x='{_ARCS}' y='{y - 9}' width='{_WIDTH - _ARCS}' height='19' rx='4'/>"
            f"<text x='{_ARCS + 6}' y='{y + 5}'>{mark} {escape(launch.label)}</text></g>"
        )
        for top in (middles[source] for source in launch.sources if source in middles):
            bend = _ARCS - min(_ARCS + 20, 12 + (y - top) // 4)
            shapes.append(f"<path d='M{_ARCS} {top + 3}C{bend} {top} {bend} {y} {_ARCS} {y - 3}'/>")
    size = f"width='{_WIDTH}' height='{_ROW * len(launches)}' viewBox='0 0 {_WIDTH} {_ROW * len(launches)}'"
    return f"<figure><figcaption>{caption}</figcaption><svg {size}>{''.join(shapes)}</svg></figure>"
