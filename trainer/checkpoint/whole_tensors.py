"""Reads a checkpoint as whole, unsharded tensors, whichever plan wrote it.

`checkpoint` is the folder of one step. A table is built in full, so it must fit in RAM. Rows
that were never trained are in no file, and get their initial values. The saves of a chain, which
the manifest calls layers, are then applied in order.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainer.checkpoint.manifest import MANIFEST, Manifest
from trainer.checkpoint.tensor_file import read_file
from trainer.embeddings.keyed.vocabulary import Horizon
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

    Row-wise state is repeated over the columns of the shard that saved it. A keyed table's rows are
    the unknown one, and then those of its sorted `ids`.
    """
    manifest = read_manifest(checkpoint)
    table = manifest.tables[name]
    if table.horizon:
        return _read_keyed(Folder(checkpoint).parent, manifest, name, Horizon(*table.horizon))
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


def _read_keyed(
    folder: Folder, manifest: Manifest, name: str, horizon: Horizon
) -> dict[str, Tensor]:
    """Also return `last_seen` for the `ids`, and `counted` [ids without rows, 3].

    That has each one's key, count and last step.
    """
    by_kind = defaultdict[str, list[dict[str, Tensor]]](list)
    for chunk in (chunk for layer in manifest.layers for chunk in layer if chunk.table == name):
        by_kind[chunk.kind].append(read_file(folder, chunk))

    def latest(kind: str, like: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return each id's last record in the chunks of a kind, unless it is forgotten."""
        chunks = [*by_kind[kind], {key: tensor[:0] for key, tensor in like.items()}]
        joined = {key: torch.cat([chunk[key] for chunk in chunks]).flip(0) for key in like}
        keys, found = np.unique(joined["ids"].numpy(), return_index=True)
        found = found[horizon.keeps(keys, joined["last_seen"].numpy()[found], kind == "rows")]
        return {key: tensor[found] for key, tensor in joined.items()}

    unknown = by_kind["unknown"][-1]
    steps = torch.zeros(0, dtype=torch.int32)
    rows = latest("rows", unknown | {"last_seen": steps})
    counts = latest("counts", {"ids": unknown["ids"], "counts": steps, "last_seen": steps})
    counted = torch.column_stack(list(counts.values()))[~torch.isin(counts["ids"], rows["ids"])]
    whole = {"ids": rows.pop("ids"), "last_seen": rows.pop("last_seen"), "counted": counted}
    for kind, tensor in rows.items():
        values = torch.cat([unknown[kind], tensor])
        whole[kind] = values.view(len(values), -1).expand(-1, manifest.tables[name].dim)
    return whole
