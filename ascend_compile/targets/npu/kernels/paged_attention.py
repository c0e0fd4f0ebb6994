"""Launch paged attention for Ascend, with lengths and block tables read on the device.

Limits:
- The query and both caches are all bfloat16 or all float16, with unit stride along the head.
- Head sizes are multiples of 16 from 64 to 256, and the block size is a multiple of 16.
- For MLA there is one KV head, with latents of up to 512 channels and a rotary part of 16, 32 or 64.
- The block table, lengths and query starts are int32 or int64. They and the sinks have unit stride in their last
  dimension.
- The caches may have any size. The query, the result and the block table each span fewer than 2^31 elements.
"""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ascend_compile.ops.rotary import INTERLEAVED
from ascend_compile.targets.npu.kernels.flash_decoding import RECORD_SIZE, attend_tiles, merge_splits
from ascend_compile.targets.npu.kernels.tiling import MIN_SLOTS, Tile, head_strides, plan


class Prolog(NamedTuple):
    """The operands that `ops.decode_attention` has beside those of attention."""

    key: Tensor
    value: Tensor
    slot_mapping: Tensor
    cos: Tensor
    sin: Tensor
    rope_style: int
    query_norm: Tensor | None
    key_norm: Tensor | None
    query_bias: Tensor | None
    key_bias: Tensor | None
    eps: float
    weight_offset: float
    positions: Tensor | None


def _prolog_arguments(prolog: Prolog | None) -> dict[str, Any]:
    operands = ["new_keys", "new_values", *(name for name in Prolog._fields[2:] if name != "rope_style")]
    layout = ["NEW_KEY_TOKEN_STRIDE", "NEW_KEY_HEAD_STRIDE", "NEW_VALUE_TOKEN_STRIDE", "NEW_VALUE_HEAD_STRIDE"]
    layout += ["COS_STRIDE", "SIN_STRIDE", "PAIRS", "INTERLEAVED"]
    if prolog is None:
        return dict.fromkeys(operands) | dict.fromkeys(layout, 0)
    key, value, _, cos, sin, rope_style, *_, positions = prolog
    given = prolog._asdict() | {"new_keys": key, "new_values": value}
    pairs = cos.shape[-1] // (2 if positions is None else 1)
    sizes = *head_strides(key), *head_strides(value), cos.stride(0), sin.stride(0), pairs, rope_style == INTERLEAVED
    return {name: given[name] for name in operands} | dict(zip(layout, sizes, strict=True))


def _rotary_layout(rotary: tuple[Tensor, Tensor] | None) -> dict[str, int]:
    names = ("ROTARY_TOKEN_STRIDE", "ROTARY_HEAD_STRIDE", "ROTARY_BLOCK_STRIDE", "ROTARY_SLOT_STRIDE", "ROTARY_SIZE")
    if rotary is None:
        return dict.fromkeys(names, 0)
    query, cache = rotary
    return dict(zip(names, (*head_strides(query), *cache.stride()[:2], cache.shape[-1]), strict=True))


def attend(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    sinks: Tensor | None,
    scale: float,
    causal: bool,
    window: int,
    softcap: float,
    longest_query: int | None = None,
    *,
    cores: int,
    vector_cores: int,
    shares_rows: bool = True,
    rotary: tuple[Tensor, Tensor] | None = None,
    out_log_sums: Tensor | None = None,
    prolog: Prolog | None = None,
) -> Tensor:
    """Compute `ops.paged_attention` in one launch, or in two where a long request may be split over cores.

    What is allocated and launched depends on shapes only, so a captured call replays with any lengths. Tokens that
    no request owns get zeros, as do those of a request with more tokens than its length. `longest_query`, the most
    tokens that a request will have, only chooses the tiles.

    With `rotary`, the rotary parts of the query and of the cache, this is `ops.paged_latent_attention`.
    Where each token is a request, `out_log_sums`, float32 [token, head], receives each real row's log-sum-exp.
    With `prolog`, this is `ops.decode_attention`.
    """
    tokens, heads, key_size = query.shape
    blocks, block_size, kv_heads, value_size = value_cache.shape
    requests, group, max_length = lengths.shape[0], heads // kv_heads, block_table.shape[1] * block_size
    out = query.new_empty((tokens, heads, value_size))
    if tokens == 0:
        return out

    shapes = query.shape, value_cache.shape, block_table.shape
    narrow, wide, tile_heads, tile_keys, split = plan(*shapes, window, longest_query, cores, shares_rows)
    wide = wide or Tile(0, 0)
    value_columns = triton.next_power_of_2(value_size)
    partials = log_sums = records = None
    if split:
        # Of each kind, a core shares at most two tasks with other cores: its first and its last.
        rows = 2 * cores * (narrow.rows + wide.rows)
        partials = query.new_empty((rows, value_columns), dtype=torch.float32)
        log_sums = query.new_empty((rows,), dtype=torch.float32)
        records = query.new_empty((2 * cores, RECORD_SIZE.value), dtype=torch.int32)
    output_layout = {
        "HEADS": heads,
        "VALUE_SIZE": value_size,
        "TILE_HEADS": tile_heads,
        "VALUE_COLUMNS": value_columns,
        "TILE_TOKENS": narrow.tokens,
        "ROWS": narrow.rows,
        "WIDE_TOKENS": wide.tokens,
        "WIDE_ROWS": wide.rows,
    }
    rotary_query, rotary_cache = rotary or (None, None)
    attend_tiles[(cores,)](
        query,
        key_cache,
        value_cache,
        block_table,
        lengths,
        query_starts,
        sinks,
        rotary_query,
        rotary_cache,
        out,
        out_log_sums,
        partials,
        log_sums,
        records,
        tokens,
        requests,
        blocks,
        max_length,
        block_table.stride(0),
        float(scale),
        QUERY_TOKEN_STRIDE=head_strides(query)[0],
        QUERY_HEAD_STRIDE=query.stride(1),
        KEY_BLOCK_STRIDE=key_cache.stride(0),
        KEY_SLOT_STRIDE=key_cache.stride(1),
        KEY_HEAD_STRIDE=key_cache.stride(2),
        VALUE_BLOCK_STRIDE=value_cache.stride(0),
        VALUE_SLOT_STRIDE=value_cache.stride(1),
        VALUE_HEAD_STRIDE=value_cache.stride(2),
        **_rotary_layout(rotary),
        **_prolog_arguments(prolog),
        # The kernel reads no slot that it writes. Under one name the compiler would order the two, and stall the loads.
        written_keys=prolog and key_cache,
        written_values=prolog and value_cache,
        GROUP=group,
        KEY_SIZE=key_size,
        BLOCK_SIZE=block_size,
        CAUSAL=causal,
        WINDOW=window,
        SOFTCAP=float(softcap),
        TILE_KEYS=tile_keys,
        SLOTS=max(tile_keys, MIN_SLOTS),
        KEY_COLUMNS=triton.next_power_of_2(key_size),
        **output_layout,
    )
    if split:
        merge_splits[(vector_cores,)](partials, log_sums, records, out, out_log_sums, cores, **output_layout)
    return out
