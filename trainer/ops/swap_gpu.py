"""`swap.Operators` on a GPU. That protocol documents each function.

The host knows only an upper bound on each list's length, so lists are padded with zeros and no call
waits for the device. The kernels are in `triton/swap.py`.

One kernel on pinned memory is over twice as fast as a gather on the host followed by DMA.
"""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from trainer.ops.initializer import KeyedRows
from trainer.ops.jagged import index_type
from trainer.ops.triton import swap as kernels
from trainer.runtime.triton_launcher import Launcher

KEYS_PER_PROGRAM = 128
SCATTERED = 1024  # values, by each program
# PCIe limits a swap, and a few SMs with many loads in flight saturate it. The rest keep computing.
SWAP_PROGRAMS = 6
SWAP_WARPS = 32
SWAP_FLOATS = 2**14  # that a program loads at a time, from the cache and from the host each
MAKE_FLOATS = 2**11  # that a program initialises

_scatter = Launcher(kernels.scatter)
_swap = Launcher(kernels.swap, SWAP_WARPS)
_make_rows = Launcher(kernels.make_rows)


def compact(values: Tensor, limit: int) -> Tensor:
    real = values != 0
    compacted = values.new_zeros(limit + 1)
    scatter(compacted, real.cumsum(0).where(real, 0), values)
    return compacted[1:]


def sort(keys: Tensor) -> tuple[Tensor, Tensor]:
    return keys.sort(stable=True, descending=True)


def scatter(target: Tensor, indices: Tensor, values: Tensor) -> None:
    # Most indices are padding, and PyTorch's writes to `target[0]` would wait for each other.
    step = int(len(values) > 1)
    programs = triton.cdiv(len(indices), SCATTERED)
    _scatter(programs, target, indices, values, len(indices), STEP=step, BLOCK=SCATTERED)


def find(buckets: Tensor, keys: Tensor, wanted: Tensor) -> Tensor:
    found = torch.empty_like(wanted)
    grid = (triton.cdiv(len(wanted), KEYS_PER_PROGRAM),)
    kernels.find[grid](buckets, len(buckets), keys, wanted, found, len(wanted), KEYS_PER_PROGRAM)
    return found


def insert(buckets: Tensor, positions: Tensor, keys: Tensor) -> None:
    grid = (triton.cdiv(len(keys), KEYS_PER_PROGRAM),)
    kernels.insert[grid](buckets, len(buckets), positions, keys, len(keys), KEYS_PER_PROGRAM)


def route(records: int, sources: Tensor, targets: Tensor) -> Sequence[Tensor]:
    # Sorted addresses double UVA bandwidth. The rows that need not cross the bus come last.
    indices, order = torch.maximum(sources, targets).to(index_type(records)).sort(descending=True)
    return sources, targets, order, indices.count_nonzero()


def swap(records: Tensor, parts: list[Tensor], slots: Tensor, route: Sequence[Tensor]) -> None:
    _swap(
        SWAP_PROGRAMS,
        records,
        *part_pointers(parts),
        slots,
        *route,
        RECORD=records.shape[1],
        **block_shapes(parts, SWAP_FLOATS // len([part for part in parts if part.shape[1] > 1])),
    )


def make_rows(parts: list[Tensor], slots: Tensor, new: Tensor, keys: KeyedRows) -> None:
    shapes = block_shapes(parts, MAKE_FLOATS)
    _make_rows(
        -(-len(new) // shapes["ROWS"]),
        *part_pointers(parts),
        slots,
        new,
        len(new),
        torch.bucketize(new, keys.origins[0][1:], right=True),
        *keys.origins,
        keys.scales,
        TRUE_WIDTH=keys.width,
        **shapes,
    )


def part_pointers(parts: list[Tensor]) -> list[Tensor | None]:
    """The kernels take the weights and two optimizer states, with None for an absent state."""
    return [*parts, None, None][:3]


def block_shapes(parts: list[Tensor], floats: int) -> dict[str, int]:
    """Return a kernel's widths, and power-of-two block sizes for about `floats` per program."""
    width = parts[0].shape[1]
    state = parts[-1].shape[1]
    columns, state_columns = (1 << (n - 1).bit_length() for n in (width, state))
    rows = (1 << floats.bit_length() - 1) // max(columns, state_columns)
    return {
        "WIDTH": width,
        "COLUMNS": columns,
        "STATE": state,
        "STATE_COLUMNS": state_columns,
        "ROWS": min(max(rows, 1), 1024),
    }
