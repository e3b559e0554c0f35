"""`copy_spans` of `ops/jagged.py` on a GPU, in one pass however uneven the spans are."""

import triton
import triton.language as tl
from torch import Tensor

from trainer.ops.jagged import Spans

VALUES_PER_PROGRAM = 1024


def copy_spans(
    values: Tensor, spans: Spans, capacity: int, targets: Tensor, fill: float, added: Tensor | None
) -> Tensor:
    copied = values.new_empty(capacity)
    starts, sizes, targets = (x.contiguous() for x in (*spans, targets))
    _copy_spans[triton.cdiv(capacity, VALUES_PER_PROGRAM),](
        copied, values, starts, sizes, targets, added, len(starts), capacity, fill,
        VALUES_PER_PROGRAM,
    )  # fmt: skip
    return copied


@triton.jit(
    do_not_specialize=["spans", "capacity", "fill"],
    do_not_specialize_on_alignment=["values", "starts", "sizes", "targets", "added"],
)
def _copy_spans(
    copied: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    sizes: tl.tensor,
    targets: tl.tensor,
    added: tl.tensor,
    spans: tl.tensor,
    capacity: tl.tensor,
    fill: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A binary search finds the last span that begins at or before each place."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    span = tl.zeros((BLOCK,), tl.int32)
    among = spans
    while among > 1:
        half = among // 2
        span = tl.where(tl.load(targets + span + half) <= place, span + half, span)
        among -= half
    index = place - tl.load(targets + span)
    real = (index >= 0) & (index < tl.load(sizes + span))
    value = tl.load(values + tl.load(starts + span) + index, real, 0)
    if added is not None:
        value += tl.load(added + span)
    tl.store(copied + place, tl.where(real, value, fill), place < capacity)
