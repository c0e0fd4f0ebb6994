"""Replay mixed steps and prefills whole, where vllm-ascend would replay pieces around its attention or nothing.

vLLM has no mode with whole graphs both for decodes and for mixed steps, so its graph managers are given those here.
"""

import itertools
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm_ascend.ascend_forward_context import MoECommType, get_standard_mc2_capacity, select_moe_comm_method

from ascend_compile import foreign
from ascend_compile.emulator.prices import HOST_BOUND_ERROR
from ascend_compile.integrations.vllm.ascend.steps.estimates import Estimates
from ascend_compile.integrations.vllm.config import left_to_us
from ascend_compile.integrations.vllm.engine import Engine
from ascend_compile.integrations.vllm.hooks import Original

# Up to this size a replay also wins where the card is the limit, and padding must then waste little.
_ALWAYS = 512
_SIZES = (*range(32, 577, 32), 640, 768, 896, 1024, 1280, 1536, 2048)


def sizes(runner: Any, estimates: Estimates, most_tokens: int) -> list[int]:
    """The user's, or ours up to the first that keeps the card busier than the host."""
    config, ranks = runner.vllm_config, runner.parallel_config.tensor_parallel_size
    if "sizes" not in left_to_us(config):
        wanted = config.compilation_config.prefill_cudagraph_capture_token_sizes
        return sorted(each for each in wanted if each <= most_tokens and not _waits_for_the_host(config, each))
    busy = next((each for each in _SIZES if each >= _ALWAYS and estimates.card(each) > estimates.host), _SIZES[-1])
    largest = min(busy, most_tokens) if "largest size" in left_to_us(config) else most_tokens
    if _waits_for_the_host(config, largest):
        largest = get_standard_mc2_capacity(ranks)
        Engine.of(config).report.note(
            f"Steps of more than {largest} tokens are not replayed, because their experts exchange tokens by "
            "all-to-all, which waits for the host. A larger max_prefill_cudagraph_capture_tokens moves that limit, and "
            "needs a larger HCCL_BUFFSIZE."
        )
    # Sequence parallelism gives each rank as many tokens.
    return sorted({each // ranks * ranks for each in (*_SIZES, largest) if ranks <= each <= largest})


def _waits_for_the_host(config: Any, tokens: int) -> bool:
    return select_moe_comm_method(tokens, config) == MoECommType.ALLTOALL


def replace_pieces(manager: Any, sizes: list[int]) -> None:
    to_capture, full = foreign.read(manager, "_capture_descs"), CUDAGraphMode.FULL
    if to_capture.pop(CUDAGraphMode.PIECEWISE, None) is None:
        return
    graphs = [BatchExecutionDescriptor(full, each, min(each, manager.max_num_reqs)) for each in sizes]
    # The largest comes first, so that the others fit in its memory.
    to_capture[full] = sorted([*to_capture.get(full, ()), *graphs], key=lambda each: -each.num_tokens)
    spans = zip(graphs, itertools.pairwise([0, *sizes]), strict=True)
    by_tokens = {(tokens + 1, 0): [each] for each, span in spans for tokens in range(*span)}
    foreign.replace(manager, "_candidates", by_tokens)


def advice(runner: Any, estimates: Estimates) -> str | None:
    """For a user who has chosen a mode that launches mixed steps from Python."""
    tokens, mode = min(_ALWAYS, runner.max_num_tokens), runner.compilation_config.cudagraph_mode
    card = estimates.card(tokens)
    if mode != CUDAGraphMode.FULL_DECODE_ONLY or estimates.host < card or _waits_for_the_host(runner.vllm_config, 1):
        return None
    return (
        f"cudagraph_mode is {mode.name}, so a step with a prompt is launched from Python. Without that setting it is "
        f"one replay: with {tokens} tokens, about {card / 1000:.0f} ms in place of {estimates.host / 1000:.0f} "
        f"(modelled, +-{HOST_BOUND_ERROR:.0%})."
    )


def build_for_a_prompt(build_for_decodes: Original, builder: Any, common_attn_metadata: Any, **kwargs: Any) -> Any:
    if common_attn_metadata.max_query_len <= foreign.read(builder, "reorder_batch_threshold"):
        return build_for_decodes(builder, common_attn_metadata, **kwargs)
    return builder.build(0, common_attn_metadata, **kwargs)
