"""Calls into the two flash-attention packages, which read lengths from the device by a schedule made once a step.

Neither installs without CANN, so these calls are checked against signatures read from their sources and docs.
"""

import importlib
import importlib.util
from typing import Any

import torch
from torch import Tensor

from ascend_compile.targets.npu.vendor import define

FLASH_ATTN_3 = "flash_attn_npu_3"
CANN_OPS = "cann_ops_transformer"
PACKAGE_OF_CHIP = {"A2": FLASH_ATTN_3, "A3": FLASH_ATTN_3, "A5": CANN_OPS}


def is_installed(package: str) -> bool:
    # Importing either one queries the device.
    return importlib.util.find_spec(package) is not None


def _window(causal: bool, window: int) -> tuple[int, int]:
    """How many keys to the left and to the right of a query are seen. -1 is no limit."""
    return (window - 1, 0 if causal else window - 1) if window else (-1, -1)


def _cann_arguments(lengths: Tensor, query_starts: Tensor, causal: bool, window: int) -> dict[str, Any]:
    """What the schedule and the attention must agree on."""
    left, right = _window(causal, window)
    return {
        "cu_seqlens_q": query_starts,
        "seqused_kv": lengths,
        "mask_mode": 4 if window else 3 if causal else 0,
        "win_left": left,
        "win_right": right,
        "layout_q": "TND",
        "layout_kv": "PA_BBND",
        "layout_out": "TND",
    }


def cann_metadata(lengths: Tensor, query_starts: Tensor) -> tuple[Tensor, Tensor]:
    """Copies, since the operator reads past a slice of a longer buffer; and it takes no length of 0."""
    return lengths.int().clamp(min=1), query_starts[: lengths.shape[0] + 1].to(torch.int32, copy=True)


def _schedule_result(
    lengths: Tensor,
    query_starts: Tensor,
    requests: int,
    package: str,
    tokens: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    block_size: int,
    pages: int,
    dtype: torch.dtype,
    causal: bool,
    window: int,
    softcap: bool,
) -> Tensor:
    """`requests` is how many precede the padding, or -1 to read that from the device."""
    return lengths.new_empty(1, dtype=torch.uint8 if package == FLASH_ATTN_3 else torch.int32)


def _schedule(lengths: Tensor, query_starts: Tensor, requests: int, package: str, *sizes: Any) -> Any:
    tokens, heads, kv_heads, head_size, block_size, pages, dtype, causal, window, softcap = sizes
    if package == CANN_OPS:
        arguments = _cann_arguments(*cann_metadata(lengths, query_starts), causal, window)
        return importlib.import_module(f"{CANN_OPS}.ops").flash_attn_metadata(heads, kv_heads, head_size, **arguments)
    if requests < 0:
        requests = max((index + 1 for index, length in enumerate(lengths.tolist()) if length), default=1)
    return importlib.import_module(FLASH_ATTN_3).get_scheduler_metadata(
        batch_size=requests,
        max_seqlen_q=tokens,
        max_seqlen_k=pages * block_size,
        num_heads_q=heads,
        num_heads_kv=kv_heads,
        headdim=head_size,
        cache_seqlens=lengths[:requests].int(),
        qkv_dtype=dtype,
        cu_seqlens_q=query_starts[: requests + 1].int(),
        page_size=block_size,
        causal=causal,
        window_size=_window(causal, window),
        has_softcap=softcap,
        num_splits=0,
    )


def _attention_result(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    schedule: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    package: str,
    scale: float,
    causal: bool,
    window: int,
    softcap: float,
) -> Tensor:
    return query.new_empty(query.shape)


def _attention(query: Tensor, key_cache: Tensor, value_cache: Tensor, *rest: Any) -> Any:
    block_table, lengths, query_starts, schedule, mask, sinks, package, scale, causal, window, softcap = rest
    if package == CANN_OPS:
        return importlib.import_module(f"{CANN_OPS}.ops").flash_attn(
            query,
            key_cache,
            value_cache,
            block_table=block_table,
            metadata=schedule,
            attn_mask=mask,
            sinks=sinks,
            softmax_scale=scale,
            **_cann_arguments(lengths, query_starts, causal, window),
        )[0]
    return importlib.import_module(FLASH_ATTN_3).flash_attn_with_kvcache(
        query,
        key_cache,
        value_cache,
        cache_seqlens=lengths,
        page_table=block_table,
        cu_seqlens_q=query_starts,
        max_seqlen_q=len(query),
        softmax_scale=scale,
        causal=causal,
        window_size=_window(causal, window),
        softcap=softcap,
        scheduler_metadata=schedule,
        num_splits=0,
    )


schedule = define("flash_schedule", _schedule_result, _schedule)
attention = define("flash_attention", _attention_result, _attention)
