"""What the backend did with a model's graphs, and why."""

import re
from collections import Counter
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any

from ascend_compile.diagnostics import page
from ascend_compile.diagnostics.drawing import Step
from ascend_compile.diagnostics.units import readable_bytes

_MOST_UNFUSED_ROWS = 12


@dataclass(frozen=True)
class Refusal:
    rule: str
    reason: str
    source: str


@dataclass(frozen=True)
class Fallback:
    op: str
    reason: str


@dataclass(frozen=True)
class LayerPlan:
    """How one of vLLM's layers attends in one kind of step."""

    layer: str
    step: str
    route: str = "platform"
    reason: str = ""
    """Why the platform's attention stays where ours was meant to be."""
    prolog: str = ""
    """The lowering that does all of MLA before attention, from weights that the platform has prepared."""

    @property
    def is_ours(self) -> bool:
        return self.route != "platform"


@dataclass(frozen=True)
class Race:
    """How long one kind and size of step took on this card in each way to run it, and the way that is served."""

    step: str
    tokens: int
    requests: int
    contexts: list[int]
    milliseconds: dict[str, list[float]]
    """By contender, at each of the contexts."""
    kept: str

    def __str__(self) -> str:
        times = (f"{name} {' and '.join(f'{each:.2f}' for each in ms)} ms" for name, ms in self.milliseconds.items())
        contexts = f" behind {' and '.join(map(str, self.contexts))}" * any(self.contexts)
        return f"{self.step} of {self.tokens} tokens{contexts}: {'; '.join(times)}. Kept: {self.kept}"


@dataclass(frozen=True)
class Unfused:
    """The launches of one ATen operator that come from one source line."""

    op: str
    source: str
    launches: int
    bytes_moved: int


@dataclass
class Report:
    """Use `str(report)`, `report.to_dict()` or `report.to_html()`. The attributes are not public."""

    model: str = ""
    workload: str = ""
    target: str = ""
    graphs: int = 0
    fused: Counter[str] = field(default_factory=Counter)
    refused: list[Refusal] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    routes: Counter[str] = field(default_factory=Counter)
    plan: dict[tuple[str, str], LayerPlan] = field(default_factory=dict)
    """By layer and kind of step."""
    races: list[Race] = field(default_factory=list)
    unfused: list[Unfused] = field(default_factory=list)
    launches_before: int = 0
    launches_after: int = 0
    bytes_before: int = 0
    bytes_after: int = 0
    host_updates: int = 0
    graph_inputs: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list, repr=False)
    followers: list["Report"] = field(default_factory=list, repr=False, compare=False)

    def fall_back(self, op: str, reason: str) -> None:
        if Fallback(op, reason) not in self.fallbacks:
            self.fallbacks.append(Fallback(op, reason))
            for follower in self.followers:
                follower.fall_back(op, reason)

    def follow(self, other: "Report") -> None:
        """Add another report's fallbacks: those that it has, and those that its graph meets when it runs."""
        other.followers.append(self)
        for fallback in other.fallbacks:
            self.fall_back(fallback.op, fallback.reason)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def absorb(self, other: "Report") -> None:
        """Add the report of one more graph."""
        self.target = self.target or other.target
        self.graphs += other.graphs
        self.fused += other.fused
        self.refused += other.refused
        self.routes += other.routes
        self.plan |= other.plan
        self.unfused += other.unfused
        self.launches_before += other.launches_before
        self.launches_after += other.launches_after
        self.bytes_before += other.bytes_before
        self.bytes_after += other.bytes_after
        self.steps += other.steps
        self.host_updates += other.host_updates
        self.graph_inputs += other.graph_inputs
        self.follow(other)
        for text in other.notes:
            self.note(text)

    @property
    def aten_ops(self) -> Counter[str]:
        return Counter(each.op for each in self.unfused for _ in range(each.launches))

    def ranked_unfused(self) -> list[Unfused]:
        """Summed over the layers that share a source line, with the most bytes first."""
        launches, moved = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        for each in self.unfused:
            launches[each.op, each.source] += each.launches
            moved[each.op, each.source] += each.bytes_moved
        return [Unfused(*key, launches[key], size) for key, size in moved.most_common()]

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON-ready data."""
        return {
            "model": self.model,
            "workload": self.workload,
            "target": self.target,
            "graphs": self.graphs,
            "fused": dict(self.fused),
            "refused": [asdict(refusal) for refusal in self.refused],
            "fallbacks": [asdict(fallback) for fallback in self.fallbacks],
            "routes": dict(self.routes),
            "plan": [asdict(each) for each in self.plan.values()],
            "races": [asdict(each) for each in self.races],
            "aten_ops": dict(self.aten_ops),
            "unfused": [asdict(each) for each in self.ranked_unfused()],
            "launches": {"before": self.launches_before, "after": self.launches_after},
            "bytes_moved": {"before": self.bytes_before, "after": self.bytes_after},
            "host_updates": self.host_updates,
            "graph_inputs": list(self.graph_inputs),
            "notes": list(self.notes),
        }

    def to_html(self) -> str:
        """The report as a page that needs no other file."""
        parts = [page.cards(self._figures()), page.passes(self.steps)]
        parts += [page.section(title, rows) for title, rows in self._sections().items()]
        return page.document(self.model or "ascend_compile report", self._subtitle(), parts)

    def plan_lines(self) -> list[str]:
        """Layers that differ only in their number share a line."""
        numbers: dict[tuple[str, str, str], list[int]] = {}
        for each in self.plan.values():
            before, number, after = (*re.split(r"(\d+)", each.layer, maxsplit=1), "", "")[:3]
            route = " after ".join(filter(None, (each.route, each.prolog))) + f" ({each.reason})" * bool(each.reason)
            numbers.setdefault((before, after, f"{each.step}: {route}"), []).extend([int(number)] if number else [])
        return [f"{before}{_runs(found)}{after}, {plan}" for (before, after, plan), found in numbers.items()]

    def summary(self) -> str:
        fused = ", ".join(f"{name} x{times}" for name, times in self.fused.items()) or "nothing"
        return (
            f"fused {fused}; launches {self.launches_before} -> {self.launches_after}; "
            f"{self.host_updates} host updates, {len(self.refused)} refusals, {len(self.fallbacks)} fallbacks"
        )

    def __str__(self) -> str:
        lines = [f"{self.model or 'ascend_compile'}: {self._subtitle()}"]
        lines += [f"{label}: {value}" for label, value in self._figures().items()]
        for title, rows in self._sections().items():
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines += ["", f"{title}:"]
            lines += [f"  {' '.join([*map(str.rjust, row[:-1], widths), row[-1]])}" for row in rows]
        return "\n".join(lines)

    def _subtitle(self) -> str:
        graphs = f"{self.graphs} graph{'s' * (self.graphs != 1)} for {self.target or 'no target'}"
        return "; ".join(filter(None, (self.workload, graphs)))

    def _figures(self) -> dict[str, str]:
        return {
            "Launches": f"{self.launches_before:,} before, {self.launches_after:,} after",
            "Bytes moved": f"{readable_bytes(self.bytes_before)} before, {readable_bytes(self.bytes_after)} after",
            "Host updates per replay": str(self.host_updates),
            "Fallbacks": str(len(self.fallbacks)),
        }

    def _sections(self) -> dict[str, list[tuple[str, ...]]]:
        """Those that have rows, with what most needs a reader's attention first."""
        refusals = Counter(f"{each.rule}: {each.reason} ({_short(each.source)})" for each in self.refused)
        sections: dict[str, list[tuple[str, ...]]] = {
            "Why it falls back": [(f"{each.op}: {each.reason}",) for each in self.fallbacks],
            "Fused": _counted(self.fused),
            "Refused": _counted(refusals),
            "Left unfused, by bytes moved": self._unfused_rows(),
            "Plan of attention": [(each,) for each in self.plan_lines()],
            "Races at start-up": [(str(each),) for each in self.races],
            "Lowered to": _counted(self.routes),
            "Notes": [(each,) for each in self.notes],
        }
        return {title: rows for title, rows in sections.items() if rows}

    def _unfused_rows(self) -> list[tuple[str, ...]]:
        ranked = self.ranked_unfused()
        shown, rest = ranked[:_MOST_UNFUSED_ROWS], ranked[_MOST_UNFUSED_ROWS:]
        rows = [(each.bytes_moved, each.launches, f"{each.op} ({_short(each.source)})") for each in shown]
        if rest:
            totals = sum(each.bytes_moved for each in rest), sum(each.launches for each in rest)
            rows.append((*totals, "others, which to_dict() lists"))
        return [(readable_bytes(moved), f" {launches} x", what) for moved, launches, what in rows]


def _runs(numbers: list[int]) -> str:
    """As in "[0-2,5]"."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"[{text}]" if numbers[1:] else text


def _short(source: str) -> str:
    """An installed package's file is named from the package on."""
    return source.rpartition("-packages/")[2]


def _counted(counts: Counter[str]) -> list[tuple[str, ...]]:
    return [(f"{times} x", name) for name, times in counts.items()]
