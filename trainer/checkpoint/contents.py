"""Reads each kind of file that a checkpoint has, and refuses one that is not what its listing says.

A checksum shows only that a file is as it was written, perhaps by another tool. Kernels index
memory with these ids, and torch would silently broadcast a tensor of another shape. Every refusal
is a `CorruptCheckpointError`.
"""

from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from trainer.checkpoint.manifest import Chunk, CorruptCheckpointError, File, Manifest
from trainer.checkpoint.tensor_file import read_ahead, read_file, read_verified
from trainer.data.catalogue import AS_LABEL, KEY, POPULARITY, Catalogue
from trainer.embeddings.tables.row_layout import DTYPES, RowLayout
from trainer.io.folder import Folder


def read_chunks(
    folder: Folder,
    manifest: Manifest,
    chunks: Iterable[Chunk],
    with_state: Container[str],
    memory: int,
) -> Iterator[dict[str, Tensor]]:
    """Yield the tensors of each of a checkpoint's chunks, reading up to `memory` bytes ahead.

    Only the tables in `with_state` get their optimizer state.
    """
    saved_optimizer = manifest.run_config.optimizer.sparse.name

    def read(chunk: Chunk) -> dict[str, Tensor]:
        table = manifest.tables[chunk.table]
        optimizer = saved_optimizer if chunk.table in with_state else "sgd"  # which has no state
        layout = RowLayout(optimizer, len(range(*chunk.columns)), DTYPES[table.precision])
        row = layout.views(torch.empty(0, layout.floats))
        return checked_chunk(chunk, read_file(folder, chunk), row, is_keyed=bool(table.horizon))

    return read_ahead(chunks, read, memory)


def checked_chunk(
    chunk: Chunk, tensors: Mapping[str, Tensor], row: Mapping[str, Tensor], is_keyed: bool
) -> dict[str, Tensor]:
    """Return the tensors that a chunk of its kind must have, and no others.

    `row` has an empty tensor [0, ...] of the right type for each wanted part of a row.
    """
    integers = torch.empty(0, dtype=torch.int32)
    wanted = {"ids": integers.long()} | {
        "rows": {**row, "last_seen": integers} if is_keyed else dict(row),
        "unknown": dict(row),
        "counts": {"counts": integers, "last_seen": integers},
        "texts": {"lengths": integers},
    }[chunk.kind]
    found = {}
    with _refusing(chunk):
        for name, like in wanted.items():
            found[name] = _tensor(tensors, name, like.dtype, [chunk.rows, *like.shape[1:]])
        _check_ids(chunk, found["ids"].numpy(), is_keyed)
        if chunk.kind == "counts" and found["counts"].numpy().min() < 1:
            raise ValueError("it has a count below 1")
        if chunk.kind == "texts":
            lengths = found["lengths"].numpy()
            found["texts"] = _tensor(tensors, "texts", torch.uint8, [int(lengths.sum())])
            _check_texts(lengths, found["texts"].numpy())
    return found


def read_dense_file(folder: Folder, file: File) -> dict[str, Tensor]:
    """Return the dense model's `model/NAME`, and any `optimizer/NAME/KIND`."""
    tensors = read_file(folder, file)
    with _refusing(file):
        for key in (key for key in tensors if key.startswith("optimizer/")):
            name, _, kind = key.removeprefix("optimizer/").rpartition("/")
            weights = tensors.get(f"model/{name}")
            if weights is None or tensors[key].shape != (() if kind == "step" else weights.shape):
                raise ValueError(f"its tensor {key!r:.200} does not fit the weights")
    return tensors


def read_generators(folder: Folder, file: File) -> dict[str, Tensor]:
    """Return the state of a worker's random generators, as `random_state` gave it."""
    state = read_file(folder, file)
    with _refusing(file, LookupError, TypeError, RuntimeError):
        torch.Generator().set_state(state["cpu"].clone())
    return state


def read_catalogue(folder: Folder, file: File) -> Catalogue:
    """Return a retrieval model's items."""
    data = read_verified(folder, file)
    with _refusing(file, LookupError, OSError, pa.ArrowException):
        catalogue = Catalogue.from_bytes(data)
        catalogue.table.validate(full=True)
        own = catalogue.table.select([0, 1, 2, 3])
        counted = pa.schema(dict.fromkeys([KEY, AS_LABEL, POPULARITY], pa.int64()))
        if own.select([0, 1, 2]).schema != counted or any(x.null_count for x in own.columns):
            raise ValueError("it does not start with the columns of a catalogue")
        if len(set(catalogue.table.column_names)) < catalogue.table.num_columns:
            raise ValueError("it has a column twice")
        if not len(catalogue) or (catalogue.keys[1:] <= catalogue.keys[:-1]).any():
            raise ValueError("its keys do not rise")
    return catalogue


@contextmanager
def _refusing(file: File, *kinds: type[Exception]) -> Iterator[None]:
    faults: tuple[type[Exception], ...] = ValueError, *kinds
    try:
        yield
    except faults as error:
        raise CorruptCheckpointError(file.file, f"is malformed: {error!s:.300}") from None


def _tensor(
    tensors: Mapping[str, Tensor], name: str, dtype: torch.dtype, shape: list[int]
) -> Tensor:
    tensor = tensors.get(name)
    if tensor is None or tensor.dtype != dtype or list(tensor.shape) != shape:
        raise ValueError(f"it has no tensor {name!r} of the type {dtype} and the shape {shape}")
    return tensor


def _check_ids(chunk: Chunk, ids: np.ndarray, is_keyed: bool) -> None:
    rising = np.sort(ids)
    if (rising[1:] == rising[:-1]).any():
        raise ValueError("it has an id twice")
    first, stop = chunk.ids
    if not is_keyed and not first <= rising[0] <= rising[-1] < stop:
        raise ValueError(f"it has rows outside its range, {first:,} to {stop - 1:,}")


def _check_texts(lengths: np.ndarray, data: np.ndarray) -> None:
    offsets = np.concatenate([[0], lengths.cumsum()])
    try:
        buffers = map(pa.py_buffer, (offsets, data))
        pa.LargeStringArray.from_buffers(len(lengths), *buffers).validate(full=True)
    except pa.ArrowException:
        raise ValueError("its texts are not UTF-8 of the lengths that it gives") from None
