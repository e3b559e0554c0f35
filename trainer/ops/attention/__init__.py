"""Self-attention within each of a batch's sequences, which lie end to end as in `Jagged`.

`q`, `k`, `v` and the result are [tokens, heads, head_dim], and `offsets` is [batch + 1]. A sequence
may be empty, and none is longer than `max_length`. The tokens from `offsets[-1]` on are spare:
their results and gradients are zeros.

On a GPU, the kernels in `flash.py` and `hstu.py` do no work on padding and never wait for the host.
Their twins in `plain.py` serve the CPU, exported programs, and what the kernels do not cover.
"""

import torch
from torch import Tensor

from trainer.ops.attention import flash, hstu, plain
from trainer.ops.attention.buckets import DISTANCES, GAPS, POSITION_BUCKETS, TIME_BUCKETS

__all__ = [
    "DISTANCES",
    "GAPS",
    "POSITION_BUCKETS",
    "TIME_BUCKETS",
    "hstu_attention",
    "softmax_attention",
]

WIDEST_HEAD = 256  # that the kernels can hold in registers


def softmax_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, max_length: int, causal: bool
) -> Tensor:
    """Return softmax(q.k / sqrt(head_dim)) times v. If `causal`, no token sees a later one."""
    has_kernel = _on_gpu(q) and q.dtype != torch.float32  # flash attention has no fp32
    attend = flash.softmax_attention if has_kernel else plain.softmax_attention
    return attend(q, k, v, offsets, max_length, causal)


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
    """Return HSTU's pointwise attention (Zhai et al., 2024). Token i weighs each v[j], j <= i, by

        silu(q[i].k[j] / sqrt(head_dim) + position_bias[DISTANCES.of(i - j)]
             + time_bias[GAPS.of(times[i] - times[j])]) / max_length

    The heads share `position_bias` [POSITION_BUCKETS] and `time_bias` [TIME_BUCKETS], both fp32.
    `times` [tokens] is in int64 seconds, in any order.
    """
    if time_bias is not None and times is None:
        raise ValueError("A time bias needs the tokens' times.")
    attend = hstu.hstu_attention if _on_gpu(q) else plain.hstu_attention
    return attend(q, k, v, offsets, max_length, position_bias, time_bias, times)


def _on_gpu(q: Tensor) -> bool:
    # Models are exported on the CPU. `is_exporting()` would also be true under torch.compile.
    return q.is_cuda and q.shape[2] <= WIDEST_HEAD
