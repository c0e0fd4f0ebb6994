"""vLLM verifies drafts at every step, even where no ngram has matched. A GPU hardly notices them, and a CPU does."""

import dataclasses
from typing import Any

from ascend_compile.integrations.vllm.hooks import Original


def may_skip_drafts(config: Any) -> bool:
    """Recurrent layers keep a state for each draft, and only a pipeline's last stage knows what has matched."""
    drafting = config.speculative_config
    is_ngram = drafting is not None and drafting.method.startswith("ngram")
    return is_ngram and not config.model_config.is_hybrid and config.parallel_config.pipeline_parallel_size == 1


def also_without_drafts(query_lengths: Original, config: Any, decode_query_len: int) -> dict[int, int]:
    lengths: dict[int, int] = query_lengths(config, decode_query_len)
    return lengths | {1: config.scheduler_config.max_num_seqs} if may_skip_drafts(config) else lengths


def without_idle_drafts(scheduled: Any, speculator: Any) -> Any:
    """The scheduler then takes them for rejected. A grammar's mask has a row for each draft, so there they stay."""
    drafts, has_matched = scheduled.scheduled_spec_decode_tokens, speculator.scratch.any()
    if scheduled.total_num_scheduled_tokens:
        # This step's search writes only its own requests' rows, and would leave a larger batch's matches behind.
        speculator.scratch.zero_()
    if not drafts or scheduled.has_structured_output_requests or has_matched:
        return scheduled
    tokens = {name: count - len(drafts.get(name, ())) for name, count in scheduled.num_scheduled_tokens.items()}
    return dataclasses.replace(
        scheduled,
        num_scheduled_tokens=tokens,
        total_num_scheduled_tokens=sum(tokens.values()),
        scheduled_spec_decode_tokens={},
    )
