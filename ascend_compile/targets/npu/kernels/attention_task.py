"""The arithmetic of paged attention: one tile of query rows against a run of keys, with an online softmax.

For MLA, the keys are the latents, which are also the values and are read once. A second, rotary part of the query and
of the keys adds to the scores.
"""

import triton
import triton.language as tl

from ascend_compile.targets.npu.kernels.attention_new_tokens import borrowed_tokens, load_normed, rotated, store_head
from ascend_compile.targets.npu.kernels.attention_rows import load_rows, load_sinks, store_rows, tokens_and_heads
from ascend_compile.targets.npu.kernels.tiling import MAX_TILE_SIZE

# A running maximum starts far above a masked score, so that a row with no visible key yet gives every key weight 0.
NO_MAXIMUM = tl.constexpr(-1e30)
MASKED = tl.constexpr(-1e32)
MAX_SUMS = tl.constexpr(MAX_TILE_SIZE)


@triton.jit
def _scaled(scores: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP > 0:  # noqa: SIM108 - the comment belongs to one branch
        # This is SOFTCAP * tanh(scaled scores / SOFTCAP). Triton has no tanh that every backend knows.
        scores = SOFTCAP - 2 * SOFTCAP / (tl.exp(scores * (scale * (2 / SOFTCAP))) + 1.0)
    else:
        scores = scores * scale
    return scores


@triton.jit
def _masked(
    scores: tl.tensor, count: tl.tensor, own_column: tl.tensor, CAUSAL: tl.constexpr, WINDOW: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each row sees some of the first `count` columns, by where its own key lies. One token sees them all.

    The compiler narrows the matmul to the keys that were loaded. The other columns hold what the cube unit's last
    kernel left, which may be NaN, so only a select can mask them. There is one, since each takes much of UB.
    """
    column, last = tl.arange(0, scores.shape[1]).to(tl.float32)[None, :], (count - 1).to(tl.float32)
    if TILE_TOKENS == 1 or (not CAUSAL and WINDOW == 0):
        is_visible = column <= last
    else:
        lasts = tl.minimum(own_column if CAUSAL else own_column + (WINDOW - 1), last)
        if WINDOW > 0:
            firsts = own_column - (WINDOW - 1)
            is_visible = tl.abs(column - ((firsts + lasts) * 0.5)[:, None]) - ((lasts - firsts) * 0.5)[:, None] <= 0.0
        else:
            is_visible = column - lasts[:, None] <= 0.0
    return tl.where(is_visible, scores, MASKED)


@triton.jit
def _load_slots(
    start: tl.tensor, count: tl.tensor, SLOT_STRIDE: tl.constexpr, SIZE: tl.constexpr, SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    slot, channel = tl.arange(0, SLOTS)[:, None], tl.arange(0, COLUMNS)[None, :]
    mask = slot < count
    if SIZE < COLUMNS:
        mask = mask & (channel < SIZE)
    return tl.load(start + (slot * SLOT_STRIDE + channel), mask=mask, other=0.0)


@triton.jit
def _store_result(
    start: tl.tensor, partials: tl.tensor, result: tl.tensor, tokens: tl.tensor, heads: tl.tensor,
    is_whole: tl.tensor, part: tl.tensor, FIRST: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    COLUMNS: tl.constexpr, TILE_TOKENS: tl.constexpr, TILE_HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """`result` has the channels from `FIRST` on."""
    if partials is None:  # noqa: SIM114 - Triton decides only this test as it compiles
        store_rows(start + FIRST, result, tokens, heads, SIZE - FIRST, HEADS, SIZE, TILE_TOKENS, TILE_HEADS)
    elif is_whole:
        store_rows(start + FIRST, result, tokens, heads, SIZE - FIRST, HEADS, SIZE, TILE_TOKENS, TILE_HEADS)
    else:
        row, channel = tl.arange(0, result.shape[0])[:, None], tl.arange(0, result.shape[1])[None, :]
        tl.store(partials + (part * COLUMNS + FIRST) + (row * COLUMNS + channel), result)


@triton.jit
def attend_task(
    query: tl.tensor, key_cache: tl.tensor, value_cache: tl.tensor, pages: tl.tensor, sinks: tl.tensor,
    rotary_query: tl.tensor, rotary_cache: tl.tensor, out: tl.tensor, out_log_sums: tl.tensor, partials: tl.tensor,
    log_sums: tl.tensor, blocks: tl.tensor, scale: tl.tensor, all_tokens: tl.tensor,
    new_keys: tl.tensor, new_values: tl.tensor, slot_mapping: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    positions: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, query_bias: tl.tensor, key_bias: tl.tensor,
    eps: tl.tensor, weight_offset: tl.tensor, written_keys: tl.tensor, written_values: tl.tensor,
    earlier_tokens: tl.tensor, token: tl.tensor, tokens: tl.tensor, head: tl.tensor, heads: tl.tensor,
    position: tl.tensor, first_key: tl.tensor, end_key: tl.tensor, is_first: tl.tensor, is_last: tl.tensor,
    part: tl.tensor,
    QUERY_TOKEN_STRIDE: tl.constexpr, QUERY_HEAD_STRIDE: tl.constexpr,
    KEY_BLOCK_STRIDE: tl.constexpr, KEY_SLOT_STRIDE: tl.constexpr, KEY_HEAD_STRIDE: tl.constexpr,
    VALUE_BLOCK_STRIDE: tl.constexpr, VALUE_SLOT_STRIDE: tl.constexpr, VALUE_HEAD_STRIDE: tl.constexpr,
    ROTARY_TOKEN_STRIDE: tl.constexpr, ROTARY_HEAD_STRIDE: tl.constexpr,
    ROTARY_BLOCK_STRIDE: tl.constexpr, ROTARY_SLOT_STRIDE: tl.constexpr, ROTARY_SIZE: tl.constexpr,
    NEW_KEY_TOKEN_STRIDE: tl.constexpr, NEW_KEY_HEAD_STRIDE: tl.constexpr, NEW_VALUE_TOKEN_STRIDE: tl.constexpr,
    NEW_VALUE_HEAD_STRIDE: tl.constexpr, COS_STRIDE: tl.constexpr, SIN_STRIDE: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_KEYS: tl.constexpr, SLOTS: tl.constexpr, KEY_COLUMNS: tl.constexpr,
    VALUE_COLUMNS: tl.constexpr, TILE_TOKENS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Attend `heads` heads of `tokens` tokens, the first at `position`, to the keys from `first_key` up to `end_key`.

    Unless those are both the task's first keys and its last, the result goes to the rows of `partials` from `part` on.
    With `new_keys`, the part that has the last keys also attends to the step's own, and caches those of its tokens.
    """
    # UB has room for the sums of MLA's widest tile only if each step updates them in two halves of the channels.
    HALF: tl.constexpr = VALUE_COLUMNS // 2 if ROTARY_SIZE > 0 and ROWS * VALUE_COLUMNS > MAX_SUMS else 0
    row = tl.arange(0, ROWS)
    row_token, row_head = tokens_and_heads(ROWS, TILE_TOKENS, TILE_HEADS)
    keys_of_head = key_cache + (head // GROUP).to(tl.int64) * KEY_HEAD_STRIDE
    values_of_head = value_cache + (head // GROUP).to(tl.int64) * VALUE_HEAD_STRIDE

    query += token * QUERY_TOKEN_STRIDE + head * QUERY_HEAD_STRIDE
    if new_keys is None:
        queries = load_rows(
            query, tokens, heads, QUERY_TOKEN_STRIDE, QUERY_HEAD_STRIDE, 0, KEY_SIZE, TILE_TOKENS, TILE_HEADS, ROWS,
            KEY_COLUMNS - HALF,
        )  # fmt: skip
    else:
        zero = head // HEADS
        normed, partners = load_normed(
            query, tokens, heads, query_norm, query_bias, zero, eps, weight_offset, QUERY_TOKEN_STRIDE,
            QUERY_HEAD_STRIDE, KEY_SIZE, PAIRS, INTERLEAVED, TILE_TOKENS, TILE_HEADS, ROWS, KEY_COLUMNS,
        )  # fmt: skip
        turned = rotated(normed, partners, cos, sin, positions, token, COS_STRIDE, SIN_STRIDE, PAIRS, INTERLEAVED)
        if TILE_TOKENS > 1:
            for later in range(token + 1, token + tokens):
                its = rotated(normed, partners, cos, sin, positions, later, COS_STRIDE, SIN_STRIDE, PAIRS, INTERLEAVED)
                turned = tl.where(
                    (row_token + token.to(tl.float32))[:, None] == tl.cast(later, tl.float32), its, turned
                )
        queries = turned.to(query.dtype.element_ty)
        cached = position - earlier_tokens
        borrowed, lent_end = borrowed_tokens(slot_mapping, all_tokens, pages, cached, end_key >= cached, BLOCK_SIZE)
        end_key = tl.minimum(end_key, cached - borrowed)
        end_key = tl.where(first_key < end_key, end_key, 0)
    if HALF:
        upper_queries = load_rows(
            query + HALF, tokens, heads, QUERY_TOKEN_STRIDE, QUERY_HEAD_STRIDE, 0, KEY_SIZE - HALF, TILE_TOKENS,
            TILE_HEADS, ROWS, HALF,
        )  # fmt: skip
        upper_weighted = tl.full([ROWS, HALF], 0.0, tl.float32)
    if rotary_query is not None:
        rotary_queries = load_rows(
            rotary_query + (token * ROTARY_TOKEN_STRIDE + head * ROTARY_HEAD_STRIDE), tokens, heads,
            ROTARY_TOKEN_STRIDE, ROTARY_HEAD_STRIDE, 0, ROTARY_SIZE, TILE_TOKENS, TILE_HEADS, ROWS, ROTARY_SIZE,
        )  # fmt: skip
    # The softmax starts from one key with no value. That is the sink, or else a key that any other outweighs.
    maximum = tl.full([ROWS], NO_MAXIMUM, tl.float32)
    total = tl.full([ROWS], 1.0, tl.float32)
    weighted = tl.full([ROWS, VALUE_COLUMNS - HALF], 0.0, tl.float32)
    if sinks is not None:
        maximum = tl.maximum(
            maximum, tl.where(is_first, load_sinks(sinks + head, heads, row_head, TILE_TOKENS), MASKED)
        )

    for tile in range(first_key // TILE_KEYS, (end_key + (TILE_KEYS - 1)) // TILE_KEYS):
        # Only slots that this task can see are read, since a weight of 0 would not cancel a NaN.
        start = tile * TILE_KEYS
        count = tl.minimum(end_key - start, TILE_KEYS)
        if WINDOW > 0:
            skipped = tl.maximum(first_key - start, 0)
            start, count = start + skipped, count - skipped
        # A padding request with a stale length reads table entries that may name no block.
        block = tl.minimum(tl.maximum(tl.load(pages + start // BLOCK_SIZE).to(tl.int32), 0), blocks - 1)
        block, in_block = block.to(tl.int64), start % BLOCK_SIZE
        key_start = keys_of_head + (block * KEY_BLOCK_STRIDE + in_block * KEY_SLOT_STRIDE)
        keys = _load_slots(key_start, count, KEY_SLOT_STRIDE, KEY_SIZE, SLOTS, KEY_COLUMNS - HALF)
        if rotary_query is None:
            value_start = values_of_head + (block * VALUE_BLOCK_STRIDE + in_block * VALUE_SLOT_STRIDE)
            values = _load_slots(value_start, count, VALUE_SLOT_STRIDE, VALUE_SIZE, SLOTS, VALUE_COLUMNS)
            scores = tl.dot(queries, tl.trans(keys))
        else:
            rotary_start = rotary_cache + (block * ROTARY_BLOCK_STRIDE + in_block * ROTARY_SLOT_STRIDE)
            rotary_keys = _load_slots(rotary_start, count, ROTARY_SLOT_STRIDE, ROTARY_SIZE, SLOTS, ROTARY_SIZE)
            values = keys
            scores = tl.dot(queries, tl.trans(keys)) + tl.dot(rotary_queries, tl.trans(rotary_keys))
            if HALF:
                upper_keys = _load_slots(key_start + HALF, count, KEY_SLOT_STRIDE, KEY_SIZE - HALF, SLOTS, HALF)
                scores += tl.dot(upper_queries, tl.trans(upper_keys))

        own_column = row_token + (position - start).to(tl.float32)
        scores = _masked(_scaled(scores, scale, SOFTCAP), count, own_column, CAUSAL, WINDOW, TILE_TOKENS)
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights = tl.exp(scores - new_maximum[:, None])
        rescale = tl.exp(maximum - new_maximum)
        total = total * rescale + tl.sum(weights, 1)
        weighted = weighted * rescale[:, None] + tl.dot(weights.to(values.dtype), values)
        if HALF:
            upper_weighted = upper_weighted * rescale[:, None] + tl.dot(weights.to(values.dtype), upper_keys)
        maximum = new_maximum

    if new_keys is not None:
        # Each key is counted from the tile's first token. There are few, so the vector unit scores them one by one.
        first = -earlier_tokens - borrowed
        for index in range(first, tl.where(is_last, tokens, first)):
            source = tl.where(index < -earlier_tokens, lent_end + earlier_tokens, token) + index
            key, key_partners = load_normed(
                new_keys + (source * NEW_KEY_TOKEN_STRIDE + head // GROUP * NEW_KEY_HEAD_STRIDE), 1, 1, key_norm,
                key_bias, zero, eps, weight_offset, 0, 0, KEY_SIZE, PAIRS, INTERLEAVED, 1, 1, 1, KEY_COLUMNS,
            )  # fmt: skip
            key = rotated(key, key_partners, cos, sin, positions, source, COS_STRIDE, SIN_STRIDE, PAIRS, INTERLEAVED)
            key = key.to(query.dtype.element_ty)
            value = new_values + (source * NEW_VALUE_TOKEN_STRIDE + head // GROUP * NEW_VALUE_HEAD_STRIDE)
            value = load_rows(value, 1, 1, 0, 0, 0, VALUE_SIZE, 1, 1, 1, VALUE_COLUMNS)
            slot = tl.load(slot_mapping + source).to(tl.int32)
            if (slot >= 0) & (index >= 0) & (head % GROUP == 0):
                its_block, place, kv_head = (slot // BLOCK_SIZE).to(tl.int64), slot % BLOCK_SIZE, head // GROUP
                key_place = its_block * KEY_BLOCK_STRIDE + (place * KEY_SLOT_STRIDE + kv_head * KEY_HEAD_STRIDE)
                value_place = its_block * VALUE_BLOCK_STRIDE + (place * VALUE_SLOT_STRIDE + kv_head * VALUE_HEAD_STRIDE)
                store_head(written_keys + key_place, key, KEY_SIZE)
                store_head(written_values + value_place, value, VALUE_SIZE)
            score = _scaled(tl.sum(queries.to(tl.float32) * key.to(tl.float32), 1), scale, SOFTCAP)
            behind = row_token - tl.cast(index, tl.float32)
            if TILE_TOKENS > 1:
                score = tl.where(behind >= 0.0, score, MASKED)
            if WINDOW > 0:
                score = tl.where(behind < WINDOW * 1.0, score, MASKED)
            greater = tl.maximum(maximum, score)
            weight, kept = tl.exp(score - greater), tl.exp(maximum - greater)
            total, maximum = total * kept + weight, greater
            weighted = weighted * kept[:, None] + weight[:, None] * value.to(tl.float32)

    first_row, is_whole = token * HEADS + head, True if partials is None else is_first & is_last
    _store_result(
        out + first_row * VALUE_SIZE, partials, weighted / total[:, None], tokens, heads, is_whole, part, 0, HEADS,
        VALUE_SIZE, VALUE_COLUMNS, TILE_TOKENS, TILE_HEADS,
    )  # fmt: skip
    if HALF:
        _store_result(
            out + first_row * VALUE_SIZE, partials, upper_weighted / total[:, None], tokens, heads, is_whole, part,
            HALF, HEADS, VALUE_SIZE, VALUE_COLUMNS, TILE_TOKENS, TILE_HEADS,
        )  # fmt: skip
    if partials is not None:  # noqa: SIM102 - Triton decides only the outer test as it compiles
        if not is_whole:
            tl.store(log_sums + part + row, maximum + tl.log(total))
    if out_log_sums is not None:  # noqa: SIM102
        if is_whole:
            tl.store(out_log_sums + first_row + row, maximum + tl.log(total), mask=row < heads)
