"""A step's attention metadata as it lies on the device, in buffers whose addresses never change."""

import bisect
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context, is_forward_context_available

from ascend_compile.foreign import read
from ascend_compile.integrations.vllm.engine import Engine
from ascend_compile.integrations.vllm.hooks import Original

ATTRIBUTE = "ascend_compile_step"
"""Of vllm-ascend's metadata, whose own fields are the host's lengths or padded copies."""


@dataclass(frozen=True)
class DeviceMetadata:
    lengths: Tensor
    query_starts: Tensor
    block_table: Any
    """None for an encoder's layers."""
    positions: Tensor
    padded_tokens: int
    longest_query: int
    real_requests: int
    """Those that precede the padding."""

    @classmethod
    def of(cls, common: Any) -> "DeviceMetadata":
        """From the metadata that vllm-ascend's runner gives to each of its builders."""
        lengths, table, tokens = (
            read(common, name) for name in ("seq_lens", "block_table_tensor", "num_actual_tokens")
        )
        # In a full batch, the request that owns the padding tokens has no length and no row in the table.
        requests = min(read(common, "num_reqs"), len(lengths), len(lengths if table is None else table))
        ends = read(common, "query_start_loc_cpu")[1 : requests + 1].tolist()
        return cls(
            lengths=lengths[:requests],
            query_starts=read(common, "query_start_loc")[: requests + 1],
            block_table=table if table is None else table[:requests],
            positions=read(common, "positions"),
            padded_tokens=max(read(common, "num_input_tokens"), tokens, *ends[-1:]),
            longest_query=read(common, "max_query_len"),
            real_requests=min(requests, 1 + bisect.bisect_left(ends, tokens)),
        )


def of_this_step() -> DeviceMetadata | None:
    """None if the step has no metadata, or none from a builder that we know."""
    by_layer = get_forward_context().attn_metadata if is_forward_context_available() else None
    layers = (by_layer[0] if isinstance(by_layer, list) else by_layer) or {}
    return next((vars(each)[ATTRIBUTE] for each in layers.values() if hasattr(each, ATTRIBUTE)), None)


def build_and_keep(
    build: Original, builder: Any, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **kwargs: Any
) -> Any:
    built = build(builder, common_prefix_len, common_attn_metadata, *args, **kwargs)
    setattr(built, ATTRIBUTE, step := DeviceMetadata.of(common_attn_metadata))
    Engine.of(read(builder, "vllm_config")).schedules.real_requests = step.real_requests
    return built
