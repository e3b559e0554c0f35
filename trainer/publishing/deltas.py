"""Reads published deltas, and turns them into the updates that an `Export` takes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainer.checkpoint.contents import checked_chunk
from trainer.checkpoint.manifest import Chunk, CorruptCheckpointError
from trainer.checkpoint.tensor_file import read_file
from trainer.core.hashing import NO_INDEX, find_keys
from trainer.embeddings.tables.row_layout import DTYPES
from trainer.io.folder import Folder
from trainer.publishing.index import Delta, Entry, read_listing
from trainer.serving.export import Export, TableUpdate

_Piece = tuple[Chunk, dict[str, Tensor]]


@dataclass(frozen=True)
class Changes:
    """One delta, read and verified."""

    step: int
    dense: dict[str, Tensor]
    tables: dict[str, TableUpdate]

    def applied_to(self, export: Export) -> Export:
        return export.updated(self.step, self.dense, self.tables)


def read_delta(folder: Folder, entry: Entry) -> Changes:
    """Raise `CorruptCheckpointError` if one of the version's files is missing or altered."""
    assert entry.delta
    delta = read_listing(folder, entry.delta, Delta)
    pieces = defaultdict[str, list[_Piece]](list)
    for chunk in delta.chunks:
        tensors = read_file(folder, chunk)
        # A delta does not list its tables' precisions.
        is_fp16 = "weights" in tensors and tensors["weights"].dtype == torch.float16
        width = len(range(*chunk.columns))
        row = {"weights": torch.empty(0, width, dtype=DTYPES["fp16" if is_fp16 else "fp32"])}
        is_keyed = chunk.table in delta.horizons
        pieces[chunk.table].append((chunk, checked_chunk(chunk, tensors, row, is_keyed)))
    tables = {
        name: _update(pieces[name], dim, delta.horizons.get(name))
        for name, dim in delta.dims.items()
    }
    dense = {name.removeprefix("model/"): x for name, x in read_file(folder, delta.dense).items()}
    return Changes(entry.step, dense, tables)


def _update(
    pieces: Sequence[_Piece], dim: int, horizon: tuple[int, int, int] | None
) -> TableUpdate:
    """Join the workers' chunks of a table. Each column shard has a part of the same rows."""
    rows = [piece for piece in pieces if piece[0].kind == "rows"]
    leading = [tensors for chunk, tensors in rows if chunk.columns[0] == 0]
    ids = np.concatenate([np.zeros(0, np.int64), *(x["ids"].numpy() for x in leading)])
    order = ids.argsort(kind="stable")
    ids = ids[order]
    weights = np.empty((len(ids), dim), rows[0][1]["weights"].numpy().dtype if rows else "f4")
    unfilled = np.full(len(ids), dim)  # how many of each row's columns
    for chunk, tensors in rows:
        places = find_keys(ids, tensors["ids"].numpy())
        if (places == NO_INDEX).any():
            raise CorruptCheckpointError(chunk.file, "has rows that the other columns' chunks lack")
        weights[places, slice(*chunk.columns)] = tensors["weights"].numpy()
        unfilled[places] -= len(range(*chunk.columns))
    if unfilled.any():
        raise CorruptCheckpointError(rows[0][0].file, "and its table's other chunks do not add up")
    if not horizon:
        return TableUpdate(ids, weights)
    last_seen = np.concatenate([np.zeros(0, np.int32), *(x["last_seen"].numpy() for x in leading)])
    unknown = (x["weights"].numpy()[0] for chunk, x in pieces if chunk.kind == "unknown")
    return TableUpdate(ids, weights, last_seen[order], next(unknown, None), horizon)
