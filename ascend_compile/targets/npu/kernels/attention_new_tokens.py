"""What attention does with a decode step's own tokens: QK-norm, RoPE, the write to the cache, and their scores.

No core reads a slot that this launch writes. A task takes those keys and values from the projection instead.
"""

import triton
import triton.language as tl

from ascend_compile.targets.npu.kernels.attention_rows import load_rows


@triton.jit
def _with_partners(
    start: tl.tensor, tokens: tl.tensor, heads: tl.tensor, TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, TILE_TOKENS: tl.constexpr,
    TILE_HEADS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The rows in float32, and the same with each rotated channel's partner in its place, and 0 in the others'."""
    APART: tl.constexpr = 1 if INTERLEAVED else PAIRS
    rows = load_rows(start, tokens, heads, TOKEN_STRIDE, HEAD_STRIDE, 0, SIZE, TILE_TOKENS, TILE_HEADS, ROWS, COLUMNS)
    later = load_rows(
        start + APART, tokens, heads, TOKEN_STRIDE, HEAD_STRIDE, 0, 2 * PAIRS - APART, TILE_TOKENS, TILE_HEADS, ROWS,
        COLUMNS,
    ).to(tl.float32)  # fmt: skip
    earlier = load_rows(
        start - APART, tokens, heads, TOKEN_STRIDE, HEAD_STRIDE, APART, 2 * PAIRS, TILE_TOKENS, TILE_HEADS, ROWS,
        COLUMNS,
    ).to(tl.float32)  # fmt: skip
    if INTERLEAVED:
        is_first = _is_first_of_pair(PAIRS, INTERLEAVED, COLUMNS)
        later, earlier = later * is_first, earlier * (1.0 - is_first)
    return rows.to(tl.float32), later + earlier


@triton.jit
def _is_first_of_pair(PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """As 1 or 0."""
    channel = tl.arange(0, COLUMNS).to(tl.float32)
    if INTERLEAVED:
        is_first = 1.0 - channel + 2.0 * tl.floor(channel * 0.5)
    else:
        is_first = tl.where(channel < PAIRS * 1.0, 1.0, 0.0)
    return is_first[None, :]


@triton.jit
def _load_channels(start: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return load_rows(start, 1, 1, 0, 0, FIRST, END, 1, 1, 1, COLUMNS).to(tl.float32)


@triton.jit
def load_normed(
    start: tl.tensor, tokens: tl.tensor, heads: tl.tensor, weight: tl.tensor, bias: tl.tensor, zero: tl.tensor,
    eps: tl.tensor, weight_offset: tl.tensor, TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, TILE_TOKENS: tl.constexpr,
    TILE_HEADS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the rows and their partners. The compiler refuses a constant negative offset, so `zero` is a variable."""
    rows, partners = _with_partners(
        start,
        tokens,
        heads,
        TOKEN_STRIDE,
        HEAD_STRIDE,
        SIZE,
        PAIRS,
        INTERLEAVED,
        TILE_TOKENS,
        TILE_HEADS,
        ROWS,
        COLUMNS,
    )
    if weight is not None:
        # The floor keeps the rows that pad a tile finite where eps is 0.
        factors = (1.0 / tl.sqrt(tl.sum(rows * rows, 1) * (1 / SIZE) + (eps + 1e-36)))[:, None]
        own, other = _with_partners(weight + zero, 1, 1, 0, 0, SIZE, PAIRS, INTERLEAVED, 1, 1, 1, COLUMNS)
        rows, partners = rows * factors * (own + weight_offset), partners * factors * (other + weight_offset)
        if bias is not None:
            own, other = _with_partners(bias + zero, 1, 1, 0, 0, SIZE, PAIRS, INTERLEAVED, 1, 1, 1, COLUMNS)
            rows, partners = rows + own, partners + other
    return rows, partners


@triton.jit
def rotated(
    rows: tl.tensor, partners: tl.tensor, cos: tl.tensor, sin: tl.tensor, positions: tl.tensor, token: tl.tensor,
    COS_STRIDE: tl.constexpr, SIN_STRIDE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """By one token's angles."""
    COLUMNS: tl.constexpr = rows.shape[1]
    if positions is None:
        cosines = _load_channels(cos + token * COS_STRIDE, 0, 2 * PAIRS, COLUMNS)
        sines = _load_channels(sin + token * SIN_STRIDE, 0, 2 * PAIRS, COLUMNS)
    else:
        position = tl.load(positions + token).to(tl.int64)
        cos, sin = cos + position * COS_STRIDE, sin + position * SIN_STRIDE
        cosines = _load_channels(cos, 0, PAIRS, COLUMNS) + _load_channels(cos - PAIRS, PAIRS, 2 * PAIRS, COLUMNS)
        sines = _load_channels(sin, 0, PAIRS, COLUMNS) + _load_channels(sin - PAIRS, PAIRS, 2 * PAIRS, COLUMNS)
    if 2 * PAIRS < COLUMNS:
        cosines += 1.0 - _is_first_of_pair(2 * PAIRS, False, COLUMNS)
    return rows * cosines + partners * (sines * (1.0 - 2.0 * _is_first_of_pair(PAIRS, INTERLEAVED, COLUMNS)))


@triton.jit
def borrowed_tokens(
    slot_mapping: tl.tensor, tokens: tl.tensor, pages: tl.tensor, cached: tl.tensor, is_needed: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return how many of a request's `cached` keys another request writes in this step, and the end of those tokens.

    vLLM's prefix cache lends a block in the step that fills it. The borrower's new tokens then start the next block.
    """
    starts_a_block = is_needed & (cached > 0) & (cached % BLOCK_SIZE == 0)
    first_slot = tl.load(pages + tl.maximum(cached - 1, 0) // BLOCK_SIZE).to(tl.int32) * BLOCK_SIZE
    count, end = 0, 0
    for token in range(tl.where(starts_a_block & (first_slot >= 0), tokens, 0)):
        slot = tl.load(slot_mapping + token).to(tl.int32)
        is_lent = (slot >= first_slot) & (slot < first_slot + BLOCK_SIZE)
        count, end = count + is_lent.to(tl.int32), tl.where(is_lent, token + 1, end)
    return count, end


@triton.jit
def store_head(start: tl.tensor, head: tl.tensor, SIZE: tl.constexpr) -> None:
    channel = tl.arange(0, head.shape[1])[None, :]
    tl.store(start + channel, head, mask=channel < SIZE)
