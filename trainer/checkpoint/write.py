"""The workers' part of a checkpoint: the safetensors files."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from trainer.checkpoint.manifest import DENSE, Chunk
from trainer.dense import Dense
from trainer.embeddings.initial import row_blocks
from trainer.embeddings.plan import Plan, Shard
from trainer.embeddings.sharded import ShardedEmbeddings

CHUNK_BYTES = 2**27


def write_dense(folder: Path, dense: Dense) -> None:
    _write(folder / DENSE, dense.tensors())


def write_shards(folder: Path, tables: ShardedEmbeddings, plan: Plan, rank: int) -> list[Chunk]:
    """Write the rows that training has changed, by their number in the table."""
    chunks = []
    numbers = {name: index for index, name in enumerate(plan.tables)}
    for shard, tensors in tables.tensors():
        if rank > 0 and plan.tables[shard.table].sharding == "data_parallel":
            continue
        columns = (shard.columns.start, shard.columns.stop)
        for rows in _changed_rows(tables, shard, tensors):
            ids = rows + shard.rows.start
            file = f"table{numbers[shard.table]}-row{int(ids[0])}-column{columns[0]}.safetensors"
            _write(folder / file, {"ids": ids} | {name: t[rows] for name, t in tensors.items()})
            chunks.append(Chunk(table=shard.table, file=file, rows=len(rows), columns=columns))
    return chunks


def _changed_rows(
    tables: ShardedEmbeddings, shard: Shard, tensors: dict[str, Tensor]
) -> Iterator[Tensor]:
    """Yield a chunk's worth at a time. Comparing now spares every step from keeping track."""
    device = tensors["weights"].device
    per_chunk = CHUNK_BYTES // sum(tensor[0].nbytes for tensor in tensors.values())
    found: list[Tensor] = []
    count = 0
    for block in row_blocks(len(shard.rows), len(shard.columns), device):
        rows = torch.arange(block.start, block.stop, device=device)
        changed = torch.zeros_like(rows, dtype=torch.bool)
        for name, tensor in tensors.items():
            initial = tables.initial(shard, rows + shard.rows.start) if name == "weights" else 0
            changed |= (tensor[block] != initial).view(len(rows), -1).any(dim=1)
        found.append(rows[changed])
        count += len(found[-1])
        if count >= per_chunk or (count and block.stop == len(shard.rows)):
            yield from torch.cat(found).split(per_chunk)
            found, count = [], 0


def _write(path: Path, tensors: dict[str, Tensor]) -> None:
    # safetensors refuses tensors that share memory.
    save_file({name: t.to("cpu", copy=True).contiguous() for name, t in tensors.items()}, path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private to its owner
    with path.open("rb") as file:
        os.fsync(file.fileno())
