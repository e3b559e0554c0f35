"""A row's initial value. Checkpoints leave out untouched rows, so this can never change.

    key   = the first 8 bytes of SHA-256("{seed}:{table}"), little-endian
    bits  = mix(mix(key + row * GOLDEN) + (column + 1) * GOLDEN)
    value = float32(the top 24 bits, signed) * float32(scale / 2**23)

The values are uniform in [-scale, scale), and the same bit for bit on every device.
"""

import hashlib
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from trainer.core.hashing import GOLDEN, MIX_LAST_SHIFT, MIX_ROUNDS


def initial_rows(seed: int, table: str, scale: float, rows: Tensor, columns: range) -> Tensor:
    """Return [len(rows), len(columns)] float32 values, on the device of the int64 `rows`."""
    key = table_key(seed, table)
    places = torch.arange(columns.start + 1, columns.stop + 1, device=rows.device)
    bits = _mix(_mix(rows * _signed(GOLDEN) + key)[:, None] + places * _signed(GOLDEN))
    return (bits >> 40).float() * (scale / 2**23)


def fill_initial(
    weights: Tensor, seed: int, table: str, scale: float, rows: range, columns: range
) -> None:
    """Give a shard's weights their values before training."""
    for block in row_blocks(len(rows), len(columns), weights.device):
        numbers = torch.arange(rows[block].start, rows[block].stop, device=weights.device)
        weights[block] = initial_rows(seed, table, scale, numbers, columns)


def table_key(seed: int, table: str) -> int:
    digest = hashlib.sha256(f"{seed}:{table}".encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def row_blocks(rows: int, width: int, device: torch.device) -> Iterator[slice]:
    """Cut a shard's rows into blocks whose temporaries stay small: in cache, on a CPU."""
    step = max((2**17 if device.type == "cpu" else 2**24) // width, 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def _mix(words: Tensor) -> Tensor:
    """`hashing.mix` in place, on signed words."""
    for shift, multiplier in MIX_ROUNDS:
        words ^= _shift_right(words, shift)
        words *= _signed(multiplier)
    words ^= _shift_right(words, MIX_LAST_SHIFT)
    return words


def _shift_right(words: Tensor, bits: int) -> Tensor:
    return (words >> bits).bitwise_and_(2 ** (64 - bits) - 1)


def _signed(word: int) -> int:
    return word - 2**64 if word >= 2**63 else word


class KeyedRows(Protocol):
    """The rows of several shards under one numbering, as far as their initial values go."""

    width: int
    origins: Tensor  # [4, shards]: each one's first key, first row, first column and table key
    scales: Tensor  # [shards]

    def initial(self, keys: Tensor) -> Tensor:
        """Return the rows' weights before training, [keys, width]."""
