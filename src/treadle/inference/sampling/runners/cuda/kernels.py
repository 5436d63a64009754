"""Triton attention that reads the paged cache in place, in the cache's own precision.

FlexAttention's decoding kernel wants pages of whole blocks, and reads a shared prefix once for each sample. Here a page
is one token, and the work is a list of tiles (see `pass_plan.py`), so samples with a common prefix read it together.

In both kernels, axis 1 of the launch grid is the key-value head. The query heads that share it stand side by side in
one matmul, so each key is read once for all of them. `cache` is [pages, KV_HEADS, KEY + VALUE], and KEY_LANES and
VALUE_LANES are those widths rounded up to a power of two. The softmax is computed online: a query carries its largest
score so far, the total of its weights, and its weighted sum of values.
"""

import triton
import triton.language as tl

_UNSEEN = tl.constexpr(-1e30)  # This finite log-sum-exp, for a query that saw no key, merges without NaN.
_FLOAT32 = tl.constexpr("tf32x3")  # Three TF32 matmuls come close to float32, and still run on the tensor cores.


@triton.jit(do_not_specialize=["window", "max_parts"], do_not_specialize_on_alignment=["positions", "last_seen"])
def attend_tiles(
    query: tl.tensor,  # [HEADS, tokens, KEY], with the two strides that follow
    query_head: int,
    query_token: int,
    positions: tl.tensor,  # [tokens]
    last_seen: tl.tensor,  # [tokens], the position of the last key that each token sees
    cache: tl.tensor,
    table: tl.tensor,
    tiles: tl.tensor,  # [tiles, 6]
    tile_count: tl.tensor,  # This is in memory, since a CUDA graph fixes the launch grid and the arguments.
    outputs: tl.tensor,  # [tokens, max_parts, HEADS, VALUE]
    log_totals: tl.tensor,  # [tokens, max_parts, HEADS], the log-sum-exp of each output's scores
    max_parts: int,
    sinks: tl.tensor | None,  # [HEADS]
    scale: float,
    window: int,
    WINDOW_GRID: tl.constexpr,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Let each tile's tokens attend to its keys."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    queries_in_tile = tl.arange(0, QUERIES)
    key_lanes = tl.arange(0, KEY_LANES)
    value_lanes = tl.arange(0, VALUE_LANES)
    head = tl.program_id(1) * GROUP + queries_in_tile % GROUP
    head_cache = cache + tl.program_id(1) * (KEY + VALUE)
    for number in range(tl.program_id(0), tl.load(tile_count).to(tl.int32), tl.num_programs(0)):
        tile = tiles + 6 * number
        token = tl.load(tile) + queries_in_tile // GROUP
        is_query = queries_in_tile < tl.load(tile + 1) * GROUP
        pages = table + tl.load(tile + 2)
        start = tl.load(tile + 3).to(tl.int32)
        stop = tl.load(tile + 4).to(tl.int32)
        part = tl.load(tile + 5)

        position = tl.load(positions + token, is_query, other=2**30).to(tl.int32)
        first = _first_seen(position, window, WINDOW_GRID)
        last = tl.load(last_seen + token, is_query, other=0).to(tl.int32)
        source = query + (head * query_head + token * query_token)[:, None] + key_lanes[None, :]
        queries = tl.load(source, is_query[:, None] & (key_lanes < KEY)[None, :], other=0.0)

        largest = tl.full([QUERIES], _UNSEEN, tl.float32)
        total = tl.zeros([QUERIES], tl.float32)
        output = tl.zeros([QUERIES, VALUE_LANES], tl.float32)
        for block in range(tl.maximum(start, tl.min(first)), stop, KEYS):
            at = block + tl.arange(0, KEYS)
            keys, values = _read(head_cache, pages, at, stop, KV_HEADS, KEY, VALUE, KEY_LANES, VALUE_LANES)
            visible = (at < stop)[None, :] & (at[None, :] >= first[:, None]) & (at[None, :] <= last[:, None])
            largest, total, output = _add_block(queries, keys, values, visible, largest, total, output, scale, CAP)
        if sinks is not None:
            largest, total, output = _add_part(tl.load(sinks + head, is_query, other=0.0), 0.0, largest, total, output)

        total = tl.maximum(total, 1.0)  # A query that saw any key has a weight of 1 on its best.
        place = (token * max_parts + part) * HEADS + head
        tl.store(log_totals + place, largest + tl.log(total), is_query)
        target = outputs + place[:, None] * VALUE + value_lanes[None, :]
        tl.store(target, output / total[:, None], is_query[:, None] & (value_lanes < VALUE)[None, :])


@triton.jit(do_not_specialize=["window", "max_parts"], do_not_specialize_on_alignment=["positions"])
def attend_rows(
    query: tl.tensor,  # like `key` and `value`: [heads, rows, width], with the two strides that follow
    query_head: int,
    query_token: int,
    key: tl.tensor,
    key_head: int,
    key_token: int,
    value: tl.tensor,
    value_head: int,
    value_token: int,
    positions: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    tails: tl.tensor,  # [rows, 3]
    outputs: tl.tensor,  # from `attend_tiles`, like `log_totals`
    log_totals: tl.tensor,
    merged: tl.tensor,  # [rows, HEADS, VALUE]
    max_parts: int,
    sinks: tl.tensor | None,  # [HEADS]
    scale: float,
    window: int,
    WINDOW_GRID: tl.constexpr,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Let each row's new token attend to itself and to the row's tail, merge in its tiles' results, and cache it."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    row = tl.program_id(0)
    kv_head = tl.program_id(1)
    key_lanes = tl.arange(0, KEY_LANES)
    value_lanes = tl.arange(0, VALUE_LANES)
    head = kv_head * GROUP + tl.arange(0, QUERIES)
    is_query = tl.arange(0, QUERIES) < GROUP
    head_cache = cache + kv_head * (KEY + VALUE)
    pages = table + tl.load(tails + 3 * row)
    start = tl.load(tails + 3 * row + 1).to(tl.int32)
    parts = tl.load(tails + 3 * row + 2).to(tl.int32)
    position = tl.load(positions + row).to(tl.int32)

    source = query + row * query_token + head[:, None] * query_head + key_lanes[None, :]
    queries = tl.load(source, is_query[:, None] & (key_lanes < KEY)[None, :], other=0.0)
    new_key = tl.load(key + row * key_token + kv_head * key_head + key_lanes, key_lanes < KEY, other=0.0)
    new_value = tl.load(value + row * value_token + kv_head * value_head + value_lanes, value_lanes < VALUE, other=0.0)
    new_page = head_cache + tl.load(pages + position) * (KV_HEADS * (KEY + VALUE))

    largest = _capped(tl.sum(queries.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale, CAP)
    total = tl.full([QUERIES], 1.0, tl.float32)
    output = tl.zeros([QUERIES, VALUE_LANES], tl.float32) + new_value.to(tl.float32)[None, :]
    for block in range(tl.maximum(start, _first_seen(position, window, WINDOW_GRID)), position, KEYS):
        at = block + tl.arange(0, KEYS)
        keys, values = _read(head_cache, pages, at, position, KV_HEADS, KEY, VALUE, KEY_LANES, VALUE_LANES)
        visible = (at < position)[None, :]
        largest, total, output = _add_block(queries, keys, values, visible, largest, total, output, scale, CAP)

    is_output = is_query[:, None] & (value_lanes < VALUE)[None, :]
    for part in range(parts):
        place = (row * max_parts + part) * HEADS + head
        part_log_total = tl.load(log_totals + place, is_query, other=_UNSEEN)
        part_output = tl.load(outputs + place[:, None] * VALUE + value_lanes[None, :], is_output, other=0.0)
        largest, total, output = _add_part(part_log_total, part_output.to(tl.float32), largest, total, output)
    if sinks is not None:
        largest, total, output = _add_part(tl.load(sinks + head, is_query, other=0.0), 0.0, largest, total, output)

    tl.store(merged + (row * HEADS + head)[:, None] * VALUE + value_lanes[None, :], output / total[:, None], is_output)
    tl.store(new_page + key_lanes, new_key, key_lanes < KEY)
    tl.store(new_page + KEY + value_lanes, new_value, value_lanes < VALUE)


@triton.jit
def _first_seen(position: tl.tensor, window: int, WINDOW_GRID: tl.constexpr) -> tl.tensor:
    """Return the position of the first key that the window leaves a query. See `Window` in `attention/ranges.py`."""
    return tl.maximum(position - window + WINDOW_GRID, 0) // WINDOW_GRID * WINDOW_GRID


@triton.jit
def _read(
    head_cache: tl.tensor,
    pages: tl.tensor,
    at: tl.tensor,
    stop: tl.tensor,
    KV_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the keys and values at some positions. From `stop` on they are zero, as an unwritten page may hold NaN."""
    key_lanes = tl.arange(0, KEY_LANES)[None, :]
    value_lanes = tl.arange(0, VALUE_LANES)[None, :]
    page = head_cache + (tl.load(pages + at, at < stop, other=0) * (KV_HEADS * (KEY + VALUE)))[:, None]
    keys = tl.load(page + key_lanes, (at < stop)[:, None] & (key_lanes < KEY), other=0.0)
    values = tl.load(page + KEY + value_lanes, (at < stop)[:, None] & (value_lanes < VALUE), other=0.0)
    return keys, values


@triton.jit
def _add_block(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    visible: tl.tensor,
    largest: tl.tensor,
    total: tl.tensor,
    output: tl.tensor,
    scale: float,
    CAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a block of keys to the online softmax."""
    scores = _capped(tl.dot(queries, tl.trans(keys), input_precision=_FLOAT32) * scale, CAP)
    scores = tl.where(visible, scores, float("-inf"))
    new_largest = tl.maximum(largest, tl.max(scores, 1))
    weights = tl.exp(scores - new_largest[:, None])
    shrink = tl.exp(largest - new_largest)
    output = tl.dot(weights.to(values.dtype), values, output * shrink[:, None], input_precision=_FLOAT32)
    return new_largest, total * shrink + tl.sum(weights, 1), output


@triton.jit
def _add_part(
    score: tl.tensor, value: tl.tensor, largest: tl.tensor, total: tl.tensor, output: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add one more key to each query's online softmax.

    As in Flash-Decoding, a tile's result counts as a key whose score is its log-sum-exp. A sink's value is zero.
    """
    score = score.to(tl.float32)
    new_largest = tl.maximum(largest, score)
    shrink = tl.exp(largest - new_largest)
    weight = tl.exp(score - new_largest)
    return new_largest, total * shrink + weight, output * shrink[:, None] + value * weight[:, None]


@triton.jit
def _capped(scores: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    if CAP > 0:
        scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)  # This is CAP * tanh(scores / CAP).
    return scores
