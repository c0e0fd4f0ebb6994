"""Try one attention route on the card, at a model's own shapes: its numbers, then its time against vllm-ascend's."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.config import VllmConfig
from vllm_ascend.compilation.updatable_graph import ContextSource, UpdatableGraph, register_task

from ascend_compile import ops
from ascend_compile.diagnostics.verify_ops import relative_error
from ascend_compile.integrations.vllm.ascend.layers import AscendLayer
from ascend_compile.rewrite.inline import one_step
from ascend_compile.targets.lowering import Lowering
from ascend_compile.targets.npu.lowerings.attention import compressed_causal_mask
from ascend_compile.targets.npu.runtime.device import is_emulated

_SHORT_CONTEXT, _LONG_CONTEXT, _TIMED_REQUESTS, _TIMED_REPLAYS = 256, 16384, 8, 9
_npu: Any = torch_npu.npu

Request = tuple[int, int]
"""Its new tokens and its length."""


def judge(route: Lowering, layers: Sequence[AscendLayer], config: VllmConfig) -> str | None:
    """Why the route must not be used for these layers, if it must not."""
    reason = _wrong_numbers(route, layers, config)
    # An emulated card's times mean nothing, and a wrong result is no rival.
    if reason or is_emulated() or any(layer.platform_fault() for layer in layers):
        return reason
    return _lost_race(route, layers, config)


def describe(layer: AscendLayer) -> str:
    """All that a verdict depends on."""
    caches = [(tuple(each.shape[1:]), each.stride(), each.dtype) for each in map(layer.cache, (0, 1))]
    sinks = layer.op is ops.paged_attention and layer.sinks() is not None
    return repr((layer.module.num_heads, caches, layer.scalars_when(causal=True), sinks))


def timed_sizes(config: VllmConfig) -> tuple[int, list[int]]:
    """The number of requests, and each context."""
    contexts = {min(context, config.model_config.max_model_len) for context in (_SHORT_CONTEXT, _LONG_CONTEXT)}
    return min(_TIMED_REQUESTS, config.scheduler_config.max_num_seqs), sorted(contexts)


def largest_call(layer: AscendLayer, tokens: int) -> ops.Call:
    """For choosing a route. Only the caches have memory."""
    requests = min(tokens, layer.config.scheduler_config.max_num_seqs)
    table = torch.empty(requests, _pages(layer), dtype=torch.int32, device="meta")
    lengths, starts = table.new_empty(requests), table.new_empty(requests + 1)
    return ops.Call(layer.op, _operands(layer, tokens, [layer.cache(0), layer.cache(1)], table, lengths, starts))


def _pages(layer: AscendLayer) -> int:
    return -(-int(layer.config.model_config.max_model_len) // layer.cache(0).shape[1])


def _operands(layer: AscendLayer, tokens: int, caches: list[Tensor], *metadata: Tensor) -> tuple[Any, ...]:
    scale, causal, window, softcap = layer.scalars_when(causal=True)

    def query(like: Tensor) -> Tensor:
        return _random((tokens, layer.module.num_heads, like.shape[-1]), like.dtype, metadata[0].device)

    if layer.op is ops.paged_latent_attention:
        return query(caches[0]), query(caches[1]), *caches, *metadata, scale, causal, window
    return query(caches[0]), *caches, *metadata, layer.sinks(), scale, causal, window, softcap


def _random(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type == "meta":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def _step(layer: AscendLayer, caches: list[Tensor], requests: Sequence[Request]) -> tuple[Any, ...]:
    """Requests take blocks of their own, as far as the caches go."""
    block_size, device = caches[0].shape[1], caches[0].device
    blocks = itertools.cycle(reversed(range(len(caches[0]))))
    table = torch.zeros(len(requests), _pages(layer), dtype=torch.int32)
    for row, (_, length) in zip(table, requests, strict=True):
        used = list(itertools.islice(blocks, -(-length // block_size)))
        row[: len(used)] = torch.tensor(used, dtype=torch.int32)
    lengths = torch.tensor([length for _, length in requests], dtype=torch.int32)
    starts = torch.tensor([0, *itertools.accumulate(tokens for tokens, _ in requests)], dtype=torch.int32)
    return _operands(layer, int(starts[-1]), caches, *(each.to(device) for each in (table, lengths, starts)))


def _wrong_numbers(route: Lowering, layers: Sequence[AscendLayer], config: VllmConfig) -> str | None:
    """A batch and a lone long request take different paths through a kernel that splits requests over cores."""
    for layer in {describe(each): each for each in layers}.values():
        block_size, tokens = layer.cache(0).shape[1], config.uniform_decode_query_len
        longest = max(tokens, min(4 * block_size + 3, config.model_config.max_model_len))
        batch = [(tokens, max(tokens, min(length, longest))) for length in (1, 7, block_size, block_size + 2)] * 2
        caches = [_scratch_like(layer.cache(index), blocks=6) for index in (0, 1)]
        for requests in ([(tokens, longest)], [*batch, (tokens, 0)]):
            args = _step(layer, caches, requests)
            error, allowed = relative_error(layer.op, route.run, args)[1], ops.Call(layer.op, args).tolerance
            if not error <= allowed:
                return (
                    f"gives wrong numbers: its error is {error:.3g} of the largest value, and {allowed:.3g} is allowed"
                )
    return None


def _scratch_like(cache: Tensor, blocks: int) -> Tensor:
    """A few blocks of random numbers, with the cache's strides."""
    memory = _random((blocks * cache.stride(0),), cache.dtype, cache.device)
    return memory.as_strided((blocks, *cache.shape[1:]), cache.stride())


def _lost_race(route: Lowering, layers: Sequence[AscendLayer], config: VllmConfig) -> str | None:
    """Times the attention of all these layers in one replay, on their own caches, which it only reads."""
    (count, contexts), tokens = timed_sizes(config), config.uniform_decode_query_len
    figures, loses = [], False
    for context in contexts:
        requests = [(tokens, context)] * count
        steps = [_step(layer, [layer.cache(0), layer.cache(1)], requests) for layer in layers]
        calls = [ops.Call(layer.op, args) for layer, args in zip(layers, steps, strict=True)]
        with one_step():
            ours, theirs = _interleaved_milliseconds(_our_step(route, calls), _platform_step(calls, requests))
        figures.append(f"{ours:.3f} ms against {theirs:.3f} for {count} requests of {context} positions")
        loses |= ours > theirs
    return f"is slower than vllm-ascend's attention with its host updates: {', and '.join(figures)}" if loses else None


def _our_step(route: Lowering, calls: Sequence[ops.Call]) -> Callable[[], None]:
    graph = _captured(_npu.NPUGraph(), lambda: [route.run(*call.args) for call in calls])
    return lambda: graph.replay()


class _Lengths:
    """What vllm-ascend gives its attention anew at each replay."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests

    def resolve(self, _context: Any = None) -> dict[str, list[int]]:
        return {
            "actual_seq_lengths": list(itertools.accumulate(tokens for tokens, _ in self._requests)),
            "actual_seq_lengths_kv": [length for _, length in self._requests],
        }


def _platform_step(calls: Sequence[ops.Call], requests: Sequence[Request]) -> Callable[[], None]:
    """The operator that vllm-ascend captures, updated by its own machinery."""
    tasks = [_platform_task(call, _Lengths(requests)) for call in calls]
    operator, stream = torch_npu.npu_fused_infer_attention_score.out, _npu.Stream()
    graph = _captured(UpdatableGraph(), lambda: [register_task(operator, *task) for task in tasks])

    def replay_and_update() -> None:
        resolved = graph.resolve_tasks(ContextSource(None))
        stream.wait_stream(_npu.current_stream())
        graph.replay()
        graph.update(stream, resolved)

    # The graph holds its operands weakly.
    replay_and_update.operands = tasks  # type: ignore[attr-defined]
    return replay_and_update


def _platform_task(call: ops.Call, lengths: _Lengths) -> tuple[dict[str, Any], _Lengths]:
    query, window = call["query"], call["window"]
    if call.op is ops.paged_latent_attention:
        keys = values = call["latent_cache"]
        rotary = {"query_rope": call["rotary_query"], "key_rope": call["rotary_cache"].flatten(2)}
    else:
        keys, values, rotary = call["key_cache"], call["value_cache"], {}
    arguments = {
        "query": query,
        "key": keys.flatten(2),
        "value": values.flatten(2),
        **rotary,
        **lengths.resolve(),
        "block_table": call["block_table"],
        "block_size": keys.shape[1],
        "input_layout": "TND",
        "num_heads": query.shape[1],
        "num_key_value_heads": keys.shape[2],
        "scale": call["scale"],
        **({"sparse_mode": 4, "pre_tokens": window - 1, "next_tokens": 0} if window else {"sparse_mode": 3}),
        "atten_mask": compressed_causal_mask(torch.int8, query.device),
    }
    workspace = torch_npu._npu_fused_infer_attention_score_get_max_workspace(**arguments)
    results = [query.new_empty((*query.shape[:2], values.shape[-1])), query.new_empty(1)]
    return {**arguments, "workspace": workspace, "out": results}, lengths


def _captured(graph: Any, step: Callable[[], Any]) -> Any:
    step()
    with _npu.graph(graph):
        step()
    return graph


def _interleaved_milliseconds(*steps: Callable[[], None]) -> list[float]:
    """The median of each, from the host's first call until the card is done."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(_TIMED_REPLAYS):
        for step, taken in zip(steps, times, strict=True):
            _npu.synchronize()
            started = time.perf_counter()
            step()
            _npu.synchronize()
            taken.append(1e3 * (time.perf_counter() - started))
    return list(map(statistics.median, times))
