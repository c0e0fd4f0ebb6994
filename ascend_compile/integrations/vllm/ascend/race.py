"""Time one attention route on the card against vllm-ascend's attention, on a model's own layers."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_npu
from vllm.config import VllmConfig
from vllm_ascend.compilation.updatable_graph import ContextSource, UpdatableGraph, register_task

from ascend_compile import ops
from ascend_compile.integrations.vllm.ascend.layers import AscendLayer
from ascend_compile.rewrite.inline import one_step
from ascend_compile.targets.lowering import Lowering
from ascend_compile.targets.npu.lowerings.attention import compressed_causal_mask
from ascend_compile.targets.served import Request

_SHORT_CONTEXT, _LONG_CONTEXT, _TIMED_REQUESTS, _TIMED_REPLAYS = 256, 16384, 8, 9
_npu: Any = torch_npu.npu


def timed_sizes(config: VllmConfig) -> tuple[int, list[int]]:
    """The number of requests, and each context."""
    contexts = {min(context, config.model_config.max_model_len) for context in (_SHORT_CONTEXT, _LONG_CONTEXT)}
    return min(_TIMED_REQUESTS, config.scheduler_config.max_num_seqs), sorted(contexts)


def lost_race(route: Lowering, layers: Sequence[AscendLayer], config: VllmConfig) -> str | None:
    """Times the attention of all these layers in one replay, on their own caches, which it only reads."""
    (count, contexts), tokens = timed_sizes(config), config.uniform_decode_query_len
    figures, loses = [], False
    for context in contexts:
        requests = [(tokens, context)] * count
        steps = [layer.kind().step([layer.cache(0), layer.cache(1)], requests) for layer in layers]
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
