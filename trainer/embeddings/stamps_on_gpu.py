"""Stamps a batch's rows in one launch. In plain PyTorch, every step would pay for six."""

import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

from trainer.embeddings.kernel import Bags

PROGRAMS_PER_LOOKUP = 64
IDS_AT_A_TIME = 1024

# Triton would choose a kernel anew for each launch, and the host often bounds a step.
_compiled: dict[tuple[object, ...], CompiledKernel] = {}


def touch(stamps: Tensor, bags: Bags, firsts: Tensor, stamp: int) -> None:
    ids, offsets, lookups = bags.ids, bags.offsets, firsts.numel()
    samples, grid = (offsets.numel() - 1) // lookups, (lookups, PROGRAMS_PER_LOOKUP, 1)
    arguments = stamps, ids, offsets, firsts, samples, stamp, IDS_AT_A_TIME
    if (kind := (ids.device, ids.dtype, offsets.dtype, stamp)) in _compiled:
        _compiled[kind][grid](*arguments)
    else:
        _compiled[kind] = _touch[grid](*arguments)


@triton.jit(
    do_not_specialize=["samples"],
    do_not_specialize_on_alignment=["stamps", "ids", "offsets", "firsts"],
)
def _touch(
    stamps: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    firsts: tl.tensor,
    samples: tl.tensor,
    STAMP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lookup = tl.program_id(0).to(tl.int64)
    start = tl.load(offsets + lookup * samples) + tl.program_id(1) * BLOCK
    end, first = tl.load(offsets + (lookup + 1) * samples), tl.load(firsts + lookup)
    while start < end:
        index = start + tl.arange(0, BLOCK)
        at = stamps + first + tl.load(ids + index, index < end, 0)
        # Most ids are of hot rows, and reads of one byte do not queue up as writes do.
        stale = tl.load(at, index < end, STAMP) != STAMP
        tl.store(at, tl.full((BLOCK,), STAMP, tl.uint8), stale)
        start += tl.num_programs(1) * BLOCK
