"""QK-norm, RoPE and the write to a paged cache, or to contiguous tensors, in one launch, on the vector cores.

A task is one tile of one token's query heads, or of its key heads with their values. The operands are read where the
projection left them, so nothing is split or copied first. Every tensor has unit stride in its last dimension.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ascend_compile.ops.rotary import INTERLEAVED, NEOX
from ascend_compile.targets.npu.kernels.tiling import head_strides

# With a dozen float32 temporaries of this size, a tile stays well within the 192 KiB of UB on A2 and A3.
_TILE_ELEMENTS = 2048
# Eight float32s fill a 32-byte block of UB.
_MIN_COLUMNS = 16


@triton.jit
def _load_channels(
    start: tl.tensor, count: tl.tensor, HEAD_STRIDE: tl.constexpr, SIZE: tl.constexpr, STEP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    mask = (row < count) & (column < SIZE)
    channels = tl.load(start + (row * HEAD_STRIDE + column * STEP), mask=mask, other=0.0).to(tl.float32)
    if STEP > 1 and SIZE < COLUMNS:
        # As compiled, a strided load leaves stale UB past its last column, which a norm would add up.
        channels = tl.where(column.to(tl.float32) < SIZE * 1.0, channels, 0.0)
    return channels


@triton.jit
def _store_channels(
    start: tl.tensor, values: tl.tensor, count: tl.tensor, HEAD_STRIDE: tl.constexpr, SIZE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.arange(0, values.shape[0])[:, None], tl.arange(0, values.shape[1])[None, :]
    mask = (row < count) & (column < SIZE)
    tl.store(start + (row * HEAD_STRIDE + column * STEP), values.to(start.dtype.element_ty), mask=mask)


@triton.jit
def _load_vector(start: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, COLUMNS)
    return tl.load(start + column * STEP, mask=column < SIZE, other=0.0).to(tl.float32)[None, :]


@triton.jit
def _normed(
    x: tl.tensor, factors: tl.tensor, weight: tl.tensor, bias: tl.tensor, weight_offset: tl.tensor,
    FIRST: tl.constexpr, SIZE: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    x = x * factors * (_load_vector(weight + FIRST, SIZE, STEP, x.shape[1]) + weight_offset)
    if bias is not None:
        x += _load_vector(bias + FIRST, SIZE, STEP, x.shape[1])
    return x


@triton.jit
def _rotate_heads(
    source: tl.tensor, result: tl.tensor, count: tl.tensor, cos: tl.tensor, sin: tl.tensor, weight: tl.tensor,
    bias: tl.tensor, eps: tl.tensor, weight_offset: tl.tensor, SOURCE_STRIDE: tl.constexpr,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, ANGLES_BY_PAIR: tl.constexpr, READ_STEP: tl.constexpr,
    WRITE_STEP: tl.constexpr, ROWS: tl.constexpr, PAIR_COLUMNS: tl.constexpr, PASSED_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A head is held as the first channels of its pairs, their partners, and the channels that RoPE passes."""
    READ_PARTNER: tl.constexpr = 1 if READ_STEP == 2 else PAIRS
    WRITE_PARTNER: tl.constexpr = 1 if WRITE_STEP == 2 else PAIRS
    ANGLE_STEP: tl.constexpr = 1 if ANGLES_BY_PAIR else WRITE_STEP
    PASSED: tl.constexpr = SIZE - 2 * PAIRS
    first = _load_channels(source, count, SOURCE_STRIDE, PAIRS, READ_STEP, ROWS, PAIR_COLUMNS)
    second = _load_channels(source + READ_PARTNER, count, SOURCE_STRIDE, PAIRS, READ_STEP, ROWS, PAIR_COLUMNS)
    if PASSED > 0:
        passed = _load_channels(source + 2 * PAIRS, count, SOURCE_STRIDE, PASSED, 1, ROWS, PASSED_COLUMNS)
    if weight is not None:
        squares = tl.sum(first * first + second * second, 1)
        if PASSED > 0:
            squares += tl.sum(passed * passed, 1)
        factors = (1.0 / tl.sqrt(squares * (1 / SIZE) + eps))[:, None]
        first = _normed(first, factors, weight, bias, weight_offset, 0, PAIRS, READ_STEP)
        second = _normed(second, factors, weight, bias, weight_offset, READ_PARTNER, PAIRS, READ_STEP)
        if PASSED > 0:
            passed = _normed(passed, factors, weight, bias, weight_offset, 2 * PAIRS, PASSED, 1)

    cosines = _load_vector(cos, PAIRS, ANGLE_STEP, PAIR_COLUMNS)
    sines = _load_vector(sin, PAIRS, ANGLE_STEP, PAIR_COLUMNS)
    _store_channels(result, first * cosines - second * sines, count, SIZE, PAIRS, WRITE_STEP)
    if not ANGLES_BY_PAIR:
        cosines = _load_vector(cos + WRITE_PARTNER, PAIRS, WRITE_STEP, PAIR_COLUMNS)
        sines = _load_vector(sin + WRITE_PARTNER, PAIRS, WRITE_STEP, PAIR_COLUMNS)
    _store_channels(result + WRITE_PARTNER, second * cosines + first * sines, count, SIZE, PAIRS, WRITE_STEP)
    if PASSED > 0:
        _store_channels(result + 2 * PAIRS, passed, count, SIZE, PASSED, 1)


@triton.jit(do_not_specialize=["tokens"])
def rope_and_cache(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, key_cache: tl.tensor, value_cache: tl.tensor,
    slot_mapping: tl.tensor, cos: tl.tensor, sin: tl.tensor, positions: tl.tensor, query_norm: tl.tensor,
    key_norm: tl.tensor, query_bias: tl.tensor, key_bias: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    eps: tl.tensor, weight_offset: tl.tensor,
    QUERY_TOKEN_STRIDE: tl.constexpr, QUERY_HEAD_STRIDE: tl.constexpr, KEY_TOKEN_STRIDE: tl.constexpr,
    KEY_HEAD_STRIDE: tl.constexpr, VALUE_TOKEN_STRIDE: tl.constexpr, VALUE_HEAD_STRIDE: tl.constexpr,
    KEY_BLOCK_STRIDE: tl.constexpr, VALUE_BLOCK_STRIDE: tl.constexpr, COS_STRIDE: tl.constexpr,
    SIN_STRIDE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr, PAIRS: tl.constexpr, READ_STEP: tl.constexpr,
    WRITE_STEP: tl.constexpr, ROWS: tl.constexpr, PAIR_COLUMNS: tl.constexpr, PASSED_COLUMNS: tl.constexpr,
    VALUE_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Without a query, keys are cached as they are. Without a slot mapping, a token's slot is its number."""
    BY_PAIR: tl.constexpr = positions is not None
    QUERY_TILES: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    TILES: tl.constexpr = QUERY_TILES + (KV_HEADS + ROWS - 1) // ROWS
    for task in range(tl.program_id(0), tokens * TILES, tl.num_programs(0)):
        token, tile = tl.cast(task // TILES, tl.int64), task % TILES
        angles, slot = token, token.to(tl.int32)
        if positions is not None:
            angles = tl.load(positions + token).to(tl.int64)
        if slot_mapping is not None:
            slot = tl.load(slot_mapping + token).to(tl.int32)
        if query is not None:  # noqa: SIM102 - Triton decides only the outer test as it compiles
            if tile < QUERY_TILES:
                head = tile * ROWS
                queries = query + (token * QUERY_TOKEN_STRIDE + head * QUERY_HEAD_STRIDE)
                _rotate_heads(
                    queries, out + (token * HEADS + head) * SIZE, HEADS - head, cos + angles * COS_STRIDE,
                    sin + angles * SIN_STRIDE, query_norm, query_bias, eps, weight_offset, QUERY_HEAD_STRIDE, SIZE,
                    PAIRS, BY_PAIR, READ_STEP, WRITE_STEP, ROWS, PAIR_COLUMNS, PASSED_COLUMNS,
                )  # fmt: skip
        if (tile >= QUERY_TILES) & (slot >= 0):
            kv_head = (tile - QUERY_TILES) * ROWS
            count, block = KV_HEADS - kv_head, (slot // BLOCK_SIZE).to(tl.int64)
            in_block = slot % BLOCK_SIZE * KV_HEADS + kv_head
            keys = key + (token * KEY_TOKEN_STRIDE + kv_head * KEY_HEAD_STRIDE)
            cached = key_cache + (block * KEY_BLOCK_STRIDE + in_block * SIZE)
            if query is not None:
                _rotate_heads(
                    keys, cached, count, cos + angles * COS_STRIDE, sin + angles * SIN_STRIDE, key_norm, key_bias, eps,
                    weight_offset, KEY_HEAD_STRIDE, SIZE, PAIRS, BY_PAIR, READ_STEP, WRITE_STEP, ROWS, PAIR_COLUMNS,
                    PASSED_COLUMNS,
                )  # fmt: skip
            else:
                fresh = _load_channels(keys, count, KEY_HEAD_STRIDE, SIZE, 1, ROWS, PASSED_COLUMNS)
                _store_channels(cached, fresh, count, SIZE, SIZE, 1)
            values = value + (token * VALUE_TOKEN_STRIDE + kv_head * VALUE_HEAD_STRIDE)
            _store_channels(
                value_cache + (block * VALUE_BLOCK_STRIDE + in_block * VALUE_SIZE),
                _load_channels(values, count, VALUE_HEAD_STRIDE, VALUE_SIZE, 1, ROWS, VALUE_COLUMNS),
                count, VALUE_SIZE, VALUE_SIZE, 1,
            )  # fmt: skip


def _columns(size: int) -> int:
    return int(max(triton.next_power_of_2(size), _MIN_COLUMNS))


def rope_kv_write(
    query: Tensor | None,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor | None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    rope_style: int = NEOX,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    query_bias: Tensor | None = None,
    key_bias: Tensor | None = None,
    eps: float = 0.0,
    weight_offset: float = 0.0,
    positions: Tensor | None = None,
    *,
    vector_cores: int,
) -> Tensor | None:
    """Compute `ops.rope_kv_write`, or without a query `ops.kv_write`. Each block of a cache is contiguous."""
    (tokens, kv_heads, size), value_size = key.shape, value.shape[-1]
    heads, out = (0, None) if query is None else (query.shape[1], query.new_empty(query.shape))
    pairs = 0 if cos is None else cos.shape[-1] // (2 if positions is None else 1)
    rows = min(max(_TILE_ELEMENTS // _columns(max(size, value_size)), 1), triton.next_power_of_2(max(heads, kv_heads)))
    tasks = tokens * (triton.cdiv(heads, rows) + triton.cdiv(kv_heads, rows))
    if not tasks:
        return out
    rope_and_cache[(min(tasks, vector_cores),)](
        *(query, key, value, key_cache, value_cache, slot_mapping, cos, sin, positions),
        *(query_norm, key_norm, query_bias, key_bias, out, tokens, float(eps), float(weight_offset)),
        *((0, 0) if query is None else head_strides(query)),
        *head_strides(key),
        *head_strides(value),
        *(0 if each is None else each.stride(0) for each in (key_cache, value_cache, cos, sin)),
        HEADS=heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        VALUE_SIZE=value_size,
        BLOCK_SIZE=key_cache.shape[1],
        PAIRS=pairs,
        READ_STEP=1 if rope_style == NEOX else 2,
        WRITE_STEP=2 if rope_style == INTERLEAVED else 1,
        ROWS=rows,
        PAIR_COLUMNS=_columns(pairs),
        PASSED_COLUMNS=_columns(size - 2 * pairs),
        VALUE_COLUMNS=_columns(value_size),
    )
    return out


def qkv_rope(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `ops.qkv_rope`. Its key and its value are caches with a block of one slot for each token."""
    keys, values = key.new_empty(key.shape), value.new_empty(value.shape)
    queries = rope_kv_write(query, key, value, keys[:, None], values[:, None], None, *rest, **named)
    assert queries is not None
    return queries, keys, values
