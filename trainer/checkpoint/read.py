"""Whole tensors from a checkpoint, whatever plan wrote it."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from trainer.checkpoint.manifest import DENSE, MANIFEST, Manifest
from trainer.embeddings.initial import initial_rows


def read_manifest(folder: Path) -> Manifest:
    return Manifest.model_validate_json((folder / MANIFEST).read_bytes())


def read_dense(folder: Path) -> dict[str, Tensor]:
    return load_file(folder / DENSE)


def read_table(folder: Path, name: str) -> dict[str, Tensor]:
    """Return a table's `weights` and optimizer state, each [rows, dim].

    State that a shard keeps once for each row is repeated over that shard's columns.
    """
    manifest = read_manifest(folder)
    table = manifest.tables[name]
    rows, columns = torch.arange(table.rows), range(table.dim)
    whole = {"weights": initial_rows(manifest.seed, name, table.init_scale, rows, columns)}
    for chunk in manifest.chunks:
        if chunk.table == name:
            tensors = load_file(folder / chunk.file)
            ids = tensors.pop("ids")
            for kind, values in tensors.items():
                if kind not in whole:
                    whole[kind] = torch.zeros(table.rows, table.dim)
                whole[kind][ids, slice(*chunk.columns)] = values.view(len(ids), -1)
    return whole
