"""Lays a checkpoint's chunks over a worker's shards, however either is cut."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from trainer.checkpoint.manifest import Chunk, Manifest
from trainer.checkpoint.tensor_file import read_ahead
from trainer.embeddings.plan import Shard
from trainer.embeddings.storage.store import RowStore
from trainer.embeddings.tables.dirty import Stamp
from trainer.io.folder import Folder


class _Use(NamedTuple):
    holder: RowStore
    shard: Shard
    # Of the shard's state that is one number a row. Below 1, it is a mean over column shards.
    share: float


def restore_rows(
    folder: Folder, manifest: Manifest, holders: Sequence[RowStore], with_state: bool, memory: int
) -> None:
    """Read only the chunks that these holders need, up to `memory` bytes ahead."""
    for number, layer in enumerate(manifest.layers):
        stamp = Stamp.IN_DELTA if number else Stamp.IN_FULL
        needed = list(_needed(manifest, layer, holders))
        files = read_ahead(folder, [chunk for chunk, _ in needed], memory)
        for (chunk, uses), tensors in zip(needed, files, strict=True):
            ids = tensors.pop("ids")
            for use in uses:
                kept = tensors if with_state else {"weights": tensors["weights"]}
                _put(use, chunk, ids, kept, stamp)


def _needed(
    manifest: Manifest, layer: list[Chunk], holders: Sequence[RowStore]
) -> Iterator[tuple[Chunk, list[_Use]]]:
    """A table's first columns come first, as they start each mean."""
    cuts = {(chunk.table, range(*chunk.columns)) for chunk in layer}
    shards: dict[str, list[tuple[RowStore, Shard]]] = {name: [] for name in manifest.tables}
    for holder in holders:
        for shard in holder.shards:
            shards[shard.table].append((holder, shard))
    means = manifest.config["optimizer"]["sparse"]["name"] == "rowwise_adagrad"
    for chunk in sorted(layer, key=lambda chunk: chunk.columns):
        uses = []
        columns = range(*chunk.columns)
        for holder, shard in shards[chunk.table]:
            if not _overlap(range(*chunk.ids), shard.rows):
                continue
            if means and (shard.table, shard.columns) not in cuts:
                uses.append(_Use(holder, shard, len(columns) / manifest.tables[shard.table].dim))
            elif _overlap(columns, shard.columns):
                uses.append(_Use(holder, shard, 1))
        if uses:
            yield chunk, uses


def _put(use: _Use, chunk: Chunk, ids: Tensor, tensors: dict[str, Tensor], stamp: Stamp) -> None:
    holder, shard, share = use
    if _overlap(range(*chunk.ids), shard.rows) != range(*chunk.ids):
        mine = (ids >= shard.rows.start) & (ids < shard.rows.stop)
        ids = ids[mine]
        tensors = {name: tensor[mine] for name, tensor in tensors.items()}
    if range(*chunk.columns) == shard.columns:
        holder.put(shard, ids, tensors, stamp)
        return
    rows = holder.get(shard, ids)
    both = _overlap(range(*chunk.columns), shard.columns)
    for name, tensor in tensors.items():
        if tensor.dim() == 1:
            rows[name] = share * tensor + (rows[name] if chunk.columns[0] else 0)
        elif both:
            rows[name][:, _within(both, shard.columns.start)] = tensor[
                :, _within(both, chunk.columns[0])
            ]
    holder.put(shard, ids, rows, stamp)


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _within(columns: range, start: int) -> slice:
    return slice(columns.start - start, columns.stop - start)
