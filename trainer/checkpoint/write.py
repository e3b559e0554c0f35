"""The workers' part of a checkpoint: the safetensors files."""

import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from trainer.checkpoint.commit import cannot_save
from trainer.checkpoint.manifest import DENSE, Chunk
from trainer.dense import Dense
from trainer.embeddings.initial import row_blocks
from trainer.embeddings.plan import Plan, Shard
from trainer.embeddings.sharded import ShardedEmbeddings

CHUNK_BYTES = 2**27
DISK_CHUNK_BYTES = 2**24  # smaller, as a disk table's worker has a budget to keep


def write_dense(folder: Path, dense: Dense) -> None:
    _write(folder / DENSE, dense.tensors())


def write_shards(folder: Path, tables: ShardedEmbeddings, plan: Plan, rank: int) -> list[Chunk]:
    """Write the rows that training has changed, by their number in the table."""
    chunks = []
    numbers = {name: index for index, name in enumerate(plan.tables)}
    for shard, rows in chain(_resident_chunks(tables, plan, rank), _tiered_chunks(tables)):
        ids, columns = rows["ids"], (shard.columns.start, shard.columns.stop)
        file = f"table{numbers[shard.table]}-row{int(ids[0])}-column{columns[0]}.safetensors"
        _write(folder / file, rows)
        chunks.append(Chunk(table=shard.table, file=file, rows=len(ids), columns=columns))
    return chunks


def _resident_chunks(
    tables: ShardedEmbeddings, plan: Plan, rank: int
) -> Iterator[tuple[Shard, dict[str, Tensor]]]:
    for shard, tensors in tables.tensors():
        if rank == 0 or plan.tables[shard.table].sharding != "data_parallel":
            for rows in _changed_rows(tables, shard, tensors):
                ids = rows + shard.rows.start
                yield shard, {"ids": ids} | {name: t[rows] for name, t in tensors.items()}


def _tiered_chunks(tables: ShardedEmbeddings) -> Iterator[tuple[Shard, dict[str, Tensor]]]:
    """A store gives its shards' rows mixed. Whenever enough wait, the fullest shard's go out."""
    for cache in tables.caches:
        waiting: dict[Shard, list[dict[str, Tensor]]] = defaultdict(list)
        count, size = 0, DISK_CHUNK_BYTES if cache.on_disk else CHUNK_BYTES
        for shard, ids, tensors in cache.rows(size // 4):
            changed = _differs(tables, shard, ids, tensors)
            if len(kept := ids[changed]):
                waiting[shard].append({"ids": kept} | {n: t[changed] for n, t in tensors.items()})
                count += len(kept)
            if count * cache.record.bytes >= size * 3 // 4:
                fullest = max(waiting, key=lambda s: sum(len(x["ids"]) for x in waiting[s]))
                rows = _joined(waiting.pop(fullest))
                count -= len(rows["ids"])
                yield fullest, rows
        yield from ((shard, _joined(pieces)) for shard, pieces in waiting.items())


def _joined(pieces: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}


def _differs(
    tables: ShardedEmbeddings, shard: Shard, ids: Tensor, tensors: dict[str, Tensor]
) -> Tensor:
    """Return which rows have left their initial value. Comparing spares every step a record."""
    changed = torch.zeros_like(ids, dtype=torch.bool)
    for block in row_blocks(len(ids), len(shard.columns), ids.device):
        for name, tensor in tensors.items():
            initial = tables.initial(shard, ids[block]) if name == "weights" else 0
            changed[block] |= (tensor[block] != initial).view(len(ids[block]), -1).any(dim=1)
    return changed


def _changed_rows(
    tables: ShardedEmbeddings, shard: Shard, tensors: dict[str, Tensor]
) -> Iterator[Tensor]:
    """Yield a chunk's worth at a time."""
    device = tensors["weights"].device
    per_chunk = CHUNK_BYTES // sum(tensor[0].nbytes for tensor in tensors.values())
    found: list[Tensor] = []
    count = 0
    for block in row_blocks(len(shard.rows), len(shard.columns), device):
        rows = torch.arange(block.start, block.stop, device=device)
        in_block = {name: tensor[block] for name, tensor in tensors.items()}
        found.append(rows[_differs(tables, shard, rows + shard.rows.start, in_block)])
        count += len(found[-1])
        if count >= per_chunk or (count and block.stop == len(shard.rows)):
            yield from torch.cat(found).split(per_chunk)
            found, count = [], 0


def _write(path: Path, tensors: dict[str, Tensor]) -> None:
    # safetensors refuses tensors that share memory.
    copies = {name: t.to("cpu", copy=True).contiguous() for name, t in tensors.items()}
    try:
        save_file(copies, path)
        path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private to its owner
        with path.open("rb") as file:
            os.fsync(file.fileno())
    except (OSError, SafetensorError) as error:
        raise cannot_save(path.parent, error) from None
