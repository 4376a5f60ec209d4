"""A Triton kernel for attention over keys and values that lie scattered in the cache."""

import triton
import triton.language as tl


# Triton reads the annotations, and accepts only `tl.constexpr`.
@triton.jit(do_not_specialize=["window"])
def attend_tile(  # type: ignore[no-untyped-def]
    queries,  # (heads, rows, KEY_DIM), with `head_stride` and `row_stride`
    cache,  # (slots, KV_HEADS, KEY_DIM + VALUE_DIM)
    output,  # (rows, heads, VALUE_DIM)
    tiles,  # (tiles, 3): the start of the path in `path_slots`, the first row, the row count
    path_slots,
    positions,  # (rows,)
    head_stride,
    row_stride,
    scale,
    window,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # query heads for each key head
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
):
    """One program attends from a block of a tile's (row, query head) pairs to one key head, by online softmax."""
    tile, kv_head = tiles + 3 * tl.program_id(0), tl.program_id(1)
    path = path_slots + tl.load(tile)
    pairs = tl.program_id(2) * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    is_query = pairs // GROUP_SIZE < tl.load(tile + 2)
    rows = (tl.load(tile + 1) + pairs // GROUP_SIZE).to(tl.int64)
    heads = kv_head * GROUP_SIZE + pairs % GROUP_SIZE
    position = tl.load(positions + rows, is_query, -1).to(tl.int32)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    query_offsets = rows * row_stride + heads.to(tl.int64) * head_stride
    query = tl.load(queries + query_offsets[:, None] + dims, is_query[:, None] & (dims < KEY_DIM), 0.0)

    end = tl.max(position) + 1
    start = tl.maximum(tl.min(tl.where(is_query, position, end)) + 1 - window, 0)
    maximum = tl.full([BLOCK_QUERIES], -1e30, tl.float32)
    total = tl.zeros([BLOCK_QUERIES], tl.float32)
    mixed = tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32)
    for first in range(start, end, BLOCK_KEYS):
        key_positions = first + tl.arange(0, BLOCK_KEYS)
        is_key = key_positions < end
        slots = tl.load(path + key_positions, is_key, 0).to(tl.int64)
        entries = cache + ((slots * KV_HEADS + kv_head) * (KEY_DIM + VALUE_DIM))[:, None] + dims
        keys = tl.load(entries, is_key[:, None] & (dims < KEY_DIM), 0.0)
        values = tl.load(entries + KEY_DIM, is_key[:, None] & (dims < VALUE_DIM), 0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # tanh
        distance = position[:, None] - key_positions[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        maximum = new_maximum

    mixed /= tl.where(is_query, total, 1.0)[:, None]
    output_offsets = (rows * (KV_HEADS * GROUP_SIZE) + heads) * VALUE_DIM
    tl.store(output + output_offsets[:, None] + dims, mixed, is_query[:, None] & (dims < VALUE_DIM))
