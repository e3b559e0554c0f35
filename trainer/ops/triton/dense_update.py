"""One step of a dense optimizer over flat weights, with the formulas of `torch.optim`.

PyTorch's fused optimizers give each block of threads 65,536 weights, which leaves most of a GPU
idle on a small model.
"""

import math
from collections.abc import Mapping

import triton
import triton.language as tl
from torch import Tensor

from trainer.core.sections.optimizer import DenseOptimizerConfig
from trainer.runtime.triton_launcher import Launcher

WEIGHTS_PER_PROGRAM = 1024


def update_dense(
    config: DenseOptimizerConfig,
    weights: Tensor,
    gradient: Tensor,
    state: Mapping[str, Tensor],
    rate: Tensor,
) -> None:
    """Update `weights` and their `state`, whose "step" counts this step already. `rate` is []."""
    beta1, beta2 = config.betas
    _launch(
        -(-len(weights) // WEIGHTS_PER_PROGRAM),
        weights,
        gradient,
        state.get("exp_avg"),
        state.get("exp_avg_sq", state.get("sum")),
        state.get("step"),
        rate,
        COUNT=len(weights),
        DECAY=config.decay,
        DECOUPLED=config.name == "adamw",
        EPS=config.eps,
        BETA1=beta1,
        BETA2=beta2,
        LOG_BETA1=math.log(beta1) if beta1 else -math.inf,
        LOG_BETA2=math.log(beta2) if beta2 else -math.inf,
        BLOCK=WEIGHTS_PER_PROGRAM,
    )


@triton.jit
def _update(
    weights: tl.tensor,
    gradient: tl.tensor,
    means: tl.tensor,  # only Adam has them
    squares: tl.tensor,  # Adam's moving average, or Adagrad's sum
    step: tl.tensor,
    rate: tl.tensor,
    COUNT: tl.constexpr,
    DECAY: tl.constexpr,
    DECOUPLED: tl.constexpr,
    EPS: tl.constexpr,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    LOG_BETA1: tl.constexpr,
    LOG_BETA2: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real = at < COUNT
    weight = tl.load(weights + at, real, 0.0)
    change = tl.load(gradient + at, real, 0.0).to(tl.float32)
    if DECAY != 0 and not DECOUPLED:
        change += DECAY * weight
    if means is not None:
        mean = BETA1 * tl.load(means + at, real, 0.0) + (1 - BETA1) * change
        square = BETA2 * tl.load(squares + at, real, 0.0) + (1 - BETA2) * change * change
        tl.store(means + at, mean, real)
        tl.store(squares + at, square, real)
        # In fp32, the first steps' corrections would lose three digits to cancellation.
        steps = tl.load(step).to(tl.float64)
        correction1 = (1 - tl.exp(steps * LOG_BETA1)).to(tl.float32)
        correction2 = (1 - tl.exp(steps * LOG_BETA2)).to(tl.float32)
        change = mean / correction1 / (tl.sqrt(square / correction2) + EPS)
    elif squares is not None:
        square = tl.load(squares + at, real, 0.0) + change * change
        tl.store(squares + at, square, real)
        change /= tl.sqrt(square) + EPS
    if DECOUPLED:
        change += DECAY * weight
    tl.store(weights + at, weight - tl.load(rate).to(tl.float32) * change, real)


_launch = Launcher(_update)
