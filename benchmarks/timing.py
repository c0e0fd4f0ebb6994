"""Time contestants in turns, and write what was found."""

import json
import statistics
import timeit
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ascend_compile.tools.timing import in_turns

RESULTS = Path(__file__).parent / "results"


def interleaved(contestants: Mapping[str, Callable[[], Any]], rounds: int, calls: int = 3) -> dict[str, float]:
    """Median milliseconds a call."""

    def timed(run: Callable[[], Any]) -> Callable[[], float]:
        return lambda: timeit.timeit(run, number=1)

    times = in_turns({name: timed(run) for name, run in contestants.items()}, rounds, calls)
    return {name: statistics.median(each) for name, each in times.items()}


def hardware() -> str:
    name = torch.cpu.get_capabilities().get("cpu_name", "CPU")
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{name}, {vectors}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def publish(name: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Print a Markdown table, and keep it and the JSON under `results/`."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = [
        [f"{value:.3g}" if isinstance(value := row.get(column, ""), float) else str(value) for column in columns]
        for row in rows
    ]
    table = "\n".join(f"| {' | '.join(line)} |" for line in (columns, ["---"] * len(columns), *cells))
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.md").write_text(f"{hardware()}\n\n{table}\n")
    (RESULTS / f"{name}.json").write_text(json.dumps({"hardware": hardware(), "rows": rows}, indent=1))
    print(f"\n{hardware()}\n\n{table}")


def plot(name: str, rows: Mapping[str, Mapping[str, Any]]) -> None:
    """A bar for each "over ..." column of each labelled row."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    peers = dict.fromkeys(column for row in rows.values() for column in row if column.startswith("over "))
    for index, peer in enumerate(peers):
        places = [place + 0.27 * (index - 1) for place in range(len(rows))]
        axes.barh(places, [row.get(peer, 1) - 1 for row in rows.values()], 0.27, left=1, label=peer)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(xscale="log", xlabel="Speed-up")
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    if peers:
        axes.legend()
    figure.savefig(RESULTS / f"{name}.png")
