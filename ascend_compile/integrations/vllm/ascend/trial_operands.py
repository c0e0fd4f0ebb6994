"""Make operands for a call of a compiled graph: random, in its layouts, and with NaN in all that it must not read."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile.targets.lowered_calls import Layout, sized
from ascend_compile.targets.npu.kernels.tiling import MAX_DECODE_TOKENS
from ascend_compile.targets.served import Request

# A view of one token may have other strides, and so take another binary.
_TOKENS = (1, 5)
# Triton compiles a kernel again for a pointer of another alignment, up to 16 bytes.
_ALIGNMENT = 16

Operands = dict[str, Any]


def operands_of(op: ops.Op, args: Sequence[Any], longest_query: int | None, most_requests: int) -> Iterator[Operands]:
    """On the host. `on_card` keeps their layouts."""
    described = dict(zip(op.parameters, args, strict=True))
    if described.get("block_table") is None:
        yield from (_with_valid_indices(_random_operands(described, each, blocks=2)) for each in _TOKENS)
        return
    size, pages = sized(described[_caches(described)[0]].shape[1], 0), sized(described["block_table"].shape[1], 1 << 20)
    for requests in _steps(1 if op is ops.partial_latent_attention else longest_query, most_requests, size):
        fitting = [(min(tokens, pages * size), min(length, pages * size)) for tokens, length in requests]
        wanted = sum(tokens for tokens, _ in fitting)
        fitting = _first_tokens(fitting, sized(described["query"].shape[0], wanted))
        operands = _random_operands(described, wanted, blocks=sum(-(-length // size) for _, length in fitting))
        yield _as_a_step(_with_valid_indices(operands), fitting, size, pages)


def on_card(tensor: Tensor, device: Any) -> Tensor:
    memory = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    return memory.to(device).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _steps(longest_query: int | None, most_requests: int, block: int) -> list[list[Request]]:
    """A lone long request is split over cores, and those of the largest batch are not. The last is padding."""
    if longest_query is None or longest_query > MAX_DECODE_TOKENS:
        mixed = [(1, 2 * block + 3), (3, 3), (19, block + 19), *[(1, 2)] * (most_requests - 3), (0, 0)]
        return [mixed] if longest_query else [[(1, 1)], mixed]
    lengths = (1, 7, block, block + 2, *[2] * most_requests)[:most_requests]
    batch = [(longest_query, max(longest_query, each)) for each in lengths]
    return [[(1, 4 * block + 3)], [*batch, (longest_query, 0)]]


def _first_tokens(requests: Sequence[Request], most: int) -> list[Request]:
    """A graph that we have traced ourselves may be for a fixed number of tokens."""
    starts = itertools.accumulate((tokens for tokens, _ in requests), initial=0)
    pairs = zip(starts, requests, strict=False)
    return [(min(tokens, most - start), length) for start, (tokens, length) in pairs if start < most + (not tokens)]


def _caches(operands: Operands) -> list[str]:
    return [name for name in operands if name.endswith("_cache")]


def _random_operands(described: Operands, tokens: int, blocks: int) -> Operands:
    operands = {name: sized(each, tokens) for name, each in described.items()}
    if "slot_mapping" in operands or operands.get("block_table"):
        for name in _caches(operands):
            operands[name] = dataclasses.replace(operands[name], shape=[blocks, *operands[name].shape[1:]])
    if "places" in operands:
        # Tracing does not know that there is a row for each choice.
        choices = operands["weights"].shape[0] * operands["weights"].shape[1]
        for name in ("rows", "places"):
            operands[name] = dataclasses.replace(operands[name], shape=[choices, *operands[name].shape[1:]])
    return {name: _random(name, each) for name, each in operands.items()}


def _random(name: str, layout: Any) -> Any:
    if not isinstance(layout, Layout):
        return [_random(name, each) for each in layout] if isinstance(layout, list) else layout
    offset, dtype = layout.offset % _ALIGNMENT, layout.dtype
    last = sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
    memory = torch.full((offset + max(last + 1, 0),), torch.nan if dtype.is_floating_point else 0, dtype=dtype)
    tensor = memory.as_strided(layout.shape, layout.strides, offset)
    own = tensor[tuple(slice(None if stride else 1) for stride in layout.strides)]
    if name == "logits":
        # Two right routers may break a tie differently.
        own.copy_(torch.rand(own.shape).argsort() / 32 - 4)
    elif "scale" in name and dtype.is_floating_point:
        own.uniform_(0.02, 0.06)
    elif dtype.is_floating_point:
        own.uniform_(-1.5, 1.5)
    elif dtype.itemsize == 1:
        own.random_()
    return tensor


def _with_valid_indices(operands: Operands) -> Operands:
    """Any other tensor of indices holds zeros."""
    if "cos" in operands and operands.get("positions") is not None:
        operands["positions"].random_(len(operands["cos"]))
    if (slots := operands.get("slot_mapping")) is not None and operands.get("block_table") is None:
        blocks, size = operands[_caches(operands)[0]].shape[:2]
        slots.copy_(torch.randperm(blocks * size)[: len(slots)])[2:3] = -1
    if (places := operands.get("places")) is not None:
        held = len(places) // 2 if operands["has_gaps"] else len(places)
        places.copy_(torch.randperm(len(places))).masked_fill_(places >= held, -1)
        operands["rows"][held:] = torch.nan
    if "block_table" in operands and operands["block_table"] is None:
        tokens, dtype = len(operands["query"]), operands["lengths"].dtype
        operands["lengths"], operands["query_starts"] = (
            torch.tensor([tokens], dtype=dtype),
            torch.tensor([0, tokens], dtype=dtype),
        )
    return operands


def _as_a_step(operands: Operands, requests: Sequence[Request], size: int, pages: int) -> Operands:
    caches = [operands[name] for name in _caches(operands)]
    table, free, slots = torch.zeros(len(requests), pages), reversed(range(len(caches[0]))), []
    for row, (tokens, length) in zip(table, requests, strict=True):
        blocks = list(itertools.islice(free, -(-length // size)))
        row[: len(blocks)] = torch.tensor(blocks)
        slots += [blocks[at // size] * size + at % size if length else -1 for at in range(length - tokens, length)]
        for cache in caches if length % size else ():
            cache[blocks[-1], length % size :] = torch.nan
    metadata = {
        "block_table": table,
        "lengths": torch.tensor([length for _, length in requests]),
        "query_starts": torch.tensor([0, *itertools.accumulate(tokens for tokens, _ in requests)]),
        "slot_mapping": torch.tensor([*slots, *[-1] * (len(operands["query"]) - len(slots))]),
    }
    return operands | {name: each.to(operands[name].dtype) for name, each in metadata.items() if name in operands}
