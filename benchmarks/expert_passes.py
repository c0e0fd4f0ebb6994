"""The NPU's passes for a block of experts, each on and off: a replay's launches, and its time by the card's clock.

The sizes are DeepSeek-V3's, for 16 tokens. Run it under `ascend-compile emulate`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_compile import emulator, ops
from ascend_compile._torch.dynamo import compile_apart
from ascend_compile.targets.npu.runtime import side_stream
from benchmarks.subgraphs import SUBGRAPHS, Subgraph

_TOKENS, _WIDTH, _EXPERTS, _CHOICES, _HIDDEN = 16, 7168, 256, 8, 2048
_npu: Any = torch.ops.npu


def _zeros(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.zeros(shape, dtype=torch.bfloat16) for shape in shapes]


def _router_input(_: bool) -> Subgraph:
    def norm_and_gate(x: Tensor, residual: Tensor, gains: Tensor, router: Tensor) -> Tensor:
        return F.linear(_npu.npu_add_rms_norm(x, residual, gains, 1e-6)[0].float(), router)

    return norm_and_gate, [*_zeros((_TOKENS, _WIDTH), (_TOKENS, _WIDTH), (_WIDTH,)), torch.zeros(_EXPERTS, _WIDTH)]


def _router_scale(_: bool) -> Subgraph:
    def choose_and_combine(rows: Tensor, logits: Tensor, places: Tensor) -> Tensor:
        weights = _npu.npu_moe_gating_top_k(logits, _CHOICES, norm_type=1)[0]
        total: Tensor = ops.combine_experts(rows, places, weights, False, 2.5, None)
        return total

    places = torch.arange(_TOKENS * _CHOICES, dtype=torch.int32)
    return choose_and_combine, [*_zeros((len(places), _WIDTH)), torch.zeros(_TOKENS, _EXPERTS), places]


def _side_stream(is_on: bool) -> Subgraph:
    """A long sort stands for the dispatch, which needs several ranks. Neither competes with a matmul for memory."""

    def beside_a_wait(x: Tensor, weight: Tensor, keys: Tensor) -> Tensor:
        shared = F.linear(x, weight)
        marked: Tensor = side_stream.independent(shared) if is_on else shared
        return marked + keys.sort().values

    return beside_a_wait, _zeros((_TOKENS, _WIDTH), (2 * _HIDDEN, _WIDTH), (_TOKENS, 2 * _HIDDEN))


CASES: dict[str, Callable[[bool], Subgraph]] = {
    "expert_combine": lambda _: SUBGRAPHS["expert_combine"](_TOKENS),
    "router_input": _router_input,
    "router_scale": _router_scale,
    "side_stream": _side_stream,
}


@torch.no_grad()
def replayed(name: str, *, is_on: bool) -> tuple[int, float]:
    """Its launches and its microseconds."""
    function, args = CASES[name](is_on)
    options, args = {"disable_passes": [name] * (not is_on), "graph_mode": "eager"}, [each.to("npu") for each in args]
    run, npu = compile_apart(function, backend="ascend", options=options), vars(torch)["npu"]
    run(*args)
    with npu.graph(graph := npu.NPUGraph()):
        run(*args)
    with emulator.recording() as events:
        graph.replay()
    spans = [each.card for each in events if each.card]
    return len(spans), max(each.end for each in spans) - min(each.start for each in spans)


if __name__ == "__main__":
    print("Modelled for the emulated card. Nothing was run on a real one.")
    for name in CASES:
        (off, slow), (on, quick) = (replayed(name, is_on=each) for each in (False, True))
        print(f"{name}: {off} launches and {slow:.0f} us when off, {on} and {quick:.0f} when on")
