"""Triton kernels of HSTU's attention. `ops/attention/hstu.py` describes them and launches them.

A program takes one head of one entry of the work list: BLOCK tokens of one sequence. It walks over
the tokens that those attend to, or that attend to them, STEP at a time.

q, k, v and `given`, the result's gradient, come as TMA descriptors of [tokens, heads * head_dim]
matrices. A load may run on into the next sequence, which the masks then leave out. Results are
contiguous. The kernels work with half the score, h, as silu(2h) = h * (1 + tanh(h)).
"""

import triton
import triton.language as tl

CHUNK = tl.constexpr(512)  # sequences or entries that `list_work` takes at a time


@triton.jit(do_not_specialize=["batch", "tokens", "entries"])
def list_work(
    work: tl.tensor,
    offsets: tl.tensor,
    batch: tl.int32,
    tokens: tl.int32,
    entries: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Fill `work` [entries, 4] with an entry for each BLOCK tokens, the longest sequences first.

    An entry has its sequence's first token, its length, the block's place in it, and its first
    tile. Program `batch` fills the rest with the spare tokens, whose first tile is -1.
    """
    sample = tl.program_id(0)
    start = tl.load(offsets + sample).to(tl.int32)
    length = tl.load(offsets + tl.minimum(sample + 1, batch)).to(tl.int32) - start
    first_entry = 0
    first_tile = 0
    for chunk in range(0, batch, CHUNK):
        others = chunk + tl.arange(0, CHUNK)
        ends = tl.load(offsets + others + 1, others < batch, 0)
        lengths = (ends - tl.load(offsets + others, others < batch, 0)).to(tl.int32)
        lengths = tl.where((lengths > length) | (lengths == length) & (others < sample), lengths, 0)
        sides = tl.cdiv(lengths, BLOCK)
        first_entry += tl.sum(sides)
        first_tile += tl.sum(sides * (sides + 1) // 2)

    is_spare = sample == batch
    count = tl.where(is_spare, entries - first_entry, tl.cdiv(length, BLOCK))
    for chunk in range(0, count, CHUNK):
        blocks = chunk + tl.arange(0, CHUNK)
        places = blocks * BLOCK
        spare_lengths = tl.minimum(tl.maximum(tokens - start - places, 0), BLOCK)
        entry = work + 4 * (first_entry + blocks)
        tl.store(entry, tl.where(is_spare, start + places, start), blocks < count)
        tl.store(entry + 1, tl.where(is_spare, spare_lengths, length), blocks < count)
        tl.store(entry + 2, tl.where(is_spare, 0, places), blocks < count)
        tl.store(entry + 3, tl.where(is_spare, -1, first_tile), blocks < count)


@triton.jit
def read_entry(
    work: tl.tensor, index: tl.tensor, BLOCK: tl.constexpr, OF_QUERIES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return an entry's four numbers. Queries go from the last, which have the most to do."""
    entry = work + 4 * index
    length = tl.load(entry + 1)
    place = tl.load(entry + 2)
    if OF_QUERIES:
        place = tl.maximum(length - 1, 0) // BLOCK * BLOCK - place
    return tl.load(entry), length, tl.multiple_of(place, BLOCK), tl.load(entry + 3)


@triton.jit
def pair_row(
    first_tile: tl.tensor, key: tl.tensor, query: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Return the row of a matrix of pairs that has this key and query, in column query % BLOCK."""
    side = query // BLOCK
    return (first_tile + side * (side + 1) // 2) * BLOCK + key


@triton.jit
def tanh_of(x: tl.tensor, IS_EXACT: tl.constexpr) -> tl.tensor:
    if IS_EXACT:
        return 2 * tl.sigmoid(2 * x) - 1
    else:
        # One instruction, whose error is below bf16's rounding.
        return tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )


@triton.jit
def _store(
    result: tl.tensor,
    values: tl.tensor,
    token: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    """Write the first `count` rows of `values` to `result` [tokens, HEADS, dim], from `token`."""
    rows = tl.arange(0, values.shape[0])[:, None]
    dim: tl.constexpr = values.shape[1]
    result += (token.to(tl.int64) * HEADS + head) * dim
    tl.store(result + rows * (HEADS * dim) + tl.arange(0, dim), values, rows < count)


@triton.jit
def forward(
    result: tl.tensor,
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    half_bias: tl.tensor_descriptor,
    work: tl.tensor,
    scale: tl.float32,
    weight: tl.float32,
    HEADS: tl.constexpr,
) -> None:
    """result = weight * silu(scale * q.k + bias) @ v, for a block of queries."""
    BLOCK: tl.constexpr = q.block_shape[0]
    DIM: tl.constexpr = q.block_shape[1]
    STEP: tl.constexpr = k.block_shape[0]
    head = tl.program_id(0) % HEADS
    start, length, query, first_tile = read_entry(work, tl.program_id(0) // HEADS, BLOCK, True)
    if length == 0:
        return
    queries = q.load([start + query, head * DIM])
    total = tl.zeros((BLOCK, DIM), tl.float32)
    for key in range(0, tl.where(first_tile < 0, 0, tl.minimum(query + BLOCK, length)), STEP):
        keys = k.load([start + key, head * DIM])
        half = tl.dot(queries, keys.T, input_precision="ieee") * (scale / 2)
        if half_bias is not None:
            half += half_bias.load([pair_row(first_tile, key, query, BLOCK), 0]).T
        if key + STEP > query:
            is_seen = tl.arange(0, STEP) <= (query - key + tl.arange(0, BLOCK))[:, None]
            half = tl.where(is_seen, half, 0)
        weights = (half + half * tanh_of(half, q.dtype == tl.float32)).to(q.dtype)
        total = tl.dot(weights, v.load([start + key, head * DIM]), total, input_precision="ieee")
    _store(result, total * weight, start + query, length - query, head, HEADS)


@triton.jit(do_not_specialize=["first_head", "heads", "tiles"])
def key_gradients(
    k_grad: tl.tensor,
    v_grad: tl.tensor,
    score_grad: tl.tensor_descriptor,
    given: tl.tensor_descriptor,
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    half_bias: tl.tensor_descriptor,
    work: tl.tensor,
    scale: tl.float32,
    weight: tl.float32,
    first_head: tl.int32,
    heads: tl.int32,
    tiles: tl.int32,
    HEADS: tl.constexpr,
) -> None:
    """Compute the gradients of a block of keys and values, for `heads` from `first_head` on.

    `score_grad` has `tiles` for each of these heads, and gets the scores' gradients * 2 / weight.
    """
    BLOCK: tl.constexpr = k.block_shape[0]
    DIM: tl.constexpr = k.block_shape[1]
    STEP: tl.constexpr = q.block_shape[0]
    slot = tl.program_id(0) % heads
    head = first_head + slot
    start, length, key, first_tile = read_entry(work, tl.program_id(0) // heads, BLOCK, False)
    if length == 0:
        return
    keys = k.load([start + key, head * DIM])
    values = v.load([start + key, head * DIM])
    k_total = tl.zeros((BLOCK, DIM), tl.float32)
    v_total = tl.zeros((BLOCK, DIM), tl.float32)
    for query in range(key, tl.where(first_tile < 0, 0, length), STEP):
        row = pair_row(first_tile, key, query, BLOCK)
        queries = q.load([start + query, head * DIM])
        givens = given.load([start + query, head * DIM])
        half = tl.dot(keys, queries.T, input_precision="ieee") * (scale / 2)
        gradient = tl.dot(values, givens.T, input_precision="ieee")
        if half_bias is not None:
            half += half_bias.load([row, query % BLOCK])
        if query < key + BLOCK or query + STEP > length:
            places = query + tl.arange(0, STEP)
            is_seen = (key + tl.arange(0, BLOCK))[:, None] <= tl.where(places < length, places, -1)
            half = tl.where(is_seen, half, 0)
            gradient = tl.where(is_seen, gradient, 0)
        tanh = tanh_of(half, q.dtype == tl.float32)
        weights = half + half * tanh
        gradient = (gradient * (1 + tanh + weights * (1 - tanh))).to(q.dtype)
        score_grad.store([slot * tiles * BLOCK + row, query % BLOCK], gradient)
        v_total = tl.dot(weights.to(q.dtype), givens, v_total, input_precision="ieee")
        k_total = tl.dot(gradient, queries, k_total, input_precision="ieee")
    _store(k_grad, k_total * (scale * weight / 2), start + key, length - key, head, HEADS)
    _store(v_grad, v_total * weight, start + key, length - key, head, HEADS)


@triton.jit(do_not_specialize=["first_head", "heads", "tiles"])
def query_gradients(
    q_grad: tl.tensor,
    score_grad: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    work: tl.tensor,
    scale: tl.float32,
    weight: tl.float32,
    first_head: tl.int32,
    heads: tl.int32,
    tiles: tl.int32,
    HEADS: tl.constexpr,
) -> None:
    """Compute the gradients of a block of queries, from what `key_gradients` has left."""
    BLOCK: tl.constexpr = score_grad.block_shape[1]
    DIM: tl.constexpr = k.block_shape[1]
    STEP: tl.constexpr = k.block_shape[0]
    slot = tl.program_id(0) % heads
    head = first_head + slot
    start, length, query, first_tile = read_entry(work, tl.program_id(0) // heads, BLOCK, True)
    if length == 0:
        return
    row = pair_row(slot * tiles + first_tile, 0, query, BLOCK)
    total = tl.zeros((BLOCK, DIM), tl.float32)
    for key in range(0, tl.where(first_tile < 0, 0, tl.minimum(query + BLOCK, length)), STEP):
        gradient = score_grad.load([row + key, 0])
        keys = k.load([start + key, head * DIM])
        total = tl.dot(gradient.T, keys, total, input_precision="ieee")
    _store(q_grad, total * (scale * weight / 2), start + query, length - query, head, HEADS)
