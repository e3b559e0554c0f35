"""HSTU's attention on a GPU, as custom operators over the kernels in `ops/triton/hstu*.py`.

A first kernel lists the work, a block of tokens in each entry, with the longest sequences first.
The list's size follows from the shapes alone, so the host never reads a length.

Two things have a value for each pair of tokens:

- The bias. The heads share it, so it is computed once, and the attention kernels only load it.
- The scores' gradient, which lives only during the backward pass. The kernel for k's and v's
  gradients writes it. Reading it back gives q's and the biases' gradients with no atomics.

Such a *matrix of pairs* is made of square tiles [keys, queries], stacked into [tiles * side, side].
A sequence has only the tiles on and below its diagonal, ordered by their queries and then keys.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.ops.attention.buckets import POSITION_BUCKETS, TIME_BUCKETS

NARROWEST_HEAD = 16  # that a matrix product in Triton can take
SCORE_GRAD_BYTES = 2**31  # The backward pass takes as many heads at a time as fit, or else one.
STEP = 32  # tokens that a program's block meets at a time


class Tiling(NamedTuple):
    """How the attention kernels are launched."""

    block: int  # a program's tokens, and the side of a tile of pairs
    warps: int
    stages: int


# Small tiles let several programs share an SM, so some multiply while others apply silu.
FAST_TILING = Tiling(block=64, warps=4, stages=3)
FRUGAL_TILING = Tiling(block=32, warps=8, stages=1)  # where that one would run out of registers


def hstu_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    max_length: int,
    position_bias: Tensor | None = None,
    time_bias: Tensor | None = None,
    times: Tensor | None = None,
) -> Tensor:
    dim = q.shape[2]
    padding = max(1 << (dim - 1).bit_length(), NARROWEST_HEAD) - dim
    q, k, v = (F.pad(x, (0, padding)) if padding else x for x in (q, k, v))
    times = None if time_bias is None else times
    inputs = [x if x is None else x.contiguous() for x in (position_bias, time_bias, times)]
    result: Tensor = _forward(q, k, v, *inputs, offsets.contiguous(), max_length, dim**-0.5)[0]
    return result[:, :, :dim] if padding else result


@torch.library.custom_op("shardline::hstu_attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    position_bias: Tensor | None,
    time_bias: Tensor | None,
    times: Tensor | None,
    offsets: Tensor,
    max_length: int,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the result and, for the backward pass, the work list and half of each pair's bias."""
    from trainer.ops.triton import hstu, hstu_bias  # Triton is slow to import

    outputs = _new_outputs(q, k, v, position_bias, time_bias, times, offsets, max_length, scale)
    result, work, half_bias = outputs
    tokens, heads, dim = q.shape
    if not tokens:
        return outputs
    block, warps, stages = _tiling(q)
    hstu.list_work[(len(offsets),)](work, offsets, len(offsets) - 1, tokens, len(work), block)
    if half_bias.numel():
        launch = hstu_bias.fill[(len(work) * hstu_bias.programs_of(block),)]
        launch(half_bias, position_bias, time_bias, times, work, block, num_warps=1, maxnreg=128)
    hstu.forward[(len(work) * heads,)](
        result,
        _tiles(_matrix(q), block, dim),
        *(_tiles(_matrix(x), STEP, dim) for x in (k, v)),
        _tiles(half_bias, STEP, block),
        *(work, scale, 1 / max_length, heads),
        num_warps=warps,
        num_stages=stages,
    )
    return outputs


@torch.library.custom_op("shardline::hstu_attention_backward", mutates_args=())
def _gradients(
    given: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    times: Tensor | None,
    work: Tensor,
    half_bias: Tensor,
    batch: int,
    max_length: int,
    scale: float,
) -> list[Tensor]:
    """Return the gradients of q, k, v and both biases. `given` is that of the result."""
    from trainer.ops.triton import hstu, hstu_bias

    gradients = _new_gradients(given)
    q_grad, k_grad, v_grad, position_grad, time_grad = gradients
    tokens, heads, dim = q.shape
    if not tokens:
        return gradients
    block, warps, stages = _tiling(q)
    tiles = _most_tiles(tokens, batch, max_length, block)
    passes = -(-heads // max(SCORE_GRAD_BYTES // (tiles * block**2 * q.itemsize), 1))
    at_once = -(-heads // passes)
    score_grad = q.new_empty(at_once * tiles * block, block)
    given, q, k, v = map(_matrix, (given, q, k, v))

    for first_head in range(0, heads, at_once):
        count = min(at_once, heads - first_head)
        shared = work, scale, 1 / max_length, first_head, count, tiles, heads
        hstu.key_gradients[(len(work) * count,)](
            k_grad,
            v_grad,
            _tiles(score_grad, block, STEP),
            *(_tiles(x, STEP, dim) for x in (given, q)),
            *(_tiles(x, block, dim) for x in (k, v)),
            _tiles(half_bias, block, STEP),
            *shared,
            num_warps=warps,
            num_stages=stages,
        )
        hstu.query_gradients[(len(work) * count,)](
            q_grad,
            _tiles(score_grad, STEP, block),
            _tiles(k, STEP, dim),
            *shared,
            num_warps=warps,
            num_stages=stages,
        )
        if half_bias.numel():
            shape = len(work) * hstu_bias.programs_of(block), 2, hstu_bias.BUCKETS.value
            sums = position_grad.new_empty(shape)
            launch = hstu_bias.gradients[(len(sums),)]
            launch(sums, score_grad, times, work, tiles, count, block, num_warps=2)
            by_distance, by_gap = sums.sum(0)
            position_grad.add_(by_distance[:POSITION_BUCKETS], alpha=0.5 / max_length)
            time_grad.add_(by_gap[:TIME_BUCKETS], alpha=0.5 / max_length)
    return gradients


def _tiling(q: Tensor) -> Tiling:
    return FRUGAL_TILING if q.dtype == torch.float32 or q.shape[2] > 128 else FAST_TILING


def _most_tiles(tokens: int, batch: int, max_length: int, side: int) -> int:
    """Return how many tiles a matrix of pairs may need, whatever the lengths are."""
    longest = -(-max_length // side)  # in blocks
    blocks: int = torch.sym_min(batch * longest, tokens // side + batch)
    return blocks * (longest + 1) // 2


def _matrix(heads: Tensor) -> Tensor:
    """Return [tokens, heads * head_dim], as a view if it has the TMA's 16-byte alignment."""
    matrix = heads.flatten(1)
    pitch = matrix.stride(0) * matrix.itemsize
    if matrix.stride(1) == 1 and pitch and pitch % 16 == matrix.data_ptr() % 16 == 0:
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)


def _tiles(matrix: Tensor, rows: int, columns: int) -> Any:
    """Return the TMA descriptor for a kernel to read or write a matrix, or None if it is empty."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor.from_tensor(matrix, [rows, columns]) if matrix.numel() else None


def _new_outputs(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    position_bias, time_bias, _, offsets, max_length, _ = rest
    tokens = q.shape[0]
    batch = offsets.shape[0] - 1
    block = _tiling(q).block
    work = q.new_empty(tokens // block + batch + 1, 4, dtype=torch.int32)
    has_bias = position_bias is not None or time_bias is not None
    tiles = _most_tiles(tokens, batch, max_length, block) if has_bias else 0
    dtype = torch.float32 if q.dtype == torch.float32 else torch.float16  # finer than bf16
    return q.new_empty(q.shape), work, q.new_empty(tiles * block, block, dtype=dtype)


def _new_gradients(given: Tensor, *_: Any) -> list[Tensor]:
    biases = [given.new_zeros(n, dtype=torch.float32) for n in (POSITION_BUCKETS, TIME_BUCKETS)]
    return [*(given.new_empty(given.shape) for _ in range(3)), *biases]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, _, _, times, offsets, max_length, scale = inputs
    ctx.save_for_backward(q, k, v, times, *output[1:])
    ctx.numbers = offsets.shape[0] - 1, max_length, scale
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, given: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    gradients = [*_gradients(given, *ctx.saved_tensors, *ctx.numbers), *[None] * 4]
    pairs = zip(gradients, ctx.needs_input_grad, strict=True)
    return tuple(gradient if is_needed else None for gradient, is_needed in pairs)


_forward.register_fake(_new_outputs)
_gradients.register_fake(_new_gradients)
_forward.register_autograd(_backward, setup_context=_setup_context)
