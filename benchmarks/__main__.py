"""The suite. Each part writes a table and JSON to benchmarks/results/, and the steps a plot too."""

import argparse
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks import (
    captures,
    clock_error,
    contention,
    decode,
    deployments,
    engine,
    pretrained,
    serving,
    small_weights,
    startup,
    warm_start,
)
from benchmarks.timing import plot, publish

_PARTS = (
    "steps",
    "1B",
    "small-weights",
    "contention",
    "engine",
    "serving",
    "startup",
    "warm-start",
    "pretrained",
    "npu",
    "captures",
    "clock",
)


def _steps(given: argparse.Namespace) -> Iterator[dict[str, Any]]:
    def row(label: str, workload: decode.Workload, peers: list[str] = given.peers) -> dict[str, Any]:
        return {"case": label, **decode.measure(workload, peers, given.rounds)}

    for name in given.models:
        for batch in given.batches:
            yield row(f"{name}, batch {batch}", decode.MODELS[name](batch, 256))
        yield row(f"{name}, context 4096", decode.MODELS[name](1, 4096), [])
    yield row("prefill of 256", decode.transformers_steps(1, 256, tokens=256))
    yield row("CLIP ViT-B/32", decode.clip_tower())


def _larger_steps(given: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for batch in (1, 8):
        workload = decode.gpt_fast_steps(batch, 256, shape=decode.SHAPES["1B"])
        yield {"case": f"1B, batch {batch}", **decode.measure(workload, {"llama.cpp"} & set(given.peers), given.rounds)}


@torch.no_grad()
def main() -> None:
    installed = ["inductor", *(["llama.cpp"] if importlib.util.find_spec("llama_cpp") else [])]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--models", nargs="+", choices=decode.MODELS, default=list(decode.MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--peers", nargs="*", choices=decode.PEERS, default=installed)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=11)
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    torch.manual_seed(0)
    parts = {
        "steps": _steps(given),
        "1B": _larger_steps(given),
        "small-weights": small_weights.measure(given.peers, given.rounds),
        "contention": contention.measure(given.peers, given.rounds),
        "engine": engine.measure(given.rounds),
        "serving": serving.measure(given.rounds),
        "startup": startup.measure(),
        "warm-start": warm_start.measure(),
        "pretrained": pretrained.measure(given.rounds),
        "npu": deployments.measure(),
        "captures": captures.measure(),
        "clock": clock_error.measure(),
    }
    for part in given.parts:
        rows = []
        for row in parts[part]:
            print(row, flush=True)
            rows.append(row)
        publish(part, rows)
        if part == "steps":
            plot(part, {row["case"]: row for row in rows})


if __name__ == "__main__":
    main()
