"""The rows of disk tables: a bounded host cache in front of a log, and the scratch pad."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.embeddings.record import Record
from trainer.embeddings.tiers.entries import CPU, Entries
from trainer.embeddings.tiers.log import Log
from trainer.embeddings.tiers.memory import HostMemory
from trainer.embeddings.tiers.slots import Moves
from trainer.errors import RunError

BLOCK_BYTES = 2**20  # rows are copied this much at a time, which bounds the temporaries
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Found(NamedTuple):
    """A batch's moves on the host. Its n-th move has place n in its half of the scratch pad."""

    half: Tensor
    incoming: Tensor
    outgoing: Tensor
    entries: Tensor
    positions: Tensor  # of the incoming rows that are in the file


class Fetched(NamedTuple):
    half: Tensor
    sources: Tensor
    targets: Tensor
    outgoing: Tensor
    read: Tensor  # how many rows came from disk, and how many bytes were read ahead


class DiskStore:
    """Rows enter the host cache as they leave the device's, and go to disk in the order they came.

    The store keeps its copy of a row that is on the device, so a row that was only read is dropped.
    To keep the disk busy, a batch's rows are read while the batch before it is swapped and written
    back. `fetch` then replaces those that have changed meanwhile.
    """

    def __init__(
        self, folder: str | None, record: Record, host_rows: int, device: torch.device
    ) -> None:
        self._folder, self._device, self._floats = folder, device, record.floats
        self._block = max(BLOCK_BYTES // record.bytes, 1)
        self.scratch_pad = [HostMemory(0, record.floats, device) for _ in range(2)]
        self._half = 0
        self._outgrown: list[HostMemory] = []
        self.entries = Entries()
        self.log = Log(folder, record.floats, self.entries)
        self._cache = HostMemory(host_rows, record.floats, CPU).records.numpy()
        self._cached = np.zeros(host_rows + 1, np.int64)  # the entry at each place
        self._admitted = 0

    def find(self, moves: Moves) -> Found:
        """This is where the host waits to learn a count."""
        count, self._half = int(moves.incoming.count_nonzero()), 1 - self._half
        incoming, outgoing = (keys[:count].to(CPU, copy=True) for keys in moves[1:3])
        if count > self.scratch_pad[self._half].places:
            if self._device.type != "cpu":  # unpinning it would stop the whole device
                self._outgrown.append(self.scratch_pad[self._half])
            self.scratch_pad[self._half] = HostMemory(4 * count, self._floats, self._device)
        self.scratch_pad[self._half].pin(count)

        entries = self.entries.find(incoming.numpy())
        where = self.entries.where[entries]
        known = map(torch.from_numpy, (entries, where * self.log.in_file(where)))
        return Found(torch.tensor(self._half), incoming, outgoing, *known)

    def read_ahead(self, found: Found) -> Tensor:
        entries, positions = found.entries.numpy(), found.positions.numpy()
        (at,) = positions.nonzero()
        with self._explained("read"):
            return torch.tensor(
                self.log.read_file(entries[at], positions[at], self._pad(found), at)
            )

    def fetch(self, found: Found, bytes_read: Tensor) -> Fetched:
        """Put the rest of the incoming rows into the scratch pad."""
        pad, entries = self._pad(found), found.entries.numpy().copy()
        entries[entries == 0] = self.entries.find(found.incoming.numpy()[entries == 0])
        where = self.entries.where[entries]
        for at in self._blocks(where < 0):
            pad[at] = self._cache[-where[at]]
        (at,) = np.nonzero((where > 0) & (where != found.positions.numpy()))
        with self._explained("read"):
            self.log.read(entries[at], pad, at)

        places = torch.arange(1, len(entries) + 1)
        sources, targets = places * torch.from_numpy(entries != 0), places * (found.outgoing != 0)
        if self._device.type != "cpu":
            sources, targets = sources.pin_memory(), targets.pin_memory()
        read = torch.tensor([np.count_nonzero(where > 0), int(bytes_read)])
        return Fetched(found.half, sources, targets, found.outgoing, read)

    def write_back(self, evicted: Fetched) -> None:
        """Store the rows that the device has left in the scratch pad."""
        self.log.recycle()
        pad, keys = self._pad(evicted), evicted.outgoing.numpy()
        stored = np.zeros_like(keys)
        stored[keys != 0] = self.entries.add(keys[keys != 0])
        for at in self._blocks(keys != 0):
            entries = stored[at]
            cached = self.entries.where[entries] < 0
            self._cache[-self.entries.where[entries[cached]]] = pad[at[cached]]
            with self._explained("write"):
                self._admit(entries[~cached], pad[at[~cached]])

    def stored(self, rows: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield all keys and their records, at most `rows` at a time."""
        end = min(self._admitted + 1, len(self._cache))
        for start in range(1, end, rows):
            block = slice(start, min(start + rows, end))
            yield self.entries.keys(self._cached[block]), torch.from_numpy(self._cache[block])
        with self._explained("read"):
            for entries, floats in self.log.scan():
                parts = self.entries.keys(entries).split(rows), torch.from_numpy(floats).split(rows)
                yield from zip(*parts, strict=True)

    def _admit(self, entries: np.ndarray, floats: np.ndarray) -> None:
        """Rows that the host cache could not hold even if it were empty go straight to disk."""
        self.log.forget(entries)
        size = len(self._cache) - 1
        self.log.append(entries[size:], floats[size:])
        entries, floats = entries[:size], floats[:size]
        places = (self._admitted + np.arange(len(entries))) % max(size, 1) + 1
        taken = places[self._cached[places] != 0]
        self.log.append(self._cached[taken], self._cache[taken])
        self._cache[places], self._cached[places] = floats, entries
        self.entries.where[entries] = -places
        self._admitted += len(entries)

    def _pad(self, batch: Found | Fetched) -> np.ndarray:
        return self.scratch_pad[int(batch.half)].records.numpy()[1:]

    def _blocks(self, chosen: np.ndarray) -> Iterator[np.ndarray]:
        at = np.flatnonzero(chosen)
        return (at[start : start + self._block] for start in range(0, len(at), self._block))

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Free some space" if error.errno in _FULL else "Check the disk"
            raise RunError(
                f"storage.dir: cannot {verb} rows in {self._folder}: {error.strerror}. "
                f"{remedy}, or choose another. Saved checkpoints are unharmed."
            ) from None
