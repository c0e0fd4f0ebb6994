"""The Triton kernels of paged attention: flash-decoding, with a stream-K schedule that is made on the device.

A task is one tile of a request's tokens and of one KV head's query heads. Its rows hold TILE_HEADS heads of each
token in turn, and it takes one step for each tile of keys. The steps of all tasks are laid end to end, and each core
takes an equal run of them. A task that falls on several cores leaves a partial result on each, for `merge_splits`.

For MLA, the keys are the latents, which are also the values and are read once. A second, rotary part of the query and
of the keys adds to the scores.

Every load and store is two-dimensional at most, with affine addresses and a rectangular mask. The vendor's compiler
turns those into block copies. It fails on a reshaped matmul operand, and a gather there reads outside its mask.
"""

import triton
import triton.language as tl

# A running maximum starts far above a masked score, so that a row with no visible key yet gives every key weight 0.
NO_MAXIMUM = tl.constexpr(-1e30)
MASKED = tl.constexpr(-1e32)
# A core's record for the merge has four int32 fields, and a 64-byte cache line to itself.
RECORD_SIZE = tl.constexpr(16)
ZEROS_PER_STORE = tl.constexpr(4096)


@triton.jit
def _read_request(
    lengths: tl.tensor, query_starts: tl.tensor, request: tl.tensor, begin: tl.tensor, tokens: tl.tensor,
    max_length: tl.tensor, HEAD_TILES: tl.constexpr, WINDOW: tl.constexpr, TILE_TOKENS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return a request's end token, length, task count, first key tile and steps a task. Padding has no tasks."""
    # Padding requests may hold stale values, so both are clamped to what the tensors hold.
    end = tl.minimum(tl.maximum(tl.load(query_starts + request + 1).to(tl.int32), begin), tokens)
    length = tl.minimum(tl.load(lengths + request).to(tl.int32), max_length)
    count = end - begin
    tasks = tl.where(count <= length, (count + (TILE_TOKENS - 1)) // TILE_TOKENS * HEAD_TILES, 0)
    first_tile = 0
    if WINDOW > 0:
        first_tile = tl.maximum(length - count - (WINDOW - 1), 0) // TILE_KEYS
    steps = tl.maximum((length + (TILE_KEYS - 1)) // TILE_KEYS - first_tile, 1)
    return end, length, tasks, first_tile, steps


@triton.jit
def _clamped(count: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Steps are counted in int64, since a long prefill has more than 2^31. Within a request, int32 holds them."""
    return tl.minimum(tl.maximum(count, 0), most).to(tl.int32)


@triton.jit
def _zero_tokens(out: tl.tensor, begin: tl.tensor, end: tl.tensor, TOKEN_SIZE: tl.constexpr) -> None:
    """Write this core's part of the zeros for the tokens from `begin` up to `end`."""
    first, stop = begin * TOKEN_SIZE + tl.program_id(0) * ZEROS_PER_STORE, end * TOKEN_SIZE
    for start in range(first, stop, tl.num_programs(0) * ZEROS_PER_STORE):
        index = tl.arange(0, ZEROS_PER_STORE)
        tl.store(out + start + index, tl.full([ZEROS_PER_STORE], 0, out.dtype.element_ty), mask=index < stop - start)


@triton.jit
def _load_queries(
    start: tl.tensor, tokens: tl.tensor, heads: tl.tensor, TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    SIZE: tl.constexpr, TILE_TOKENS: tl.constexpr, TILE_HEADS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    row, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    offsets, in_head = row * HEAD_STRIDE + channel, channel < SIZE
    if TILE_TOKENS == 1:
        queries = tl.load(start + offsets, mask=(row < heads) & in_head, other=0.0)
    else:
        gathered = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
        for token in range(tokens):
            first_row = token * TILE_HEADS
            mask = (row >= first_row) & (row < first_row + heads) & in_head
            row_zero = start + token * (TOKEN_STRIDE - TILE_HEADS * HEAD_STRIDE)
            gathered += tl.load(row_zero + offsets, mask=mask, other=0.0).to(tl.float32)
        queries = gathered.to(start.dtype.element_ty)
    return queries


@triton.jit
def _store_result(
    start: tl.tensor, result: tl.tensor, tokens: tl.tensor, heads: tl.tensor, HEADS: tl.constexpr,
    SIZE: tl.constexpr, TILE_TOKENS: tl.constexpr, TILE_HEADS: tl.constexpr,
) -> None:  # fmt: skip
    row, channel = tl.arange(0, result.shape[0])[:, None], tl.arange(0, result.shape[1])[None, :]
    offsets, in_head = row * SIZE + channel, channel < SIZE
    rounded = result.to(start.dtype.element_ty)
    if TILE_TOKENS == 1:
        tl.store(start + offsets, rounded, mask=(row < heads) & in_head)
    else:
        for token in range(tokens):
            first_row = token * TILE_HEADS
            mask = (row >= first_row) & (row < first_row + heads) & in_head
            tl.store(start + token * ((HEADS - TILE_HEADS) * SIZE) + offsets, rounded, mask=mask)


@triton.jit
def _load_sinks(
    start: tl.tensor, heads: tl.tensor, row_token: tl.tensor, TILE_TOKENS: tl.constexpr, TILE_HEADS: tl.constexpr
) -> tl.tensor:
    row = tl.arange(0, row_token.shape[0])
    if TILE_TOKENS == 1:
        sinks = tl.load(start + row, mask=row < heads, other=0.0).to(tl.float32)
    else:
        row_head = row.to(tl.float32) - row_token * TILE_HEADS
        sinks = tl.full(row.shape, 0.0, tl.float32)
        for head in range(heads):
            sinks = tl.where(row_head == 0.0, tl.load(start + head).to(tl.float32), sinks)
            row_head -= 1.0
    return sinks


@triton.jit(do_not_specialize=["tokens", "requests", "blocks", "max_length", "table_stride"])
def attend_tiles(
    query: tl.tensor, key_cache: tl.tensor, value_cache: tl.tensor, block_table: tl.tensor, lengths: tl.tensor,
    query_starts: tl.tensor, sinks: tl.tensor, rotary_query: tl.tensor, rotary_cache: tl.tensor, out: tl.tensor,
    out_log_sums: tl.tensor, partials: tl.tensor, log_sums: tl.tensor, records: tl.tensor,
    tokens: tl.tensor, requests: tl.tensor, blocks: tl.tensor, max_length: tl.tensor, table_stride: tl.tensor,
    scale: tl.tensor,
    QUERY_TOKEN_STRIDE: tl.constexpr, QUERY_HEAD_STRIDE: tl.constexpr,
    KEY_BLOCK_STRIDE: tl.constexpr, KEY_SLOT_STRIDE: tl.constexpr, KEY_HEAD_STRIDE: tl.constexpr,
    VALUE_BLOCK_STRIDE: tl.constexpr, VALUE_SLOT_STRIDE: tl.constexpr, VALUE_HEAD_STRIDE: tl.constexpr,
    ROTARY_TOKEN_STRIDE: tl.constexpr, ROTARY_HEAD_STRIDE: tl.constexpr,
    ROTARY_BLOCK_STRIDE: tl.constexpr, ROTARY_SLOT_STRIDE: tl.constexpr, ROTARY_SIZE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_KEYS: tl.constexpr,
    ROWS: tl.constexpr, SLOTS: tl.constexpr, KEY_COLUMNS: tl.constexpr, VALUE_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Run this core's steps. Without `partials`, a task runs whole on the core that has its first step."""
    SPLIT: tl.constexpr = partials is not None
    GROUP_TILES: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    HEAD_TILES: tl.constexpr = HEADS // GROUP * GROUP_TILES
    core, cores = tl.program_id(0), tl.num_programs(0)

    # The first pass over the requests counts the steps, and zeroes the padding between the real tokens.
    first_token = tl.minimum(tl.maximum(tl.load(query_starts).to(tl.int32), 0), tokens)
    begin, last_real_end, all_steps = first_token, 0, tl.cast(0, tl.int64)
    for request in range(requests):
        end, _, tasks, _, steps = _read_request(
            lengths, query_starts, request, begin, tokens, max_length, HEAD_TILES, WINDOW, TILE_TOKENS, TILE_KEYS
        )
        if tasks > 0:
            if last_real_end < begin:
                _zero_tokens(out, last_real_end, begin, HEADS * VALUE_SIZE)
            last_real_end = end
            all_steps += tasks.to(tl.int64) * steps
        begin = end
    _zero_tokens(out, last_real_end, tokens, HEADS * VALUE_SIZE)

    slot, row = tl.arange(0, SLOTS)[:, None], tl.arange(0, ROWS)
    key_channel, value_channel = tl.arange(0, KEY_COLUMNS)[None, :], tl.arange(0, VALUE_COLUMNS)[None, :]
    key_offsets, value_offsets = slot * KEY_SLOT_STRIDE + key_channel, slot * VALUE_SLOT_STRIDE + value_channel
    # A2 and A3 compare integers on the scalar unit and floats on the vector unit, so scores are masked by floats.
    column = tl.arange(0, SLOTS).to(tl.float32)[None, :]
    row_token = tl.floor((row.to(tl.float32) + 0.5) * (1 / TILE_HEADS))

    # This core's steps run from `low` up to `low + share`, counted from the current request's first step.
    share = tl.maximum((all_steps + cores - 1) // cores, 1)
    low, begin = core * share, first_token
    later_parts, split_offset, split_tokens, split_heads = 0, 0, 0, 0
    for request in range(requests):
        end, length, tasks, first_tile, steps = _read_request(
            lengths, query_starts, request, begin, tokens, max_length, HEAD_TILES, WINDOW, TILE_TOKENS, TILE_KEYS
        )
        first_task = _clamped((low if SPLIT else low + steps - 1) // steps, tasks)
        end_task = _clamped((low + share + steps - 1) // steps, tasks)
        for task in range(first_task, end_task):
            # Token tiles vary fastest, so that each core gets early and late ones of a causal prefill.
            token_tiles = tasks // HEAD_TILES
            token, head_tile = begin + task % token_tiles * TILE_TOKENS, task // token_tiles
            kv_head, in_group = head_tile // GROUP_TILES, head_tile % GROUP_TILES * TILE_HEADS
            head = kv_head * GROUP + in_group
            task_tokens, task_heads = tl.minimum(end - token, TILE_TOKENS), tl.minimum(GROUP - in_group, TILE_HEADS)

            position = length - (end - token)
            first_key, end_key = 0, length
            if WINDOW > 0:
                first_key = tl.maximum(position - (WINDOW - 1), 0)
            if CAUSAL:
                end_key = position + task_tokens
            elif WINDOW > 0:
                end_key = tl.minimum(position + task_tokens + (WINDOW - 1), length)
            if SPLIT:
                in_task = low - steps.to(tl.int64) * task
                first_step, end_step = _clamped(in_task, steps), _clamped(in_task + share, steps)
                first_key = tl.maximum(first_key, (first_tile + first_step) * TILE_KEYS)
                end_key = tl.minimum(end_key, (first_tile + end_step) * TILE_KEYS)

            queries = _load_queries(
                query + (token * QUERY_TOKEN_STRIDE + head * QUERY_HEAD_STRIDE), task_tokens, task_heads,
                QUERY_TOKEN_STRIDE, QUERY_HEAD_STRIDE, KEY_SIZE, TILE_TOKENS, TILE_HEADS, ROWS, KEY_COLUMNS,
            )  # fmt: skip
            if rotary_query is not None:
                rotary_queries = _load_queries(
                    rotary_query + (token * ROTARY_TOKEN_STRIDE + head * ROTARY_HEAD_STRIDE), task_tokens, task_heads,
                    ROTARY_TOKEN_STRIDE, ROTARY_HEAD_STRIDE, ROTARY_SIZE, TILE_TOKENS, TILE_HEADS, ROWS, ROTARY_SIZE,
                )  # fmt: skip
            # The softmax starts from one key with no value. That is the sink, or else a key that any other outweighs.
            maximum = tl.full([ROWS], NO_MAXIMUM, tl.float32)
            total = tl.full([ROWS], 1.0, tl.float32)
            weighted = tl.full([ROWS, VALUE_COLUMNS], 0.0, tl.float32)
            if sinks is not None:
                sink = _load_sinks(sinks + head, task_heads, row_token, TILE_TOKENS, TILE_HEADS)
                if SPLIT:
                    # Only the first part of a split task counts the sink.
                    sink = tl.where(first_step > 0, MASKED, sink)
                maximum = tl.maximum(maximum, sink)

            pages = block_table + request * table_stride
            keys_of_head = key_cache + kv_head.to(tl.int64) * KEY_HEAD_STRIDE
            values_of_head = value_cache + kv_head.to(tl.int64) * VALUE_HEAD_STRIDE
            for tile in range(first_key // TILE_KEYS, (end_key + (TILE_KEYS - 1)) // TILE_KEYS):
                # Only slots that this task can see are read, since a weight of 0 would not cancel a NaN.
                start = tile * TILE_KEYS
                count = tl.minimum(end_key - start, TILE_KEYS)
                if WINDOW > 0:
                    skipped = tl.maximum(first_key - start, 0)
                    start, count = start + skipped, count - skipped
                key_mask = slot < count
                value_mask = key_mask
                if KEY_SIZE < KEY_COLUMNS:
                    key_mask = key_mask & (key_channel < KEY_SIZE)
                if VALUE_SIZE < VALUE_COLUMNS:
                    value_mask = value_mask & (value_channel < VALUE_SIZE)
                # A padding request with a stale length reads table entries that may name no block.
                block = tl.minimum(tl.maximum(tl.load(pages + start // BLOCK_SIZE).to(tl.int32), 0), blocks - 1)
                block, in_block = block.to(tl.int64), start % BLOCK_SIZE
                key_start = keys_of_head + (block * KEY_BLOCK_STRIDE + in_block * KEY_SLOT_STRIDE)
                keys = tl.load(key_start + key_offsets, mask=key_mask, other=0.0)
                if rotary_query is None:
                    value_start = values_of_head + (block * VALUE_BLOCK_STRIDE + in_block * VALUE_SLOT_STRIDE)
                    values = tl.load(value_start + value_offsets, mask=value_mask, other=0.0)
                    scores = tl.dot(queries, tl.trans(keys))
                else:
                    rotary_start = rotary_cache + (block * ROTARY_BLOCK_STRIDE + in_block * ROTARY_SLOT_STRIDE)
                    rotary_offsets = slot * ROTARY_SLOT_STRIDE + tl.arange(0, ROTARY_SIZE)[None, :]
                    rotary_keys = tl.load(rotary_start + rotary_offsets, mask=slot < count, other=0.0)
                    values = keys
                    scores = tl.dot(queries, tl.trans(keys)) + tl.dot(rotary_queries, tl.trans(rotary_keys))

                if SOFTCAP > 0:
                    # This is SOFTCAP * tanh(scaled scores / SOFTCAP). Triton has no tanh that every backend knows.
                    scores = SOFTCAP - 2 * SOFTCAP / (tl.exp(scores * (scale * (2 / SOFTCAP))) + 1.0)
                else:
                    scores = scores * scale
                # The compiler narrows the matmul to the keys that were loaded. The other columns hold what the cube
                # unit's last kernel left, which may be NaN, so only a select can mask them.
                scores = tl.where(column < count.to(tl.float32), scores, MASKED)
                if TILE_TOKENS > 1:
                    ahead = column - (row_token + (position - start).to(tl.float32))[:, None]
                    if CAUSAL:
                        scores = tl.where(ahead <= 0.0, scores, MASKED)
                    if WINDOW > 0:
                        scores = tl.where(tl.abs(ahead) < WINDOW * 1.0, scores, MASKED)

                new_maximum = tl.maximum(maximum, tl.max(scores, 1))
                weights = tl.exp(scores - new_maximum[:, None])
                rescale = tl.exp(maximum - new_maximum)
                total = total * rescale + tl.sum(weights, 1)
                weighted = weighted * rescale[:, None] + tl.dot(weights.to(values.dtype), values)
                maximum = new_maximum

            result, offset = weighted / total[:, None], (token * HEADS + head) * VALUE_SIZE
            is_partial = False
            if SPLIT:
                is_partial = (first_step > 0) | (end_step < steps)
                if is_partial:
                    part = (core * 2 + tl.where(first_step > 0, 0, 1)) * ROWS
                    tl.store(partials + part * VALUE_COLUMNS + (row[:, None] * VALUE_COLUMNS + value_channel), result)
                    tl.store(log_sums + part + row, maximum + tl.log(total))
                # Only a core's last task can go on in later cores, so the last of these values are the ones to keep.
                later_parts = tl.where(first_step > 0, 0, (steps - end_step + share - 1) // share).to(tl.int32)
                split_offset, split_tokens, split_heads = offset, task_tokens, task_heads
            if not is_partial:
                _store_result(out + offset, result, task_tokens, task_heads, HEADS, VALUE_SIZE, TILE_TOKENS, TILE_HEADS)
                if out_log_sums is not None:
                    tl.store(
                        out_log_sums + (token * HEADS + head) + row, maximum + tl.log(total), mask=row < task_heads
                    )
        low -= tasks.to(tl.int64) * steps
        begin = end

    if SPLIT:
        record = records + core * RECORD_SIZE
        tl.store(record, later_parts)
        tl.store(record + 1, split_offset)
        tl.store(record + 2, split_tokens)
        tl.store(record + 3, split_heads)


@triton.jit(do_not_specialize=["cores"])
def merge_splits(
    partials: tl.tensor, log_sums: tl.tensor, records: tl.tensor, out: tl.tensor, out_log_sums: tl.tensor,
    cores: tl.tensor, HEADS: tl.constexpr, VALUE_SIZE: tl.constexpr, TILE_TOKENS: tl.constexpr,
    TILE_HEADS: tl.constexpr, ROWS: tl.constexpr, VALUE_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """For each core that started a task and did not finish it, average the parts by their softmax denominators."""
    for core in range(tl.program_id(0), cores, tl.num_programs(0)):
        record = records + core * RECORD_SIZE
        later_parts = tl.load(record)
        if later_parts > 0:
            row = tl.arange(0, ROWS)
            offsets = row[:, None] * VALUE_COLUMNS + tl.arange(0, VALUE_COLUMNS)[None, :]
            first_part = (core * 2 + 1) * ROWS
            weighted = tl.load(partials + first_part * VALUE_COLUMNS + offsets)
            maximum = tl.load(log_sums + first_part + row)
            total = tl.full([ROWS], 1.0, tl.float32)
            for later in range(later_parts):
                part = (core + 1 + later) * (2 * ROWS)
                partial, log_sum = tl.load(partials + part * VALUE_COLUMNS + offsets), tl.load(log_sums + part + row)
                new_maximum = tl.maximum(maximum, log_sum)
                rescale, weight = tl.exp(maximum - new_maximum), tl.exp(log_sum - new_maximum)
                weighted = weighted * rescale[:, None] + partial * weight[:, None]
                total = total * rescale + weight
                maximum = new_maximum
            start, tokens, heads = out + tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)
            _store_result(start, weighted / total[:, None], tokens, heads, HEADS, VALUE_SIZE, TILE_TOKENS, TILE_HEADS)
            if out_log_sums is not None:
                first_row = out_log_sums + tl.load(record + 1) // VALUE_SIZE
                tl.store(first_row + row, maximum + tl.log(total), mask=row < heads)
