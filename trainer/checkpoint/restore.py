"""Loads a checkpoint's rows into some shards, whichever plan the checkpoint was saved under.

Each chunk goes to every shard that overlaps it. Row-wise Adagrad's state is one number for each row
of a column shard. If the columns are now cut differently, it becomes the mean of the saved shards'
states, weighted by their widths.

A hashed table may have grown to a multiple of its saved rows. An id's row is its hash modulo the
rows, so the ids of the saved row r are now in r, r + saved rows, r + 2 * saved rows and so on. Each
of those gets a copy.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.checkpoint.contents import read_chunks
from trainer.checkpoint.manifest import Chunk, Manifest
from trainer.embeddings.plan import Shard
from trainer.embeddings.storage.store import RowStore, row_bytes
from trainer.embeddings.tables.dirty import DirtyLevel
from trainer.io.folder import Folder

COPY_BYTES = 2**22  # a smaller chunk's copies are put together, up to this size


class _Target(NamedTuple):
    """A shard that takes something from a chunk."""

    store: RowStore
    shard: Shard
    # The chunk's weight in the shard's row-wise state. Below 1, that is a mean over column shards.
    share: float
    offsets: range  # added to the chunk's ids, one for each copy that reaches into the shard


def restore_rows(
    folder: Folder,
    manifest: Manifest,
    stores: Sequence[RowStore],
    with_state: Container[str],
    memory: int,
    copies: Mapping[str, int] | None = None,
) -> None:
    """Apply the layers in order, reading only the chunks that these stores need.

    Up to `memory` bytes are read ahead. Only the tables in `with_state` get more than weights.
    `copies` names the tables to restore, with how many rows each saved row becomes. By default,
    all tables are restored as they were.
    """
    if copies is None:
        copies = dict.fromkeys(manifest.tables, 1)
    for number, layer in enumerate(manifest.layers):
        level = DirtyLevel.IN_DELTA if number else DirtyLevel.IN_FULL
        needed = list(_needed(manifest, layer, stores, with_state, copies))
        files = read_chunks(folder, manifest, [chunk for chunk, _ in needed], with_state, memory)
        for (chunk, targets), tensors in zip(needed, files, strict=True):
            ids = tensors.pop("ids")
            for target in targets:
                for its_ids, its_tensors in _rows_for(target, ids, tensors):
                    _put(target, chunk, its_ids, its_tensors, level)


def _needed(
    manifest: Manifest,
    layer: list[Chunk],
    stores: Sequence[RowStore],
    with_state: Container[str],
    copies: Mapping[str, int],
) -> Iterator[tuple[Chunk, list[_Target]]]:
    """Yield each chunk of a layer that these stores need, with its targets.

    Chunks come in the order of their columns, as the one with column 0 starts each mean.
    """
    saved_columns = {(chunk.table, range(*chunk.columns)) for chunk in layer}
    shards: dict[str, list[tuple[RowStore, Shard]]] = {name: [] for name in manifest.tables}
    for store in stores:
        for shard in store.shards:
            if shard.table in copies:
                shards[shard.table].append((store, shard))
    is_rowwise = manifest.run_config.optimizer.sparse.name == "rowwise_adagrad"
    for chunk in sorted(layer, key=lambda chunk: chunk.columns):
        targets = []
        columns = range(*chunk.columns)
        for store, shard in shards[chunk.table]:
            offsets = _offsets(chunk, shard, manifest.tables[chunk.table].rows, copies[chunk.table])
            if not offsets:
                continue
            is_recut = (shard.table, shard.columns) not in saved_columns
            if is_rowwise and is_recut and shard.table in with_state:
                share = len(columns) / manifest.tables[shard.table].dim
                targets.append(_Target(store, shard, share, offsets))
            elif _overlap(columns, shard.columns):
                targets.append(_Target(store, shard, 1, offsets))
        if targets:
            yield chunk, targets


def _offsets(chunk: Chunk, shard: Shard, saved_rows: int, copies: int) -> range:
    """Return the multiples of `saved_rows` that shift the chunk's range of ids onto the shard."""
    lowest = chunk.ids[0]
    highest = chunk.ids[1] - 1
    first = max(-((highest - shard.rows.start) // saved_rows), 0)
    return range(first * saved_rows, min(shard.rows.stop - lowest, copies * saved_rows), saved_rows)


def _rows_for(
    target: _Target, ids: Tensor, tensors: dict[str, Tensor]
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """Yield the ids and tensors of a chunk's rows that lie in the shard, a few copies at a time."""
    rows = target.shard.rows
    at_once = max(COPY_BYTES // (len(ids) * row_bytes(tensors)), 1)
    for start in range(0, len(target.offsets), at_once):
        offsets = target.offsets[start : start + at_once]
        shifted = torch.tensor(offsets)[:, None] + ids  # [copies, the chunk's rows]
        in_shard = (shifted >= rows.start) & (shifted < rows.stop)
        if len(offsets) == 1 and in_shard.all():  # the usual case, which copies no tensor
            yield shifted[0], tensors
        else:
            _, sources = in_shard.nonzero(as_tuple=True)
            yield shifted[in_shard], {name: tensor[sources] for name, tensor in tensors.items()}


def _put(
    target: _Target, chunk: Chunk, ids: Tensor, tensors: dict[str, Tensor], level: DirtyLevel
) -> None:
    """Write some of a chunk's rows to the target's shard, keeping its other columns."""
    store, shard, share, _ = target
    if range(*chunk.columns) == shard.columns:
        store.put(shard, ids, tensors, level)
        return
    rows = store.get(shard, ids)
    shared = _overlap(range(*chunk.columns), shard.columns)
    for name, tensor in tensors.items():
        if tensor.dim() == 1:  # row-wise state
            rows[name] = share * tensor + (rows[name] if chunk.columns[0] else 0)
        elif shared:
            values = tensor[:, _within(shared, chunk.columns[0])]
            rows[name][:, _within(shared, shard.columns.start)] = values
    store.put(shard, ids, rows, level)


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _within(columns: range, start: int) -> slice:
    """Return a table's `columns` as a slice of a tensor that begins at column `start`."""
    return slice(columns.start - start, columns.stop - start)
