"""Writes an export's folder: the dense model, the tables, a script that scores and `spec.json`.

The spec describes all other files, and is written last. Of a retrieval model, it has only the
query's side, and the items come as finished vectors.
"""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pyarrow as pa
import torch

from trainer.checkpoint.manifest import File
from trainer.checkpoint.reader import CheckpointReader
from trainer.core.errors import UserError
from trainer.data.catalogue import Catalogue
from trainer.export.model import DenseProgram
from trainer.export.spec import feature_spec, input_spec
from trainer.export.tables import Precision, write_table
from trainer.export.vectors import keyed_ids, write_item_vectors, write_vectors
from trainer.inference.memory_model import table_bytes
from trainer.io.stored_json import json_checksum
from trainer.ops.initializer import table_key
from trainer.serving.files import mapped
from trainer.serving.spec import SPEC

MODEL = "model.pt2"
ITEMS = "item_vectors.parquet"
EXAMPLE = "score.py"


def write_export(
    saved: CheckpointReader,
    folder: Path,
    precision: Precision | None,
    vectors: Mapping[str, pa.Table | None],
    ram: int,
    catalogue: Catalogue | None = None,
    program: DenseProgram | None = None,
) -> None:
    """Export a checkpoint. A `precision` of None keeps each table's own.

    `vectors` has the tables that also go out as Parquet, each with its ids if they are known. One
    table is held at a time: in `ram` bytes or, if it is larger, on the folder's disk.

    A retrieval model's items are those of the `catalogue`, or else the checkpoint's. A caller that
    exports one model many times passes its `program`, which is slow to trace.
    """
    spec = input_spec(saved)
    retrieval = saved.config.retrieval
    if retrieval and ITEMS in map(_vectors_file, vectors):
        raise UserError(f"--parquet: a table cannot go to {ITEMS}, which has the items' vectors.")
    model = (program or DenseProgram(saved.config)).write(saved, folder / MODEL)
    if retrieval:
        catalogue = catalogue or saved.catalogue()
        width = write_item_vectors(saved, catalogue, folder / ITEMS, ram)
        seen = retrieval.seen and feature_spec("seen", retrieval.seen)
        spec["retrieval"] = {"file": ITEMS, "items": len(catalogue), "width": width, "seen": seen}
    wanted = {*(feature["table"] for feature in spec["features"]), *vectors}
    read_whole = [MODEL, ITEMS] if retrieval else [MODEL]
    files = [File.of(name, mapped(folder / name).data) for name in read_whole]
    tables = {}
    for name, table in saved.config.tables.items():
        if name in wanted:
            kind = precision or table.precision
            entry, own = _export_table(saved, name, folder, kind, vectors, ram)
            tables[name] = entry | {"files": [file.file for file in own]}
            files += own
    shutil.copyfile(Path(__file__).with_name(EXAMPLE), folder / EXAMPLE)
    spec |= {"model": {"file": MODEL} | model, "tables": tables}
    spec["files"] = [file.model_dump() for file in files]
    spec["checksum"] = json_checksum(spec)
    (folder / SPEC).write_text(json.dumps(spec, indent=1) + "\n")


def _export_table(
    saved: CheckpointReader,
    name: str,
    folder: Path,
    precision: Precision,
    vectors: Mapping[str, pa.Table | None],
    ram: int,
) -> tuple[dict[str, Any], list[File]]:
    """Write a table's files. Return the rest of its entry in the spec, and them."""
    table = saved.config.tables[name]
    sizes = table_bytes(saved, name)
    stored = saved.sparse_store(name, str(folder) if sizes.stored > ram else None)
    keyed = saved.restore([stored], with_texts=name in vectors)
    entry = table.model_dump(include={"rows", "dim", "ids"}) | {"precision": precision}
    listed = vectors.get(name)
    if keyed:
        (store,) = keyed
        rows, entries = store.held()
        order = torch.from_numpy(entries.keys.numpy().argsort())
        by_id = {"ids": entries.keys[order], "last_seen": entries.last_seen[order]}
        files = write_table(stored, name, rows[order], by_id, precision, folder)
        entry |= {
            "rows": len(rows),
            "ids": "keyed",
            "whole": False,
            "unknown": stored.rows(torch.tensor([store.unknown_rows[name]]))[0].tolist(),
        }
        listed = keyed_ids(store, listed) if name in vectors else None
    else:
        trained = None if sizes.is_worth_whole else stored.ids()
        by_id = {} if trained is None else {"ids": trained}
        files = write_table(stored, name, trained, by_id, precision, folder)
        # With this key, a server computes the initial value of any row that is not in the files.
        key = table_key(saved.manifest.seed, name) % 2**64
        entry |= {
            "whole": sizes.is_worth_whole,
            "initial": {"key": hex(key), "scale": table.init_scale, "precision": table.precision},
        }
    if name in vectors:
        entry["vectors"] = _vectors_file(name)
        write_vectors(stored, listed, table.is_keyed, folder / entry["vectors"])
    return entry, files


def _vectors_file(table: str) -> str:
    return f"{quote(table, safe='')}.parquet"


def files_of(spec: bytes) -> set[str]:
    """Return the names of the files that a spec lists, or none if the text is no spec."""
    try:
        entries = json.loads(spec)
        tables = entries["tables"].values()
        named = (name for table in tables for name in [*table["files"], table.get("vectors", SPEC)])
        items = [ITEMS] if "retrieval" in entries else []
        return {SPEC, MODEL, EXAMPLE, *named, *items}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return set()
