"""Stamps a batch's rows in one launch. In plain PyTorch, every step would pay for six."""

import triton
import triton.language as tl
from torch import Tensor

from trainer.embeddings.kernel import Bags

PROGRAMS_PER_LOOKUP = 64
IDS_AT_A_TIME = 1024


def touch(stamps: Tensor, bags: Bags, firsts: Tensor, stamp: int) -> None:
    samples, grid = (len(bags.offsets) - 1) // len(firsts), (len(firsts), PROGRAMS_PER_LOOKUP)
    _touch[grid](stamps, bags.ids, bags.offsets, firsts, samples, stamp, IDS_AT_A_TIME)


@triton.jit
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
