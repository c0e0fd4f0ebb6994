"""What the backend did with a model's graphs, and why."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from ascend_compile.diagnostics.page import Step, render


@dataclass(frozen=True)
class Refusal:
    rule: str
    reason: str
    source: str


@dataclass(frozen=True)
class Fallback:
    op: str
    reason: str


@dataclass
class Report:
    """Use `str(report)`, `report.to_dict()` or `report.to_html()`. The attributes are not public."""

    target: str = ""
    graphs: int = 0
    fused: Counter[str] = field(default_factory=Counter)
    refused: list[Refusal] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    routes: Counter[str] = field(default_factory=Counter)
    aten_ops: Counter[str] = field(default_factory=Counter)
    launches_before: int = 0
    launches_after: int = 0
    bytes_before: int = 0
    bytes_after: int = 0
    host_updates: int = 0
    graph_inputs: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list, repr=False)

    def fall_back(self, op: str, reason: str) -> None:
        if Fallback(op, reason) not in self.fallbacks:
            self.fallbacks.append(Fallback(op, reason))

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
        self.aten_ops += other.aten_ops
        self.launches_before += other.launches_before
        self.launches_after += other.launches_after
        self.bytes_before += other.bytes_before
        self.bytes_after += other.bytes_after
        self.steps += other.steps
        self.host_updates += other.host_updates
        self.graph_inputs += other.graph_inputs
        for fallback in other.fallbacks:
            self.fall_back(fallback.op, fallback.reason)
        for text in other.notes:
            self.note(text)

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON-ready data."""
        return {
            "target": self.target,
            "graphs": self.graphs,
            "fused": dict(self.fused),
            "refused": [asdict(refusal) for refusal in self.refused],
            "fallbacks": [asdict(fallback) for fallback in self.fallbacks],
            "routes": dict(self.routes),
            "aten_ops": dict(self.aten_ops),
            "launches": {"before": self.launches_before, "after": self.launches_after},
            "bytes_moved": {"before": self.bytes_before, "after": self.bytes_after},
            "host_updates": self.host_updates,
            "graph_inputs": list(self.graph_inputs),
            "notes": list(self.notes),
        }

    def to_html(self) -> str:
        """The report as a page that needs no other file."""
        return render(str(self), self.steps)

    def summary(self) -> str:
        fused = ", ".join(f"{name} x{times}" for name, times in self.fused.items()) or "nothing"
        return (
            f"fused {fused}; launches {self.launches_before} -> {self.launches_after}; "
            f"{self.host_updates} host updates, {len(self.refused)} refusals, {len(self.fallbacks)} fallbacks"
        )

    def __str__(self) -> str:
        refusals = Counter(f"{each.rule}: {each.reason} ({each.source})" for each in self.refused)
        sections = {
            "Fused": _counted(self.fused),
            "Refused": _counted(refusals),
            "Fallbacks": [f"{each.op}: {each.reason}" for each in self.fallbacks],
            "Lowered to": _counted(self.routes),
            "Run by ATen": _counted(self.aten_ops),
            "Notes": self.notes,
        }
        lines = [
            f"ascend_compile: {self.graphs} graph{'s' * (self.graphs != 1)} for {self.target or 'no target'}",
            f"Launches: {self.launches_before} before, {self.launches_after} after",
            f"Bytes moved: {self.bytes_before:,} before, {self.bytes_after:,} after",
            f"Host updates per replay: {self.host_updates}",
        ]
        for title, rows in sections.items():
            if rows:
                lines += [f"{title}:", *(f"  {row}" for row in rows)]
        return "\n".join(lines)


def _counted(counts: Counter[str]) -> list[str]:
    return [f"{times:>4} x {name}" for name, times in counts.items()]
