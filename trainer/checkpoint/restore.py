"""Loads a checkpoint's rows into some shards, whichever plan the checkpoint was saved under.

Each chunk goes to every shard that overlaps it. Row-wise Adagrad's state is one number for each row
of a column shard. If the columns are now cut differently, it becomes the mean of the saved shards'
states, weighted by their widths.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from trainer.checkpoint.manifest import Chunk, Manifest
from trainer.checkpoint.tensor_file import read_ahead
from trainer.embeddings.plan import Shard
from trainer.embeddings.storage.store import RowStore
from trainer.embeddings.tables.dirty import DirtyLevel
from trainer.io.folder import Folder


class _Target(NamedTuple):
    """A shard that takes something from a chunk."""

    store: RowStore
    shard: Shard
    # The chunk's weight in the shard's row-wise state. Below 1, that is a mean over column shards.
    share: float


def restore_rows(
    folder: Folder, manifest: Manifest, stores: Sequence[RowStore], with_state: bool, memory: int
) -> None:
    """Apply the layers in order, reading only the chunks that these stores need.

    Up to `memory` bytes are read ahead. Without `with_state`, only the weights are restored.
    """
    for number, layer in enumerate(manifest.layers):
        level = DirtyLevel.IN_DELTA if number else DirtyLevel.IN_FULL
        needed = list(_needed(manifest, layer, stores, with_state))
        files = read_ahead(folder, [chunk for chunk, _ in needed], memory)
        for (chunk, targets), tensors in zip(needed, files, strict=True):
            ids = tensors.pop("ids")
            for target in targets:
                kept = tensors if with_state else {"weights": tensors["weights"]}
                _put(target, chunk, ids, kept, level)


def _needed(
    manifest: Manifest, layer: list[Chunk], stores: Sequence[RowStore], with_state: bool
) -> Iterator[tuple[Chunk, list[_Target]]]:
    """Yield each chunk of a layer that these stores need, with its targets.

    Chunks come in the order of their columns, as the one with column 0 starts each mean.
    """
    saved_columns = {(chunk.table, range(*chunk.columns)) for chunk in layer}
    shards: dict[str, list[tuple[RowStore, Shard]]] = {name: [] for name in manifest.tables}
    for store in stores:
        for shard in store.shards:
            shards[shard.table].append((store, shard))
    is_rowwise = manifest.config["optimizer"]["sparse"]["name"] == "rowwise_adagrad"
    for chunk in sorted(layer, key=lambda chunk: chunk.columns):
        targets = []
        columns = range(*chunk.columns)
        for store, shard in shards[chunk.table]:
            if not _overlap(range(*chunk.ids), shard.rows):
                continue
            if with_state and is_rowwise and (shard.table, shard.columns) not in saved_columns:
                share = len(columns) / manifest.tables[shard.table].dim
                targets.append(_Target(store, shard, share))
            elif _overlap(columns, shard.columns):
                targets.append(_Target(store, shard, 1))
        if targets:
            yield chunk, targets


def _put(
    target: _Target, chunk: Chunk, ids: Tensor, tensors: dict[str, Tensor], level: DirtyLevel
) -> None:
    """Write the part of a chunk that lies in the target's shard, keeping its other columns."""
    store, shard, share = target
    if _overlap(range(*chunk.ids), shard.rows) != range(*chunk.ids):
        in_shard = (ids >= shard.rows.start) & (ids < shard.rows.stop)
        ids = ids[in_shard]
        tensors = {name: tensor[in_shard] for name, tensor in tensors.items()}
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
