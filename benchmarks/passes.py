"""Each pass on and off, beside eager and Inductor, on the subgraph that it rewrites, in bfloat16."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import ascend_compile
from benchmarks.subgraphs import SUBGRAPHS
from benchmarks.timing import interleaved, plot, publish

TOKENS = {"decode": 1, "prefill": 256}


def measure(rule: str, step: str, device: str, rounds: int) -> dict[str, Any]:
    torch.compiler.reset()
    with torch.device(device):
        function, args = SUBGRAPHS[rule](TOKENS[step])
    for each in args:
        # As a model's weights and caches are, and its activations inside a replay.
        torch._dynamo.mark_static_address(each)
    compile_apart = functools.partial(torch.compile, function, isolate_recompiles=True)
    functions = {
        "eager": function,
        **({"inductor": compile_apart(options={"max_autotune": True})} if device == "cpu" else {}),
        "on": compile_apart(backend="ascend"),
    }

    def finished(function: Callable[..., Tensor]) -> Tensor:
        result = function(*args)
        torch.get_device_module(device).synchronize()
        return result

    contestants = {name: functools.partial(finished, each) for name, each in functions.items()}
    outputs = {name: run().float() for name, run in contestants.items()}
    if (error := (outputs["on"] - outputs["eager"]).norm() / outputs["eager"].norm()) > 0.05:
        raise RuntimeError(f"With {rule}, the result differs from eager's by {error:.0%}")
    times = interleaved(contestants, rounds)
    alone = ascend_compile.benchmark_passes(function)(*args).to_dict().get(rule)
    return {
        "pass": rule,
        "step": step,
        "fired": alone["fired"] if alone else 0,
        **{f"{name} ms": time for name, time in times.items()},
        **{f"over {name}": time / times["on"] for name, time in times.items() if name != "on"},
        **({"off ms": alone["off_ms"], "over off": alone["off_ms"] / alone["on_ms"]} if alone else {}),
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passes", nargs="+", choices=SUBGRAPHS, default=list(SUBGRAPHS))
    parser.add_argument("--steps", nargs="+", choices=TOKENS, default=list(TOKENS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    torch.manual_seed(0)
    device = "npu" if hasattr(torch, "npu") and torch.npu.is_available() else "cpu"
    rows = []
    for rule in given.passes:
        for step in given.steps:
            print(f"{rule}, {step}", flush=True)
            rows.append(measure(rule, step, device, given.rounds))
    publish("passes", rows)
    plot("passes", {f"{row['pass']}, {row['step']}": row for row in rows})


if __name__ == "__main__":
    main()
