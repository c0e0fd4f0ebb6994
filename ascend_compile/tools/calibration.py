"""Time some kernels on this card, as rows of the table to which the emulated card's clock is fitted."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile._torch.tensors import tree_leaves
from ascend_compile.emulator.prices import GAP
from ascend_compile.ops.attention_prolog import sample_rotation
from ascend_compile.targets.npu import NpuTarget, card_name, vendor
from ascend_compile.targets.served import PagedLayer

TOKENS = (1, 16, 256, 2048)
_HEADS, _KV_HEADS, _HEAD_SIZE, _BLOCK, _CONTEXT = 32, 8, 128, 128, 2048
# Launches take turns among operands of this many bytes, so that none finds its own in the card's L2 cache.
_COLD_BYTES, _LAUNCHES, _MOST_REQUESTS = 512 << 20, 64, 16


class Row(NamedTuple):
    """Of benchmarks/published/kernels.csv."""

    law: str
    chip: str
    shape: str
    bytes: int
    flops: int
    is_int8: int
    ranks: int
    microseconds: float
    source: str


def rows(target: NpuTarget, tokens: Sequence[int] = TOKENS) -> Iterator[Row]:
    """The sizes are those of an 8B model. Each op takes the lowering that a graph would."""
    for count in tokens:
        for law, call, flops in _calls(count):
            if isinstance(route := target.choose(call), str):
                continue
            tensors = [each for each in tree_leaves((call.args, call.op.fake(*call.args))) if isinstance(each, Tensor)]
            size, shape = sum(each.nbytes for each in tensors), "x".join(map(str, call.args[0].shape))
            timed = _microseconds(route.run, call.args, size), f"{route.name} on {card_name()}"
            yield Row(law, target.chip, shape, size, flops, int(call.op is ops.int8_linear), 1, *timed)


def _calls(tokens: int) -> Iterator[tuple[str, ops.Call, int]]:
    """Each with its law, and twice its multiply-adds."""

    def ones(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.ones(shape, dtype=dtype, device="npu")

    width, hidden = _HEADS * _HEAD_SIZE, 12288
    x, flops = ones(tokens, width), 2 * tokens * width * hidden
    yield "matmul", ops.Call(ops.linear, (x, ones(hidden, width), None)), flops
    codes, scales = ones(tokens, width, dtype=torch.int8), ones(tokens, 1, dtype=torch.float32)
    weight = ones(hidden, width, dtype=torch.int8), ones(hidden, dtype=torch.float32)
    yield "matmul", ops.Call(ops.int8_linear, (codes, scales, *weight, None, x.dtype)), flops
    yield "fused_vector", ops.Call(ops.add_rms_norm, (x, ones(tokens, width), ones(width), 1e-6, 0.0)), 0
    yield "fused_vector", ops.Call(ops.gated_activation, (ones(tokens, 2 * hidden), None, "silu")), 0
    heads = [ones(tokens, each, _HEAD_SIZE) for each in (_HEADS, _KV_HEADS, _KV_HEADS)]
    rotation = sample_rotation(heads[0].cpu(), _HEAD_SIZE, ops.NEOX, normed=True, looked_up=False)
    on_card = (each.to("npu") if isinstance(each, Tensor) else each for each in rotation)
    yield "triton", ops.Call(ops.qkv_rope, (*heads, *on_card)), 0
    if tokens <= _MOST_REQUESTS:
        block = _BLOCK, _KV_HEADS, _HEAD_SIZE
        caches = [ones(tokens * _CONTEXT // _BLOCK, *block) for _ in range(2)]
        layouts = tuple((block, each.stride()) for each in caches)
        layer = PagedLayer(ops.paged_attention, x.dtype, _HEADS, layouts, (0.09, True, 0, 0.0), False, _CONTEXT)
        yield (
            "attention",
            ops.Call(layer.op, layer.step(caches, [(1, _CONTEXT)] * tokens)),
            4 * tokens * _CONTEXT * width,
        )


def _microseconds(run: Callable[..., Any], args: Sequence[Any], size: int) -> float:
    """In a replayed graph, where the host holds nothing up, and without the gap that the clock adds to each launch."""
    npu, copies = vendor.load_torch_npu().npu, min(-(-_COLD_BYTES // size), _LAUNCHES)
    operands = [[each.clone() if isinstance(each, Tensor) else each for each in args] for _ in range(copies)]
    graph, (start, end) = npu.NPUGraph(), (npu.Event(enable_timing=True) for _ in range(2))
    run(*args)
    with npu.graph(graph):
        for each in itertools.islice(itertools.cycle(operands), _LAUNCHES):
            run(*each)
    # The card is still busy with the first replay when the host has issued the second.
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    npu.synchronize()
    return round(float(1000 * start.elapsed_time(end) / _LAUNCHES - GAP), 2)
