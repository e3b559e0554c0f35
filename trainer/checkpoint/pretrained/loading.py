"""Puts pretrained rows into a new run's tables, a block at a time.

They then count as trained, so the run's checkpoints hold them, and a resume needs no source.
"""

from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from trainer.checkpoint.pretrained.state_dict import StoredMatrix
from trainer.checkpoint.pretrained.vectors import VectorFiles
from trainer.checkpoint.restore_point import RestorePoint
from trainer.checkpoint.warm_start.changes import ConfigChanges
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data.discovery.listing import Note
from trainer.embeddings.keyed.admission import Admission
from trainer.embeddings.keyed.hash_ranges import is_held
from trainer.embeddings.plan import Shard
from trainer.embeddings.storage.store import RowStore
from trainer.embeddings.tables.dirty import DirtyLevel
from trainer.embeddings.tables.row_layout import RowLayout


class Pretrained(Protocol):
    """The source of one table's rows. Opening it checks that it fits the table."""

    def summary(self) -> str:
        """Say what it holds, for the user."""

    def blocks(self, rows: range) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield distinct table rows [n] and their vectors [n, dim], at least all within `rows`.

        Where a row comes in several blocks, the last counts.
        """


def check_pretrained(config: Config, start: RestorePoint | None, note: Note) -> None:
    """Say what each table's `init_from` gives this run, or raise if one does not fit."""
    if start and start.resumes:
        return
    for name, table in config.tables.items():
        needs_rows = table.is_keyed and table.frozen and not table.init_from
        if needs_rows and name not in _kept_tables(config, start):
            raise UserError(
                f"tables.{name}.frozen: a frozen keyed table admits no ids, and this one starts "
                "with none. Give it init_from, or remove frozen."
            )
    loaded = _tables_to_load(config, start)
    for name, location in config.pretrained.items():
        if name in loaded:
            note(f"tables.{name} starts from {_opened(config, name, note).summary()}.")
            if config.tables[name].ttl_steps or config.tables[name].max_rows:
                note("Those are evicted like any rows, if their ids do not come in training.")
        else:
            note(
                f"tables.{name} keeps the rows of run.init_from, which began from a file named as "
                f"{location} is. To load that over them, give it another name."
            )


def first_rows_held(config: Config, start: RestorePoint | None) -> dict[str, int]:
    """Return about how many rows each keyed table starts with, from a checkpoint or its source."""
    held = dict.fromkeys(config.input_schema.keyed, 0)
    if start and held:
        kept = held.keys() & _kept_tables(config, start)
        held |= {name: start.manifest.tables[name].rows for name in kept}
    for name in held.keys() & _tables_to_load(config, start):
        held[name] = max(held[name], _vector_files(config, name, lambda _: None).count() or 0)
    return held


def _kept_tables(config: Config, start: RestorePoint | None) -> list[str]:
    return ConfigChanges(start.config, config).tables.kept if start else []


def load_pretrained(
    config: Config, start: RestorePoint | None, stores: Sequence[RowStore], admission: Admission
) -> None:
    """Overwrite the rows that this worker has of each source, and clear their optimizer state."""
    for name in _tables_to_load(config, start):
        if config.tables[name].is_keyed:
            if name in admission.held:
                _load_keyed(config, name, admission)
            continue
        targets = [(store, x) for store in stores for x in store.shards if x.table == name]
        if not targets:
            continue
        first = min(shard.rows.start for _, shard in targets)
        stop = max(shard.rows.stop for _, shard in targets)
        source = _opened(config, name, lambda _: None)  # the driver has shown the notes
        for ids, vectors in source.blocks(range(first, stop)):
            for store, shard in targets:
                _put(config, store, shard, ids, vectors)


def _load_keyed(config: Config, name: str, admission: Admission) -> None:
    """Every id gets a row at once, and counts as seen just before the run."""
    store, shard = admission.held[name]
    for ids, vectors, texts in _vector_files(config, name, lambda _: None).keyed_blocks():
        held = is_held(shard, ids.numpy())
        keys = ids.numpy()[held]
        tensors = _as_rows(config, shard, ids[held], vectors[held])
        last_seen = np.full(len(keys), admission.arrival_step(name))
        store.put_rows(shard, keys, last_seen, tensors, DirtyLevel.UNSAVED)
        store.put_texts(shard, keys, texts.filter(held), DirtyLevel.UNSAVED)


def _tables_to_load(config: Config, start: RestorePoint | None) -> list[str]:
    """Leave out the tables whose checkpoint began from the same source, and has trained on.

    A source goes by its name alone, as a project's folder may move between two runs.
    """
    if not start:
        return list(config.pretrained)
    if start.resumes:
        return []
    saved = start.config
    kept = _kept_tables(config, start)

    def has_same_source(name: str) -> bool:
        old = saved.tables[name]
        new = config.tables[name]
        old_name, new_name = (PurePosixPath(x.init_from or "").name for x in (old, new))
        return old_name == new_name and old.init_key == new.init_key

    return [name for name in config.pretrained if not (name in kept and has_same_source(name))]


def _opened(config: Config, name: str, note: Note) -> Pretrained:
    table = config.tables[name]
    if table.has_state_dict:
        return StoredMatrix.find(config.pretrained[name], name, table)
    return _vector_files(config, name, note)


def _vector_files(config: Config, name: str, note: Note) -> VectorFiles:
    return VectorFiles(config.pretrained[name], name, config.tables[name], note)


def _put(config: Config, store: RowStore, shard: Shard, ids: Tensor, vectors: Tensor) -> None:
    in_shard = (ids >= shard.rows.start) & (ids < shard.rows.stop)
    ids = ids[in_shard]
    if len(ids):
        store.put(shard, ids, _as_rows(config, shard, ids, vectors[in_shard]), DirtyLevel.UNSAVED)


def _as_rows(config: Config, shard: Shard, ids: Tensor, vectors: Tensor) -> dict[str, Tensor]:
    """Return the shard's columns of the vectors [ids, dim], with zeros as their state."""
    layout = RowLayout.of(config.embedding_spec, shard)
    tensors = layout.views(torch.zeros(len(ids), layout.floats))
    tensors["weights"].copy_(vectors[:, shard.columns.start : shard.columns.stop])
    is_bad = ~tensors["weights"].isfinite().all(dim=1)
    if is_bad.any():
        raise UserError(
            f"tables.{shard.table}.init_from: the vector for row {int(ids[is_bad][0]):,} has a "
            f"value that is no finite number in {config.tables[shard.table].precision}."
        )
    return tensors
