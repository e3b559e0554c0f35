"""Writes an export's folder: the dense model, the tables, an example scorer and `spec.json`.

The spec describes all other files, and is written last.
"""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pyarrow as pa
import torch

from trainer.checkpoint.reader import CheckpointReader
from trainer.core import hashing
from trainer.core.schema import FeatureConfig
from trainer.data import sql
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.normalize import LIMIT
from trainer.export.model import write_model
from trainer.export.tables import Precision, write_table
from trainer.export.vectors import keyed_ids, write_vectors
from trainer.inference.memory_model import table_bytes
from trainer.ops.initializer import table_key
from trainer.tasks.build import build_task

SPEC = "spec.json"
MODEL = "model.pt2"
EXAMPLE = "score.py"
SQL = "shardline_sql"  # the folder with a copy of `trainer.data.sql`, which the example imports
SQL_FILES = ("__init__.py", "column_types.py", "engine.py", "guard.py", "query.py")


def write_export(
    saved: CheckpointReader,
    folder: Path,
    precision: Precision | None,
    vectors: Mapping[str, pa.Table | None],
    ram: int,
) -> None:
    """Export a checkpoint. A `precision` of None keeps each table's own.

    `vectors` has the tables that also go out as Parquet, each with its ids if they are known. One
    table is held at a time: in `ram` bytes or, if it is larger, on the folder's disk.
    """
    spec = _spec(saved)
    model = write_model(saved, folder / MODEL)
    tables = {
        name: _export_table(saved, name, folder, precision or table.precision, vectors, ram)
        for name, table in saved.config.tables.items()
    }
    shutil.copyfile(Path(__file__).with_name(EXAMPLE), folder / EXAMPLE)
    if spec["derive"]:
        (folder / SQL).mkdir()
        for name in SQL_FILES:
            shutil.copyfile(Path(sql.__file__).with_name(name), folder / SQL / name)
    spec |= {"model": {"file": MODEL} | model, "tables": tables}
    (folder / SPEC).write_text(json.dumps(spec, indent=1) + "\n")


def _export_table(
    saved: CheckpointReader,
    name: str,
    folder: Path,
    precision: Precision,
    vectors: Mapping[str, pa.Table | None],
    ram: int,
) -> dict[str, Any]:
    """Write a table's files, and return its entry in the spec."""
    table = saved.config.tables[name]
    sizes = table_bytes(saved, name)
    stored = saved.sparse_store(name, str(folder) if sizes.stored > ram else None)
    keyed = saved.restore([stored], with_texts=name in vectors)
    entry = table.model_dump(include={"rows", "dim", "ids"}) | {"precision": precision}
    listed = vectors.get(name)
    if keyed:
        (store,) = keyed
        rows, by_row = store.rows_and_keys()
        order = by_row.argsort()
        rows = rows[order]
        keys = torch.from_numpy(by_row[order])
        entry |= {
            "rows": len(rows),
            "ids": "keyed",
            "whole": False,
            "files": write_table(stored, name, torch.from_numpy(rows), keys, precision, folder),
            "unknown": stored.rows(torch.tensor([store.unknown_rows[name]]))[0].tolist(),
        }
        listed = keyed_ids(store, listed) if name in vectors else None
    else:
        trained = None if sizes.is_worth_whole else stored.ids()
        # With this key, a server computes the initial value of any row that is not in the files.
        key = table_key(saved.manifest.seed, name) % 2**64
        entry |= {
            "whole": sizes.is_worth_whole,
            "files": write_table(stored, name, trained, trained, precision, folder),
            "initial": {"key": hex(key), "scale": table.init_scale, "precision": table.precision},
        }
    if name in vectors:
        entry["vectors"] = f"{quote(name, safe='')}.parquet"
        write_vectors(stored, listed, table.is_keyed, folder / entry["vectors"])
    return entry


def files_of(spec: bytes) -> set[str]:
    """Return the names of the files that a spec lists, or none if the text is no spec."""
    try:
        tables = json.loads(spec)["tables"].values()
        named = (name for table in tables for name in [*table["files"], table.get("vectors", SPEC)])
        copied = (f"{SQL}/{name}" for name in SQL_FILES if json.loads(spec).get("derive"))
        return {SPEC, MODEL, EXAMPLE, *named, *copied}
    except (ValueError, LookupError, TypeError, AttributeError):
        return set()


def _spec(saved: CheckpointReader) -> dict[str, Any]:
    config = saved.config
    scaling = saved.manifest.scaling
    standard = scaling and {"mean": scaling.mean, "std": scaling.std, "limit": LIMIT}
    features = [_feature(name, feature) for name, feature in config.features.items()]
    vectors = config.data.vector_widths
    # Format 2 is declared only where it is needed, so that servers for format 1 keep working.
    has_notation = any(f["padding"] or f["weight_separator"] or f.get("times") for f in features)
    outputs = build_task(config).export_spec()
    needs_format_2 = vectors or has_notation or config.input_schema.keyed or "tasks" in outputs
    # Only what the model's inputs need. A label's expression, and `where`, stay behind.
    query = Encoder.of(config.data_spec).only_inputs().query
    return {
        "format": 2 if needs_format_2 or config.data_spec.computes_columns else 1,
        "step": saved.manifest.step,
        **outputs,
        "derive": query.expressions,
        "types": {name: kind for name in query.inputs if (kind := query.type_of(name))},
        "dense": {"columns": config.data.dense, "vectors": vectors, "scaling": standard},
        "features": features,
        # In hexadecimal, as many readers of JSON would round them.
        "hash": {
            "golden": hex(hashing.GOLDEN),
            "rounds": [[shift, hex(multiplier)] for shift, multiplier in hashing.MIX_ROUNDS],
            "last_shift": hashing.MIX_LAST_SHIFT,
        },
    }


def _feature(name: str, feature: FeatureConfig) -> dict[str, Any]:
    """Return a feature's entry in the spec, which has null where the config says `none`."""
    resolved = {
        "column": feature.column_or(name),
        "buckets": feature.bucket_count,
        "separator": feature.list_separator,
        "padding": feature.padding_id,
        "weight_separator": feature.pair_separator,
    }
    return {"name": name} | feature.model_dump() | resolved
