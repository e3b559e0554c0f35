"""Initial values of embedding rows, as a pure function of the seed, table, row and column.

Checkpoints leave out the rows that training has not touched, so this function can never change:

    key   = the first 8 bytes of SHA-256("{seed}:{table}"), little-endian
    bits  = mix(mix(key + row * GOLDEN) + (column + 1) * GOLDEN)
    value = float32(the top 24 bits, signed) * float32(scale / 2**23)

`mix` and `GOLDEN` are those of `core/hashing.py`. The values are uniform in [-scale, scale), and
the same bit for bit on every device. In a keyed table, an id's 64-bit key stands for `row`.
"""

import hashlib
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from trainer.core.hashing import GOLDEN, MIX_LAST_SHIFT, MIX_ROUNDS


def initial_rows(seed: int, table: str, scale: float, rows: Tensor, columns: range) -> Tensor:
    """Return [len(rows), len(columns)] float32 values, on the device of the int64 `rows`."""
    return initial_values(seeds_of(table_key(seed, table), rows), scale, columns)


def seeds_of(key: int | Tensor, rows: Tensor) -> Tensor:
    """Return `key + row * GOLDEN` for int64 `rows`, which is all that their values depend on."""
    return rows * _signed(GOLDEN) + key


def initial_values(seeds: Tensor, scale: float | Tensor, columns: range) -> Tensor:
    """Return the rows of these `seeds_of`. A `scale` for each is float64, and [rows, 1]."""
    column_numbers = torch.arange(columns.start + 1, columns.stop + 1, device=seeds.device)
    bits = _mix(_mix(seeds.clone())[:, None] + column_numbers * _signed(GOLDEN))
    unit = scale / 2**23
    return (bits >> 40).float() * (unit.float() if isinstance(unit, Tensor) else unit)


def fill_initial(
    weights: Tensor, seed: int, table: str, scale: float, rows: range, columns: range
) -> None:
    """Fill a shard's `weights` [len(rows), len(columns)] with their initial values."""
    for block in row_blocks(len(rows), len(columns), weights.device):
        row_ids = torch.arange(rows[block].start, rows[block].stop, device=weights.device)
        weights[block] = initial_rows(seed, table, scale, row_ids, columns)


def table_key(seed: int, table: str) -> int:
    """Return the `key` of the formula above, as a signed 64-bit integer."""
    digest = hashlib.sha256(f"{seed}:{table}".encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def row_blocks(rows: int, width: int, device: torch.device) -> Iterator[slice]:
    """Split `range(rows)` into slices whose temporaries stay small, and on a CPU fit its cache."""
    step = max((2**17 if device.type == "cpu" else 2**24) // width, 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def id_hashes(keys: Tensor) -> Tensor:
    """Return `hashing.hash_rows` before its remainder is taken, on the device of the `keys`."""
    return _shift_right(_mix(keys + _signed(GOLDEN)), 1)


def _mix(words: Tensor) -> Tensor:
    """`hashing.mix` in place, on int64, as torch has no unsigned arithmetic on a GPU."""
    for shift, multiplier in MIX_ROUNDS:
        words ^= _shift_right(words, shift)
        words *= _signed(multiplier)
    words ^= _shift_right(words, MIX_LAST_SHIFT)
    return words


def _shift_right(words: Tensor, bits: int) -> Tensor:
    """A logical shift. On int64, `>>` alone would copy the sign bit."""
    return (words >> bits).bitwise_and_(2 ** (64 - bits) - 1)


def _signed(word: int) -> int:
    return word - 2**64 if word >= 2**63 else word


class KeyedRows(Protocol):
    """What it takes to initialise rows by key: a number that runs through several shards' rows."""

    width: int
    origins: Tensor  # [4, shards]: each shard's first key, first row, first column and `table_key`
    scales: Tensor  # [shards]: each table's scale / 2**23

    def initial(self, keys: Tensor) -> Tensor:
        """Return the rows' weights before training, [keys, width]."""
