"""Exports an embedding table as safetensors files of bounded size."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import torch
from torch import Tensor

from trainer.checkpoint.manifest import File
from trainer.checkpoint.tensor_file import FileLayout
from trainer.core.errors import UserError
from trainer.embeddings.storage.sparse import SparseStore
from trainer.embeddings.tables.row_layout import DTYPES

Precision = Literal["fp32", "fp16", "int8"]

CHUNK_VALUES = 2**25  # the most weights in one file


def write_table(
    stored: SparseStore,
    name: str,
    rows: Tensor | None,
    by_id: Mapping[str, Tensor],
    precision: Precision,
    folder: Path,
) -> list[File]:
    """Write some `rows`, or else the whole table, and the tensors [rows] of `by_id` beside them.

    Those have the rows' `ids`, which ascend, and a keyed table's `last_seen`.
    The files' names are relative to `folder`. Even a table with no trained row has one file.
    """
    (shard,) = stored.shards
    rows_per_file = CHUNK_VALUES // len(shard.columns)
    count = len(shard.rows if rows is None else rows)
    files = list[File]()
    (folder / "tables").mkdir(exist_ok=True)
    for start in range(0, max(count, 1), rows_per_file):
        stop = min(start + rows_per_file, count)
        chosen = torch.arange(start, stop) if rows is None else rows[start:stop]
        tensors = _encoded(stored.rows(chosen).float(), precision)
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise UserError(f"The table {name!r} has a value that {precision} cannot hold.")
        file = f"tables/{quote(name, safe='')}-{len(files):05}.safetensors"
        data = _as_file({key: x[start:stop] for key, x in by_id.items()} | tensors)
        (folder / file).write_bytes(data)
        files.append(File.of(file, data))
    return files


def _encoded(rows: Tensor, precision: Precision) -> dict[str, Tensor]:
    """Convert fp32 `rows` [rows, dim] to the tensors of a file.

    In int8, a value is offset + scale * weight, with an offset and a scale [rows] that map each
    row's range to -127 to 127.
    """
    if precision != "int8":
        return {"weights": rows.to(DTYPES[precision])}
    low, high = rows.aminmax(dim=1)
    offset = (high + low) / 2
    scale = (high - low) / 254
    steps = (rows - offset[:, None]).div_(scale.where(scale > 0, 1)[:, None])
    weights = steps.round_().clamp_(-127, 127).to(torch.int8)
    return {"weights": weights, "scale": scale, "offset": offset}


def _as_file(tensors: dict[str, Tensor]) -> memoryview:
    layout = FileLayout(tensors)
    memory = torch.empty(layout.bytes, dtype=torch.uint8)
    for name, view in layout.place(memory).items():
        view.copy_(tensors[name])
    return memory.numpy().data
