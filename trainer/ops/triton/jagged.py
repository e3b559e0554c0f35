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


@triton.jit
def last_start(starts: tl.tensor, among: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Return which of `among` rising `starts` is the last at or before each place, or else 0."""
    found = tl.zeros(place.shape, tl.int32)
    while among > 1:
        half = among // 2
        found = tl.where(tl.load(starts + found + half) <= place, found + half, found)
        among -= half
    return found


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
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    span = last_start(targets, spans, place)
    index = place - tl.load(targets + span)
    real = (index >= 0) & (index < tl.load(sizes + span))
    value = tl.load(values + tl.load(starts + span) + index, real, 0)
    if added is not None:
        value += tl.load(added + span)
    tl.store(copied + place, tl.where(real, value, fill), place < capacity)
