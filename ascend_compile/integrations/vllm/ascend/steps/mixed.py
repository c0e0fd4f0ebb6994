"""Replay mixed steps and prefills whole, where vllm-ascend would replay pieces around its attention or nothing.

vLLM has no mode with whole graphs both for decodes and for mixed steps, so its graph managers are given those here.
"""

import itertools
from collections.abc import Collection, Iterable
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

from ascend_compile import foreign
from ascend_compile.emulator.prices import HOST_BOUND_ERROR
from ascend_compile.integrations.vllm.ascend.adapter import MIXED_SIZES
from ascend_compile.integrations.vllm.ascend.steps import gathering
from ascend_compile.integrations.vllm.ascend.steps.estimates import Estimates
from ascend_compile.integrations.vllm.config import left_to_us
from ascend_compile.integrations.vllm.engine import Engine
from ascend_compile.integrations.vllm.hooks import Original

PIECEWISE, FULL = CUDAGraphMode.PIECEWISE, CUDAGraphMode.FULL
# Up to this size a replay also wins where the card is the limit, and padding must then waste little.
_ALWAYS = 512


def sizes(runner: Any, estimates: Estimates, most_tokens: int) -> list[int]:
    """The user's, or ours up to the first that keeps the card busier than the host."""
    config, ranks = runner.vllm_config, runner.parallel_config.tensor_parallel_size
    if "largest size" in left_to_us(config):
        busy = (each for each in MIXED_SIZES if each >= _ALWAYS and estimates.card(each) > estimates.host)
        most_tokens = min(next(busy, most_tokens), most_tokens)
    if (largest := gathering.most_tokens(config, most_tokens)) < most_tokens:
        Engine.of(config).report.note(
            f"Steps of more than {largest} tokens are not replayed, because their experts exchange tokens by "
            "all-to-all, which waits for the host. A larger max_prefill_cudagraph_capture_tokens moves that limit, and "
            "needs a larger HCCL_BUFFSIZE."
        )
    if "sizes" not in left_to_us(config):
        return sorted(
            each for each in config.compilation_config.prefill_cudagraph_capture_token_sizes if each <= largest
        )
    # Sequence parallelism gives each rank as many tokens.
    return sorted({each // ranks * ranks for each in (*MIXED_SIZES, largest) if ranks <= each <= largest})


class Pieces:
    """What one of vLLM's graph managers would capture for mixed steps, and how it would choose among them."""

    def __init__(self, manager: Any) -> None:
        self.manager, self.by_tokens = manager, foreign.read(manager, "_candidates")
        self._to_capture = dict(foreign.read(manager, "_capture_descs"))

    def replace(self, sizes: list[int], lost: Collection[int] = ()) -> None:
        """The steps that would be padded to a lost size keep their pieces."""
        if FULL not in self._to_capture or not sizes:
            return
        by_tokens = {}
        for smaller, size in itertools.pairwise([0, *sizes]):
            whole = [BatchExecutionDescriptor(FULL, size, min(size, self.manager.max_num_reqs))]
            for key in itertools.product(range(smaller + 1, size + 1), [0]):
                by_tokens[key] = self.by_tokens.get(key, []) if size in lost else whole
        graphs = {*self._to_capture[FULL], *itertools.chain(*by_tokens.values())}
        foreign.replace(self.manager, "_candidates", by_tokens)
        foreign.replace(self.manager, "_capture_descs", by_mode(graphs))


def by_mode(graphs: Iterable[BatchExecutionDescriptor]) -> dict[CUDAGraphMode, list[BatchExecutionDescriptor]]:
    """The largest comes first, so that the others fit in its memory. Every rank has the same order."""
    ordered = sorted(set(graphs), key=lambda each: (-each.num_tokens, repr(each)))
    return {mode: found for mode in (PIECEWISE, FULL) if (found := [each for each in ordered if each.cg_mode == mode])}


def advice(runner: Any, estimates: Estimates) -> str | None:
    """For a user who has chosen a mode that launches mixed steps from Python."""
    tokens, mode = min(_ALWAYS, runner.max_num_tokens), runner.compilation_config.cudagraph_mode
    card = estimates.card(tokens)
    is_chosen = mode == CUDAGraphMode.FULL_DECODE_ONLY and not left_to_us(runner.vllm_config)
    if not is_chosen or estimates.host < card or gathering.most_tokens(runner.vllm_config, tokens) < tokens:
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
