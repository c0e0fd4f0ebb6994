"""The calls with which a lowering is tried against its op's reference: by `doctor` and in tests.

A lowering may declare a `trial` of its own. One that declares none is still tried.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile._torch.tensors import tree_map_only
from ascend_compile.targets.lowering import Lowering, Trial
from ascend_compile.targets.served import PAGED_ATTENTIONS, PagedLayer, ServedModel


def samples(op: ops.Op, model: ServedModel) -> Iterator[tuple[Any, ...]]:
    yield from op.samples(model.dtype)


def decode_steps(op: ops.Op, model: ServedModel) -> Iterator[tuple[Any, ...]]:
    """A batch and a lone long request take different paths through a kernel that splits requests."""
    for layer in (each for each in model.layers if each.op is op):
        block_size, caches = layer.block_size, layer.scratch_caches(6, model.device)
        longest = min(4 * block_size + 3, layer.longest_context)
        batch = [(1, length) for length in (1, 7, block_size, block_size + 2, *[2] * 5, 0)]
        yield from (layer.step(caches, requests) for requests in ([(1, longest)], batch))


def mixed_steps(op: ops.Op, model: ServedModel) -> Iterator[tuple[Any, ...]]:
    """A decode, a short prompt, a chunk of a longer one, and padding."""
    for layer in (each for each in model.layers if each.op is op):
        requests = [(1, 2 * layer.block_size + 3), (3, 3), (19, max(layer.block_size + 7, 19)), (0, 0)]
        fitting = [
            (min(tokens, layer.longest_context), min(length, layer.longest_context)) for tokens, length in requests
        ]
        yield layer.step(layer.scratch_caches(7, model.device), fitting)


def trial_of(lowering: Lowering) -> Trial:
    return lowering.trial or (decode_steps if lowering.op in PAGED_ATTENTIONS else samples)


def calls_of(op: ops.Op, trials: Sequence[Trial], model: ServedModel) -> list[ops.Call]:
    """On the model's device, and the same at every start."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        operands = [args for trial in dict.fromkeys(trials) for args in trial(op, model)]
    return [ops.Call(op, args) for args in tree_map_only(Tensor, lambda each: each.to(model.device), operands)]


def typical_calls(op: ops.Op, lowerings: Sequence[Lowering], dtype: torch.dtype, device: str) -> list[ops.Call]:
    """With no model at hand: the op's samples, and the trials of these lowerings for small layers of each kind."""

    def layer(op: ops.Op, heads: int, *widths: int) -> PagedLayer:
        # As under vllm-ascend, a block's keys and values lie side by side.
        caches = tuple(((128, heads, each), (128 * heads * sum(widths), heads * each, each, 1)) for each in widths)
        return PagedLayer(op, dtype, 4, caches, (0.05, True, 0, 0.0), False, 256)

    layers = layer(ops.paged_attention, 2, 128, 128), *(layer(each, 1, 512, 64) for each in PAGED_ATTENTIONS[1:])
    return calls_of(op, [samples, *map(trial_of, lowerings)], ServedModel(dtype, device, ((4, 2, 128),), layers))
