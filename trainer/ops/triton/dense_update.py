"""One step of a dense optimizer over flat weights, with the formulas of `torch.optim`.

PyTorch's fused optimizers give each block of threads 65,536 weights, which leaves most of a GPU
idle on a small model. The kernels here read a gradient's pieces where autograd left them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from trainer.core.sections.optimizer import DenseOptimizerConfig
from trainer.runtime.triton_launcher import Launcher

WEIGHTS_PER_PROGRAM = 512  # four for each thread, in fp32 and in bf16 alike
PIECES_PER_LAUNCH = 128


def flatten(flat: Tensor, pieces: Sequence[Tensor], sizes: Sequence[int]) -> None:
    """Fill `flat` with contiguous pieces of any dtype, each padded with zeros to its size."""
    for programs, its_pieces, layout in _launches(pieces, sizes):
        _launch_flatten(programs, flat, its_pieces, **layout)


def update_dense(
    config: DenseOptimizerConfig,
    weights: Tensor,
    rounded: Tensor | None,
    pieces: Sequence[Tensor],
    sizes: Sequence[int],
    state: Mapping[str, Tensor],
    rate: Tensor,
) -> None:
    """Update `weights`, their `rounded` copy, and their `state`, whose "step" counts this one.

    The gradient is what `flatten` would make of the pieces. `rate` is [].
    """
    beta1, beta2 = config.betas
    for programs, its_pieces, layout in _launches(pieces, sizes):
        _launch_update(
            programs,
            weights,
            rounded,
            its_pieces,
            state.get("exp_avg"),
            state.get("exp_avg_sq", state.get("sum")),
            state.get("step"),
            rate,
            DECAY=config.decay,
            DECOUPLED=config.name == "adamw",
            EPS=config.eps,
            BETA1=beta1,
            BETA2=beta2,
            LOG_BETA1=math.log(beta1) if beta1 else -math.inf,
            LOG_BETA2=math.log(beta2) if beta2 else -math.inf,
            **layout,
        )


def _launches(
    pieces: Sequence[Tensor], sizes: Sequence[int]
) -> Iterator[tuple[int, tuple[Tensor, ...], dict[str, Any]]]:
    """Yield each launch's number of programs, its pieces, and the constants that place those."""
    bounds = tuple(accumulate(sizes, initial=0))
    for first in range(0, len(pieces), PIECES_PER_LAUNCH):
        own = tuple(pieces[first : first + PIECES_PER_LAUNCH])
        starts = bounds[first : first + len(own) + 1]
        layout = {
            "STARTS": starts,
            "COUNTS": tuple(piece.numel() for piece in own),
            "END": starts[-1],
            "BLOCK": WEIGHTS_PER_PROGRAM,
        }
        yield -(-(starts[-1] - starts[0]) // WEIGHTS_PER_PROGRAM), own, layout


@triton.jit
def _load_block(
    pieces: tl.tuple,
    start: tl.tensor,
    STARTS: tl.constexpr,
    COUNTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the flat gradient [BLOCK] from `start` on, in fp32."""
    values = tl.zeros((BLOCK,), tl.float32)
    for n in tl.static_range(len(pieces)):
        if (start + BLOCK > STARTS[n]) & (start < STARTS[n] + COUNTS[n]):
            at = start - STARTS[n] + tl.arange(0, BLOCK)
            values += tl.load(pieces[n] + at, (at >= 0) & (at < COUNTS[n]), 0.0).to(tl.float32)
    return values


@triton.jit
def _flatten(
    flat: tl.tensor,
    pieces: tl.tuple,
    STARTS: tl.constexpr,
    COUNTS: tl.constexpr,
    END: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start = STARTS[0] + tl.program_id(0).to(tl.int64) * BLOCK
    at = start + tl.arange(0, BLOCK)
    tl.store(flat + at, _load_block(pieces, start, STARTS, COUNTS, BLOCK), at < END)


@triton.jit
def _update(
    weights: tl.tensor,
    rounded: tl.tensor,
    pieces: tl.tuple,
    means: tl.tensor,  # only Adam has them
    squares: tl.tensor,  # Adam's moving average, or Adagrad's sum
    step: tl.tensor,
    rate: tl.tensor,
    DECAY: tl.constexpr,
    DECOUPLED: tl.constexpr,
    EPS: tl.constexpr,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    LOG_BETA1: tl.constexpr,
    LOG_BETA2: tl.constexpr,
    STARTS: tl.constexpr,
    COUNTS: tl.constexpr,
    END: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start = STARTS[0] + tl.program_id(0).to(tl.int64) * BLOCK
    at = start + tl.arange(0, BLOCK)
    real = at < END
    weight = tl.load(weights + at, real, 0.0)
    if squares is not None:
        square = tl.load(squares + at, real, 0.0)
    change = _load_block(pieces, start, STARTS, COUNTS, BLOCK)
    if DECAY != 0 and not DECOUPLED:
        change += DECAY * weight
    if means is not None:
        mean = BETA1 * tl.load(means + at, real, 0.0) + (1 - BETA1) * change
        square = BETA2 * square + (1 - BETA2) * change * change
        tl.store(means + at, mean, real)
        tl.store(squares + at, square, real)
        # In fp32, the first steps' corrections would lose three digits to cancellation.
        steps = tl.load(step).to(tl.float64)
        correction1 = (1 - tl.exp(steps * LOG_BETA1)).to(tl.float32)
        correction2 = (1 - tl.exp(steps * LOG_BETA2)).to(tl.float32)
        change = mean / correction1 / (tl.sqrt(square / correction2) + EPS)
    elif squares is not None:
        square += change * change
        tl.store(squares + at, square, real)
        change /= tl.sqrt(square) + EPS
    if DECOUPLED:
        change += DECAY * weight
    weight -= tl.load(rate).to(tl.float32) * change
    tl.store(weights + at, weight, real)
    if rounded is not None:
        tl.store(rounded + at, weight, real)


_launch_flatten = Launcher(_flatten)
_launch_update = Launcher(_update)
