"""Writes one worker's part of a checkpoint: copied out at once, and written while training goes on.

The driver collects every worker's `Written`, and then commits the manifest.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trainer.checkpoint.manifest import Chunk, ChunkKind, File, checksum
from trainer.checkpoint.staging import StagingBuffer
from trainer.checkpoint.tensor_file import FileLayout
from trainer.core import stalls
from trainer.core.errors import DivergedError, RunError
from trainer.embeddings.keyed.vocabulary import Horizon
from trainer.embeddings.plan import Shard
from trainer.embeddings.storage.store import Rows, TrainedRowStore, row_bytes
from trainer.embeddings.tables.dirty import Since, ToPublish
from trainer.io.folder import Folder, reason

HEADER_BYTES = 1024  # of a chunk, at most

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


@dataclass(frozen=True)
class Written:
    """The files of one worker's snapshot, and how long they took."""

    chunks: list[Chunk]
    others: dict[str, File]  # by the name given to `add_tensors`
    seconds: float
    trained_rows: Counter[str]  # by table, whether this save has them or an earlier one
    horizons: dict[str, Horizon]  # of the keyed tables
    fault: str | None = None  # why a file of a published version could not be written


class Snapshot:
    """One worker's files of one save, each named `<prefix>-<name>.safetensors`.

    The `add_` methods copy tensors into the staging buffer before they return. The buffer's threads
    then check that the values are finite, and write them.

    A snapshot that `is_published` has no optimizer state. Its failure to write ends no run, and is
    reported in `Written.fault`.
    """

    def __init__(
        self, buffer: StagingBuffer, folder: Folder, prefix: str, is_published: bool = False
    ) -> None:
        self._is_published = is_published
        self._fault: str | None = None
        self._buffer = buffer
        self._folder = folder
        self._prefix = prefix
        self._began = time.monotonic()
        self._chunks: list[tuple[Future[File], dict[str, object]]] = []
        self._others: dict[str, Future[File]] = {}
        self._failure: RunError | None = None
        self.trained_rows = Counter[str]()
        self.horizons: dict[str, Horizon] = {}

    def add_tensors(
        self, name: str, tensors: Mapping[str, Tensor], unbounded: Container[str] = ()
    ) -> None:
        """Save these tensors as one file. Those named in `unbounded` need not be finite."""
        copy = partial(_copy, tensors)
        self._others[name] = self._add(name, tensors, copy, f"the {name} model", unbounded)

    def add_store(self, store: TrainedRowStore, since: Since) -> None:
        """Save the rows that `since` takes, and count all that are trained, for a manifest."""
        trained = {} if since is ToPublish.CHANGED else store.trained_rows()
        for shard, count in trained.items():
            if not shard.columns.start:  # the other column shards have the same rows
                self.trained_rows[shard.table] += count
        for rows in store.take_dirty(since):
            self.add_rows(rows)

    def add_rows(self, rows: Rows) -> None:
        """Save a shard's rows, cut into chunks that fill the buffer's blocks."""
        rows = self._kept(rows)
        for part in self._cut(rows, row_bytes(rows.tensors)):
            first, last = map(int, rows.ids[part].aminmax())
            self._add_chunk("rows", rows, part, range(first, last + 1), {})

    def add_keyed(self, kind: ChunkKind, rows: Rows, last_seen: Tensor | None = None) -> None:
        """Save rows whose `ids` are keys, with any `last_seen` [ids]."""
        more = {} if last_seen is None else {"last_seen": last_seen}
        rows = self._kept(rows)
        for part in self._cut(rows, row_bytes({**rows.tensors, **more})):
            self._add_chunk(kind, rows, part, rows.shard.rows, more)

    def add_texts(
        self, shard: Shard, keys: np.ndarray, lengths: np.ndarray, data: np.ndarray
    ) -> None:
        """Save the texts of keys, given each one's length [keys] and all their bytes."""
        offsets = np.concatenate([[0], lengths.cumsum()])
        starts = offsets + (keys.itemsize + lengths.itemsize) * np.arange(len(offsets))
        start = 0
        while start < len(keys):
            least = int(starts[start + 1] - starts[start])
            capacity = self._buffer.reserve(HEADER_BYTES + least) - HEADER_BYTES
            fitting = int(starts.searchsorted(starts[start] + capacity, "right")) - 1
            end = max(fitting, start + 1)  # a text that is larger than a block gets its own file
            texts = data[offsets[start] : offsets[end]]
            arrays = {"ids": keys[start:end], "lengths": lengths[start:end], "texts": texts}
            tensors = {name: torch.tensor(array) for name, array in arrays.items()}
            file = self._add(self._chunk_name(), tensors, partial(_copy, tensors), "the ids")
            self._list_chunk(file, "texts", shard, end - start, shard.rows)
            start = end

    def written(self) -> Written:
        """Wait for the files, and raise the error of any that failed. Any thread may call this."""
        chunks = [Chunk.model_validate(dict(file.result()) | rest) for file, rest in self._chunks]
        others = {name: file.result() for name, file in self._others.items()}
        seconds = time.monotonic() - self._began
        return Written(chunks, others, seconds, self.trained_rows, self.horizons, self._fault)

    def _kept(self, rows: Rows) -> Rows:
        if self._is_published:
            return rows._replace(tensors={"weights": rows.tensors["weights"]})
        return rows

    def _cut(self, rows: Rows, size: int) -> Iterator[slice]:
        """Cut rows of `size` bytes each into parts. Add each before taking the next."""
        start = 0
        while start < len(rows.ids):
            capacity = self._buffer.reserve(HEADER_BYTES + size, _device_of(rows))
            end = start + (capacity - HEADER_BYTES) // size
            yield slice(start, end)
            start = end

    def _add_chunk(
        self, kind: ChunkKind, rows: Rows, part: slice, ids: range, more: Mapping[str, Tensor]
    ) -> None:
        """Stage a part of the rows, and of `more` tensors that have an item for each id."""
        by_id = {name: tensor[part] for name, tensor in {"ids": rows.ids, **more}.items()}
        indices = rows.indices[part]

        def gather(views: dict[str, Tensor]) -> None:
            _copy(by_id, views)
            for name, tensor in rows.tensors.items():
                if tensor.is_cpu:
                    torch.index_select(tensor, 0, indices, out=views[name])
                else:
                    views[name].copy_(tensor.index_select(0, indices))

        shard = rows.shard
        count = len(indices)
        like = {name: t[0].expand(count, *t.shape[1:]) for name, t in rows.tensors.items()}
        owner = f"the table {shard.table!r}"
        file = self._add(self._chunk_name(), by_id | like, gather, owner, source=_device_of(rows))
        self._list_chunk(file, kind, shard, count, ids)

    def _chunk_name(self) -> str:
        return f"rows{len(self._chunks)}"

    def _list_chunk(
        self, file: Future[File], kind: ChunkKind, shard: Shard, count: int, ids: range
    ) -> None:
        ranges = {
            "ids": (ids.start, ids.stop),
            "columns": (shard.columns.start, shard.columns.stop),
        }
        self._chunks.append((file, {"table": shard.table, "kind": kind, "rows": count, **ranges}))

    def _add(
        self,
        name: str,
        like: Mapping[str, Tensor],
        fill: Callable[[dict[str, Tensor]], None],
        owner: str,
        unbounded: Container[str] = (),
        source: torch.device | None = None,
    ) -> Future[File]:
        """Stage a file of tensors shaped as `like`. `owner` names them in the divergence error.

        A file of rows may wait on the `source` device that they come from.
        """
        if self._failure:
            raise self._failure
        layout = FileLayout(like)
        file = f"{self._prefix}-{name}.safetensors"

        def write(memory: Tensor) -> File:
            data = memory.numpy().data
            for key, view in layout.place(memory).items():
                if key not in unbounded and not is_finite(view):
                    self._failure = DivergedError(
                        f"Training has diverged: {owner} has values that are not finite, in "
                        f"{key}. Nothing of that state is saved."
                    )
                    raise self._failure
            try:
                if not self._fault:
                    with stalls.timed():
                        self._folder.write(file, data)
            except OSError as error:
                if not self._is_published:
                    self._failure = cannot_save(self._folder.path(file), error)
                    raise self._failure from None
                self._fault = f"cannot write {self._folder.path(file)}: {reason(error)}"
            return File(file=file, bytes=len(data), checksum=checksum(data))

        return self._buffer.add(layout.bytes, lambda x: fill(layout.views(x)), write, source)


def _device_of(rows: Rows) -> torch.device:
    return next(iter(rows.tensors.values())).device


def _copy(tensors: Mapping[str, Tensor], views: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        views[name].copy_(tensor)


def is_finite(tensor: Tensor) -> bool:
    """Check a CPU tensor on one core and without a temporary, unlike `Tensor.isfinite`.

    The floats' bits are compared as integers. A positive float is finite if it is below infinity as
    a signed integer, and a negative one if it is below minus infinity as an unsigned integer.
    """
    if not tensor.is_floating_point():
        return True
    integers = _INTEGERS[tensor.element_size()]
    signed = tensor.view(integers).numpy()
    unsigned = signed.view(f"u{signed.itemsize}")
    limits = torch.tensor([math.inf, -math.inf], dtype=tensor.dtype).view(integers).numpy()
    below_infinity = signed.max(initial=0) < limits[0]
    return bool(below_infinity and unsigned.max(initial=0) < limits.view(unsigned.dtype)[1])


def cannot_save(path: str, error: OSError) -> RunError:
    return RunError(
        f"run.dir: cannot write the checkpoint file {path}: {reason(error)}. Earlier checkpoints "
        "are unharmed."
    )
