"""Saves and restores keyed tables. A checkpoint knows their rows by key, and never by number.

A layer has what has changed since the one before, in chunks of four kinds:

    rows     ids, last_seen, and the weights and optimizer state
    unknown  the row that all other ids share
    counts   ids, last_seen and counts, of the ids that have no row yet
    texts    ids, lengths, and the texts' bytes, of text ids that have got a row

Removals take no chunk. A saved id is gone if its `last_seen` lies beyond the table's `Horizon`.
"""

from collections import Counter
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import replace
from itertools import chain, product

import numpy as np
import torch
from torch import Tensor

from trainer.checkpoint.contents import read_chunks
from trainer.checkpoint.manifest import Chunk, Manifest
from trainer.checkpoint.restore_point import RestorePoint
from trainer.checkpoint.writer import Snapshot
from trainer.embeddings.keyed.admission import Admission
from trainer.embeddings.keyed.hash_ranges import by_shard, is_held
from trainer.embeddings.keyed.store import FREE, KeyedStore
from trainer.embeddings.keyed.texts import as_arrays, from_arrays
from trainer.embeddings.keyed.vocabulary import Entries, Horizon
from trainer.embeddings.plan import Shard
from trainer.embeddings.storage.store import Rows, TrainedRowStore
from trainer.embeddings.tables.dirty import DirtyLevel, Since, ToPublish
from trainer.io.folder import Folder

COUNT_BYTES = 16  # of an id without a row
TEXT_BYTES = 24  # a guess for each text, which only decides the kind of a save


def keyed_bytes(admission: Admission) -> Counter[DirtyLevel]:
    """Return about how many bytes of a worker's keyed shards each kind of save would write."""
    sizes = Counter[DirtyLevel]()
    for group, store in admission.stores.items():
        sizes.update(group.store.dirty_bytes())
        for since in DirtyLevel:
            sizes[since] += TEXT_BYTES * store.texts.dirty.count(since)
        for since, vocabulary in product(DirtyLevel, store.vocabularies.values()):
            counted = vocabulary.counts(store.counts_saved[since])
            sizes[since] += COUNT_BYTES * sum(len(keys) for keys, *_ in counted)
    return sizes


def save_keyed(snapshot: Snapshot, admission: Admission, since: Since) -> None:
    """Add all that has changed in a worker's keyed shards to a snapshot, and mark it as saved."""
    for group, store in admission.stores.items():
        _save_store(snapshot, store, group.store, since, admission.step)
    snapshot.trained_rows.update(admission.rows())
    snapshot.horizons = dict(admission.horizons)


def _save_store(
    snapshot: Snapshot, store: KeyedStore, rows: TrainedRowStore, since: Since, step: int
) -> None:
    """`rows` lies behind `store`, and `step` is the admission's."""
    ids = store.ids_by_row()
    for dirty in rows.take_dirty(since):
        _save_rows(snapshot, store, ids, dirty)
    if isinstance(since, ToPublish):  # scoring needs neither texts nor counts
        return
    for found in store.texts.dirty.find(since):
        for shard, chosen, keys, _ in _ids_of(store, ids, found):
            texts = store.texts.get(found.numpy()[chosen])
            snapshot.add_texts(shard, keys.numpy(), *as_arrays(texts))
    store.texts.dirty.mark_saved(since)
    for shard, vocabulary in store.vocabularies.items():
        for found_counts in vocabulary.counts(store.counts_saved[since]):
            keys, counts, last_seen = (x.cpu() for x in found_counts)
            tensors = {"counts": counts, "last_seen": last_seen}
            snapshot.add_keyed("counts", Rows(shard, keys, tensors, torch.arange(len(keys))))
    store.counts_saved[DirtyLevel.UNSAVED] = step
    if since == DirtyLevel.IN_FULL:
        store.counts_saved[DirtyLevel.IN_DELTA] = step


def _save_rows(snapshot: Snapshot, store: KeyedStore, ids: Tensor, dirty: Rows) -> None:
    numbers = dirty.ids.cpu().numpy() - dirty.shard.rows.start

    def indices(chosen: np.ndarray) -> Tensor:
        return dirty.indices[torch.from_numpy(chosen).to(dirty.indices.device)]

    for shard, chosen, keys, last_seen in _ids_of(store, ids, torch.from_numpy(numbers)):
        snapshot.add_keyed("rows", Rows(shard, keys, dirty.tensors, indices(chosen)), last_seen)
    reserved = np.flatnonzero(numbers < len(store.unknown_rows))
    for shard in store.shards:
        chosen = reserved[numbers[reserved] == store.unknown_rows[shard.table]]
        if len(chosen):
            zero = torch.zeros(1, dtype=torch.int64)
            first = replace(shard, rows=range(1))
            snapshot.add_keyed("unknown", Rows(first, zero, dirty.tensors, indices(chosen)))


def _ids_of(
    store: KeyedStore, ids: Tensor, rows: Tensor
) -> Iterator[tuple[Shard, np.ndarray, Tensor, Tensor]]:
    """Yield each shard that has some of these rows, with their indices, keys and last steps.

    `ids` is the store's `ids_by_row`. Free rows are left out.
    """
    keys, owners, last_seen = Entries.of(ids.index_select(0, rows.to(ids.device)).cpu())
    for number, chosen in by_shard(owners.numpy()):
        if number != FREE:
            yield store.shard_of(number), chosen, keys[chosen], last_seen[chosen]


def saved_counts(manifest: Manifest) -> dict[str, int]:
    """Return at most how many ids without rows each table has, as deltas may repeat some."""
    counts = Counter[str]()
    for chunk in chain.from_iterable(manifest.layers):
        counts[chunk.table] += chunk.rows * (chunk.kind == "counts")
    return counts


def restore_admission(
    start: RestorePoint,
    admission: Admission,
    tables: Collection[str],
    with_state: Container[str],
    memory: int,
) -> None:
    """Load a worker's shards of these `tables`, and go on from the checkpoint's step."""
    stores = list(admission.stores.values())
    restore_keyed(start.folder, start.manifest, stores, tables, with_state, memory)
    admission.start_at(start.earlier_steps + start.step)
    for name in admission.horizons.keys() & tables:
        admission.horizons[name] = Horizon(*start.manifest.tables[name].horizon or ())
        if not start.resumes and start.config.tables[name].frozen:
            admission.thaw(name)


def restore_keyed(
    folder: Folder,
    manifest: Manifest,
    stores: Sequence[KeyedStore],
    tables: Container[str],
    with_state: Container[str],
    memory: int,
    kinds: Container[str] = ("rows", "unknown", "counts", "texts"),
) -> None:
    """Load those of the stores' shards that are of these `tables`, as `restore_rows` does."""
    shards: dict[str, list[tuple[KeyedStore, Shard]]] = {name: [] for name in manifest.tables}
    for store in stores:
        for shard in store.shards:
            if shard.table in tables:
                shards[shard.table].append((store, shard))
    needed = []
    for number, layer in enumerate(manifest.layers):
        level = DirtyLevel.IN_DELTA if number else DirtyLevel.IN_FULL
        for chunk in layer:
            first, stop = chunk.ids
            found = [x for x in shards[chunk.table] if x[1].rows.start < stop]
            targets = [x for x in found if first < x[1].rows.stop]
            if targets and chunk.kind in kinds:
                needed.append((chunk, level, targets))
    # An id's text is saved only once, and its row may be in any later layer.
    needed.sort(key=lambda item: item[0].kind == "texts")
    files = read_chunks(folder, manifest, [chunk for chunk, *_ in needed], with_state, memory)
    for (chunk, level, targets), tensors in zip(needed, files, strict=True):
        horizon = Horizon(*manifest.tables[chunk.table].horizon or ())
        for store, shard in targets:
            _put(store, shard, chunk, dict(tensors), horizon, level, chunk.table in with_state)


def _put(
    store: KeyedStore,
    shard: Shard,
    chunk: Chunk,
    tensors: dict[str, Tensor],
    horizon: Horizon,
    level: DirtyLevel,
    with_state: bool,
) -> None:
    keys = tensors.pop("ids").numpy()
    if chunk.kind == "texts":
        texts = from_arrays(tensors["lengths"].numpy(), tensors["texts"].numpy())
        store.put_texts(shard, keys, texts, level)
        return

    def rows(chosen: np.ndarray | slice) -> dict[str, Tensor]:
        if with_state:
            return {name: tensor[chosen] for name, tensor in tensors.items()}
        return {"weights": tensors["weights"][chosen, shard.columns.start : shard.columns.stop]}

    if chunk.kind == "unknown":
        store.put_unknown(shard, rows(slice(None)), level)
        return
    last_seen = tensors.pop("last_seen").numpy()
    kept = is_held(shard, keys) & horizon.keeps(keys, last_seen, have_rows=chunk.kind == "rows")
    if chunk.kind == "rows":
        store.put_rows(shard, keys[kept], last_seen[kept], rows(kept), level)
    else:
        store.put_counts(shard, keys[kept], tensors["counts"].numpy()[kept], last_seen[kept], level)
