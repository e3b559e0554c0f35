"""Reads a checkpoint as whole, unsharded tensors, whichever plan wrote it.

`checkpoint` is the folder of one step. A table is built in full, so it must fit in RAM. Rows
that were never trained are in no file, and get their initial values. The saves of a chain, which
the manifest calls layers, are then applied in order.
"""

from pathlib import Path

import torch
from torch import Tensor

from trainer.checkpoint.manifest import MANIFEST, Manifest
from trainer.checkpoint.tensor_file import read_file
from trainer.embeddings.tables.row_layout import DTYPES
from trainer.io.folder import Folder
from trainer.ops.initializer import initial_rows


def read_manifest(checkpoint: str | Path) -> Manifest:
    return Manifest.decode(Folder(checkpoint).read(MANIFEST), f"{checkpoint}/{MANIFEST}")


def read_dense(checkpoint: str | Path) -> dict[str, Tensor]:
    """Return the dense model's weights and optimizer state, by their stored names."""
    return read_file(Folder(checkpoint).parent, read_manifest(checkpoint).dense)


def read_table(checkpoint: str | Path, name: str) -> dict[str, Tensor]:
    """Return a table's `weights` and optimizer state, each [rows, dim].

    Row-wise state is repeated over the columns of the shard that saved it.
    """
    manifest = read_manifest(checkpoint)
    table = manifest.tables[name]
    rows = torch.arange(table.rows)
    columns = range(table.dim)
    initial = initial_rows(manifest.seed, name, table.init_scale, rows, columns)
    whole = {"weights": initial.to(DTYPES[table.precision])}
    for chunk in (chunk for layer in manifest.layers for chunk in layer if chunk.table == name):
        tensors = read_file(Folder(checkpoint).parent, chunk)
        ids = tensors.pop("ids")
        for kind, values in tensors.items():
            if kind not in whole:
                whole[kind] = torch.zeros(table.rows, table.dim)
            whole[kind][ids, slice(*chunk.columns)] = values.view(len(ids), -1)
    return whole
