"""Replay the steps whose experts would exchange tokens by all-to-all, which waits for the host and cannot be captured.

They gather their tokens, as vllm-ascend's do on A2. MC2 could take them only with a much larger HCCL_BUFFSIZE.
"""

import inspect
from typing import Any

from vllm_ascend.ascend_forward_context import MoECommType, get_standard_mc2_capacity, select_moe_comm_method

from ascend_compile.integrations.vllm.engine import OURS, Engine
from ascend_compile.integrations.vllm.hooks import Original

# Of all data-parallel ranks. Each rank sorts them all, and has a row for each of their choices.
_MOST_GATHERED_TOKENS = 4096


def choose_an_exchange(ask_vllm_ascend: Original, num_tokens: int, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
    """The tokens are the most of any data-parallel rank, so all ranks choose alike."""
    chosen, engine = ask_vllm_ascend(num_tokens, vllm_config, *args, **kwargs), Engine.of(vllm_config)
    is_replayed = num_tokens in engine.mixed_sizes and engine.contender in (None, OURS)
    return MoECommType.ALLGATHER if chosen == MoECommType.ALLTOALL and is_replayed else chosen


def is_needed(config: Any, tokens: int) -> bool:
    return bool(inspect.unwrap(select_moe_comm_method)(tokens, config) == MoECommType.ALLTOALL)


def most_tokens(config: Any, wanted: int) -> int:
    """Of a step that a graph can hold."""
    if not is_needed(config, wanted):
        return wanted
    parallel = config.parallel_config
    by_mc2 = get_standard_mc2_capacity(parallel.tensor_parallel_size)
    return min(wanted, max(by_mc2, _MOST_GATHERED_TOKENS // parallel.data_parallel_size))


def bytes_of_rows(config: Any, tokens: int) -> int:
    """What a layer holds at once. vLLM has measured its memory with all-to-all, whose rows are this rank's alone."""
    if not is_needed(config, tokens):
        return 0
    layers = config.compilation_config.static_forward_context
    blocks = (layers[name].moe_config for name in config.compilation_config.static_all_moe_layers)
    # The inputs and the results have 16 bits. The two projections between them may be sums in int32.
    widths = (
        each.experts_per_token * (4 * each.hidden_dim + 10 * each.intermediate_size_per_partition) for each in blocks
    )
    return int(config.parallel_config.data_parallel_size * tokens * max(widths, default=0))
