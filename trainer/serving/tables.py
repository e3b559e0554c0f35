"""An export's embedding tables: memory-mapped files, and the updates that lie over them.

Nothing here is ever changed. An update makes a new table, which shares the old one's memory. As in
a log-structured merge tree, updates are merged until each is much smaller than the one before it,
so a lookup searches only a few. The files are never merged with, nor read before a row is needed.
"""

import ctypes
import mmap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from trainer.core.errors import UserError
from trainer.core.hashing import NO_INDEX, find_keys
from trainer.io.tensor_header import read_header
from trainer.serving.files import mapped
from trainer.serving.lookup_kernels import SEGMENT, TABLE, Encoding
from trainer.serving.spec import TableEntry, refusing_damage

GROWTH = 8  # after merging, each update has at least this many times the rows of the next
# A table of more files than this is read from disk a page at a time. Otherwise the system reads
# ahead, which soon has a small table in memory, but would make a large one's rows 100 times dearer.
FEW_FILES = 8
NO_HORIZON = (-(2**31), -(2**63))
CPU = torch.device("cpu")

_libc = ctypes.CDLL(None)

_CODES = {"fp32": "F32", "fp16": "F16", "int8": "I8"}
_DTYPES = {"F32": "f4", "F16": "f2", "I8": "i1", "I32": "i4", "I64": "i8"}
_ENCODINGS = {"f4": Encoding.FP32, "f2": Encoding.FP16, "i1": Encoding.INT8}
_ARRAYS = ("ids", "weights", "scale", "offset", "last_seen")


@dataclass(frozen=True)
class TableUpdate:
    """What has changed in one table since the version that is served."""

    ids: np.ndarray  # int64, distinct and rising: rows, or a keyed table's keys; there may be none
    weights: np.ndarray  # [ids, dim], fp32 or fp16
    # The rest are for a keyed table.
    last_seen: np.ndarray | None = None  # [ids], int32: the step in which each last came
    unknown: np.ndarray | None = None  # [dim]: the row of unknown ids, if it has changed
    horizon: tuple[int, int, int] | None = None  # an id at or below it reads the unknown row


@dataclass(frozen=True)
class Segment:
    """Some rows of a table in rising order: one file, or one update.

    `arrays` are named as the tensors of an export's file. A table on a GPU has `copies` there.
    """

    arrays: Mapping[str, np.ndarray]
    first: int  # its first id
    copies: Mapping[str, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.arrays["weights"])

    def on(self, device: torch.device) -> Self:
        if device == CPU:
            return self
        copies = {name: torch.tensor(x, device=device) for name, x in self.arrays.items()}
        return replace(self, copies=copies)

    def described(self) -> tuple[int, ...]:
        """Return the fields of its `SEGMENT` record."""
        addresses = {name: x.ctypes.data for name, x in self.arrays.items()}
        addresses |= {name: x.data_ptr() for name, x in self.copies.items()}
        encoding = _ENCODINGS[self.arrays["weights"].dtype.str[1:]]
        return self.first, len(self), encoding, *(addresses.get(x, 0) for x in _ARRAYS)


@dataclass(frozen=True)
class Table:
    """One table on one device. An id reads the newest segment that has it.

    An id that none has, or that is evicted, reads the `unknown` row or else its initial values.
    """

    name: str
    entry: TableEntry
    device: torch.device
    files: tuple[Segment, ...]
    described_files: np.ndarray  # their `SEGMENT` records, of which there may be thousands
    initial: tuple[int, int, bool]  # the last three fields of a `TABLE` record
    unknown: Tensor | None
    updates: tuple[Segment, ...] = ()  # the newest first
    horizon: tuple[int, int] = NO_HORIZON

    @classmethod
    def open(cls, folder: Path, name: str, entry: TableEntry) -> Self:
        """Map a table's files, and check their headers against its entry in the spec."""
        files = []
        rows = 0
        for file in entry.files:
            with refusing_damage(folder / file):
                arrays = _mapped(folder / file, entry)
            if count := len(arrays["weights"]):
                files.append(Segment(arrays, rows if entry.whole else int(arrays["ids"][0])))
            rows += count
        is_keyed = entry.ids == "keyed"
        if (entry.whole or is_keyed) and rows != entry.rows:
            raise ValueError(f"the table {name!r} has {entry.rows:,} rows, and its files {rows:,}")
        initial = 0, 0, False
        unknown = None
        if is_keyed and not entry.whole and len(entry.unknown or ()) == entry.dim:
            unknown = torch.tensor(entry.unknown, dtype=torch.float32)
        elif not is_keyed and entry.initial:
            key = np.uint64(int(entry.initial.key, 16)).view(np.int64)
            unit = np.float32(entry.initial.scale / 2**23).view(np.int32)
            initial = int(key), int(unit), entry.initial.precision == "fp16"
        else:
            raise ValueError(f"the table {name!r} does not say what its other ids read")
        return cls(name, entry, CPU, tuple(files), _described(files), initial, unknown)

    @property
    def bytes(self) -> int:
        """The size of its files' tensors."""
        return sum(x.nbytes for file in self.files for x in file.arrays.values())

    def touch(self) -> None:
        """Read a byte of each page of its files, so that no request waits for them."""
        for file in self.files:
            for array in file.arrays.values():
                array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].max()

    def on(self, device: torch.device) -> Self:
        """Return a table that has just been opened with its rows copied to a GPU."""
        for file in self.files:
            for array in file.arrays.values():
                _advise(array, mmap.MADV_SEQUENTIAL)
        files = tuple(file.on(device) for file in self.files)
        unknown = None if self.unknown is None else self.unknown.to(device)
        described = _described(files)
        return replace(self, device=device, files=files, described_files=described, unknown=unknown)

    def updated(self, update: TableUpdate) -> Self:
        """Return the table with a copy of the update."""
        self._check(update)
        horizon = update.horizon[:2] if update.horizon else self.horizon
        unknown = self.unknown
        if update.unknown is not None:
            unknown = torch.tensor(update.unknown, dtype=torch.float32, device=self.device)
        updates = list(self.updates)
        if len(update.ids):
            arrays = {"ids": update.ids.copy(), "weights": update.weights.copy()}
            if update.last_seen is not None:
                arrays["last_seen"] = update.last_seen.copy()
            while updates and len(updates[0]) < GROWTH * len(arrays["ids"]):
                arrays = _merged(updates.pop(0).arrays, arrays, horizon)
            updates.insert(0, Segment(arrays, int(arrays["ids"][0])).on(self.device))
        return replace(self, updates=tuple(updates), unknown=unknown, horizon=horizon)

    def _check(self, update: TableUpdate) -> None:
        ids = update.ids
        dim = self.entry.dim
        seen = update.last_seen
        fault = None
        if ids.dtype != np.int64 or ids.ndim != 1 or (ids[1:] <= ids[:-1]).any():
            fault = "its ids are not rising int64 numbers"
        elif update.weights.shape != (len(ids), dim) or update.weights.dtype not in ("f4", "f2"):
            fault = f"its weights are not [{len(ids)}, {dim}] in fp32 or fp16"
        elif self.unknown is None:
            if seen is not None or update.unknown is not None or update.horizon:
                fault = "it is that of a keyed table"
            elif len(ids) and not 0 <= ids[0] <= ids[-1] < self.entry.rows:
                fault = f"it has rows beyond the table's {self.entry.rows:,}"
        elif len(ids) and (seen is None or seen.shape != ids.shape or seen.dtype != np.int32):
            fault = "it does not have an int32 last_seen for each id"
        elif update.unknown is not None and update.unknown.shape != (dim,):
            fault = f"its unknown row is not [{dim}]"
        elif update.horizon and not all("last_seen" in file.arrays for file in self.files):
            fault = "it evicts ids, and the export's files have no last_seen"
        if fault:
            raise UserError(f"The update of the table {self.name!r} does not fit: {fault}.")


def describe(tables: Sequence[Table], device: torch.device) -> tuple[np.ndarray, np.ndarray]:
    """Return the `TABLE` and `SEGMENT` records for a device. They point into the tables."""
    records = []
    segments = [np.empty(0, SEGMENT)]
    end = 0
    for table in tables:
        segments += [_described(table.updates), table.described_files]
        start = end
        files = start + len(table.updates)
        end = files + len(table.files)
        unknown = 0 if table.unknown is None else table.unknown.data_ptr()
        dim = table.entry.dim if table.device == device else 0
        records.append((dim, start, files, end, unknown, *table.horizon, *table.initial))
    # As plain numbers, since numpy is slow to compare the types of records.
    joined = np.concatenate([x.view(np.int64) for x in segments])
    return np.array(records, TABLE), joined.view(SEGMENT)


def _described(segments: Sequence[Segment]) -> np.ndarray:
    return np.array([segment.described() for segment in segments], SEGMENT)


def _mapped(path: Path, entry: TableEntry) -> dict[str, np.ndarray]:
    """Return a file's tensors as views of a map, of which only the header is read."""
    data = mapped(path)
    if len(entry.files) > FEW_FILES:
        _advise(data, mmap.MADV_RANDOM)
    header = read_header(data.data)
    rows = header["weights"].shape[0]
    wanted = {"weights": (_CODES[entry.precision], [rows, entry.dim])}
    if not entry.whole:
        wanted["ids"] = "I64", [rows]
    if entry.precision == "int8":
        wanted |= dict.fromkeys(["scale", "offset"], ("F32", [rows]))
    if "last_seen" in header:
        wanted["last_seen"] = "I32", [rows]
    if entry.whole and "ids" in header:
        raise ValueError("it has only some rows of a table that should be whole")
    arrays = {}
    for name, (code, shape) in wanted.items():
        if name not in header or (header[name].dtype, header[name].shape) != (code, shape):
            raise ValueError(f"it has no tensor {name!r} of the type {code} and the shape {shape}")
        arrays[name] = data[header[name].bytes].view(_DTYPES[code]).reshape(shape)
    return arrays


def _advise(data: np.ndarray, advice: int) -> None:
    """Tell the system how some bytes of a map will be read. It is free to ignore that."""
    start = data.ctypes.data - data.ctypes.data % mmap.PAGESIZE
    size = data.ctypes.data + data.nbytes - start
    _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)


def _merged(
    older: Mapping[str, np.ndarray], newer: Mapping[str, np.ndarray], horizon: tuple[int, int]
) -> dict[str, np.ndarray]:
    """Return the rows of two updates, less the older one's that are replaced or evicted.

    Dropping an evicted row uncovers no other, as any earlier row of its id was last seen earlier.
    numpy does all of this without the GIL.
    """
    is_kept = find_keys(newer["ids"], older["ids"]) == NO_INDEX
    if "last_seen" in older:
        step, key = horizon
        is_kept &= older["last_seen"] - (older["ids"] <= key).astype(np.int64) >= step
    kept = np.flatnonzero(is_kept)
    rows = np.concatenate([kept, len(is_kept) + np.arange(len(newer["ids"]))])
    order = np.concatenate([older["ids"].take(kept), newer["ids"]]).argsort(kind="stable")
    rows = rows.take(order)
    return {name: np.concatenate([older[name], x]).take(rows, axis=0) for name, x in newer.items()}
