"""Marks a batch's rows as changed, for `DirtyTracker`, in one launch where PyTorch needs six."""

import triton
import triton.language as tl
from torch import Tensor

from trainer.ops.jagged import Bags
from trainer.runtime.triton_launcher import Launcher

IDS_AT_A_TIME = 1024
# Each lookup gets programs for this many times the mean number of ids. With more ids, they loop.
SPREAD = 8


def touch(flags: Tensor, bags: Bags, first_rows: Tensor, value: int) -> None:
    """Set `flags[first_rows[n] + id] = value` for each id of each lookup n.

    `flags` is uint8 [rows], `first_rows` is [lookups], and `bags` is ordered by lookup.
    """
    ids = bags.ids
    offsets = bags.offsets
    lookups = first_rows.numel()
    each = min(SPREAD, lookups) * ids.numel() // (lookups * IDS_AT_A_TIME) + 1
    arguments = flags, ids, offsets, first_rows, (offsets.numel() - 1) // lookups, each
    _launch(lookups * each, *arguments, VALUE=value, BLOCK=IDS_AT_A_TIME)


@triton.jit(
    do_not_specialize=["samples", "programs"],
    do_not_specialize_on_alignment=["flags", "ids", "offsets", "first_rows"],
)
def _touch(
    flags: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    first_rows: tl.tensor,
    samples: tl.tensor,
    programs: tl.tensor,  # the number of programs for each lookup
    VALUE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lookup = (tl.program_id(0) // programs).to(tl.int64)
    start = tl.load(offsets + lookup * samples) + tl.program_id(0) % programs * BLOCK
    end = tl.load(offsets + (lookup + 1) * samples)
    first = tl.load(first_rows + lookup)
    while start < end:
        index = start + tl.arange(0, BLOCK)
        at = flags + first + tl.load(ids + index, index < end, 0)
        # Read first: most ids are of hot rows, and writes to one byte contend while reads do not.
        stale = tl.load(at, index < end, VALUE) != VALUE
        tl.store(at, tl.full((BLOCK,), VALUE, tl.uint8), stale)
        start += programs * BLOCK


_launch = Launcher(_touch)
