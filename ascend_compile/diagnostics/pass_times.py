"""What `benchmark_passes` has measured."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ascend_compile.errors import AscendCompileError


@dataclass(frozen=True)
class PassTime:
    on_ms: float
    off_ms: float
    fired: int
    noise: float
    """As a share of the speed-up."""

    @property
    def speed_up(self) -> float:
        return self.off_ms / self.on_ms


@dataclass(frozen=True)
class PassTimes:
    """Use `str(times)`, `times.to_dict()` or `times.plot(file)`. The attributes are not public."""

    title: str
    passes: Mapping[str, PassTime]
    rounds: int
    is_emulated: bool

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """By pass, as JSON-ready data."""
        return {name: asdict(each) for name, each in self._ranked().items()}

    def plot(self, file: str | os.PathLike[str]) -> None:
        """A bar for each pass's speed-up, in the format of the file's suffix."""
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise AscendCompileError("A plot needs matplotlib: pip install matplotlib") from error
        ranked = self._ranked()
        figure = Figure(figsize=(8, 1.5 + 0.4 * len(ranked)), layout="constrained")
        axes = figure.subplots()
        gains = [each.speed_up - 1 for each in ranked.values()]
        axes.barh(list(ranked), gains, left=1, xerr=[each.noise * each.speed_up for each in ranked.values()])
        axes.axvline(1, color="black", linewidth=1)
        axes.set_xlabel("Time with the pass off, over time with it on" + " (emulated: meaningless)" * self.is_emulated)
        axes.set_title(self.title, fontsize="small", parse_math=False)
        axes.invert_yaxis()
        figure.savefig(file)

    def __str__(self) -> str:
        if not self.passes:
            return f"{self.title}\nNo pass fires on this model. ascend_compile.explain says why."
        width = max(map(len, ("Pass", *self.passes)))
        lines = [self.title, f"{'Pass':{width}}  Fired     On, ms    Off, ms  Speed-up   Noise"]
        for name, each in self._ranked().items():
            figures = f"{each.fired:5} {each.on_ms:10.3f} {each.off_ms:10.3f} {each.speed_up:8.2f}x"
            verdict = "  within the noise" * (abs(each.speed_up - 1) <= each.noise)
            lines.append(f"{name:{width}}  {figures} {f'±{each.noise:.1%}':>7}{verdict}")
        lines.append(
            f"Times are of the compiled graphs, as medians of {self.rounds} interleaved rounds. "
            "The speed-ups of half the rounds lie within the noise."
        )
        return "\n".join([*lines, *["The card is emulated, so these times mean nothing."] * self.is_emulated])

    def _ranked(self) -> dict[str, PassTime]:
        return dict(sorted(self.passes.items(), key=lambda item: -item[1].speed_up))
