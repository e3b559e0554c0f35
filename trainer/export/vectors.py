"""Exports an embedding table, or a retrieval model's items, as Parquet for a vector index.

A keyed table knows its ids. Hashing cannot be undone, so those of a hashed table are read from the
user's files.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from trainer.checkpoint.reader import CheckpointReader
from trainer.config import Config
from trainer.core.errors import MissingColumnError, UserError
from trainer.core.hashing import hash_rows
from trainer.core.schema import FeatureConfig
from trainer.data.catalogue import Catalogue
from trainer.data.discovery.listing import Listed
from trainer.data.discovery.opening import inspect
from trainer.data.loader.arrow_ops import rebatch
from trainer.data.sources.options import ReadOptions
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.buckets import bucket_ids
from trainer.data.transforms.parsing.ids import bags, feature_keys, feature_values, id_texts
from trainer.data.transforms.parsing.values import locating_errors
from trainer.embeddings.keyed.store import KeyedStore
from trainer.embeddings.storage.sparse import SparseStore
from trainer.inference.items import item_vectors
from trainer.inference.options import Options
from trainer.inference.scorer import Scorer

GROUP_VALUES = 2**24  # the most weights in one row group

# The text is null for an integer id, which is its own key.
_KEYED = pa.schema([("key", pa.int64()), ("text", pa.large_string())])


def write_vectors(stored: SparseStore, ids: pa.Table | None, is_keyed: bool, path: Path) -> None:
    """Write the embeddings of `ids`, which has `id` and `row`, or else of every trained row.

    A keyed table's row numbers mean nothing outside, and its row 0 is that of the unknown ids.
    """
    dim = len(stored.shards[0].columns)
    wanted = pa.table({"row": stored.ids().numpy()}) if ids is None else ids
    vector = pa.list_(pa.float32(), dim)
    shown = ["id"] if is_keyed else wanted.column_names
    schema = pa.schema(
        [*wanted.select(shown).schema, ("trained", pa.bool_()), ("embedding", vector)]
    )
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for part in wanted.to_batches(GROUP_VALUES // dim):
            rows = torch.tensor(part["row"].to_numpy())
            values = pa.array(stored.rows(rows).float().flatten().numpy())
            trained = (rows != 0 if is_keyed else stored.has(rows)).numpy()
            embeddings = pa.FixedSizeListArray.from_arrays(values, dim)
            columns = [*part.select(shown).columns, trained, embeddings]
            writer.write_batch(pa.record_batch(columns, schema=schema))


def write_item_vectors(saved: CheckpointReader, catalogue: Catalogue, path: Path, ram: int) -> int:
    """Write each item's id, key and vector, and return the vectors' width.

    They are computed in fp32 on the CPU, with the tables in `ram` bytes or else beside `path`.
    """
    folder = str(path.parent)
    options = Options(device="cpu", precision="fp32", storage_dir=folder, host_gb=max(ram, 1) / 1e9)

    def batches() -> Iterator[pa.RecordBatch]:
        start = 0
        for vectors in item_vectors(Scorer.here(saved, options), catalogue):
            own = slice(start, start + len(vectors))
            start = own.stop
            values = pa.array(vectors.flatten().numpy())
            embeddings = pa.FixedSizeListArray.from_arrays(values, vectors.shape[1])
            columns = [catalogue.ids[own], catalogue.keys[own], embeddings]
            yield pa.record_batch(columns, ["id", "key", "embedding"])

    parts = batches()
    first = next(parts)
    width: int = first["embedding"].type.list_size
    with pq.ParquetWriter(path, first.schema, use_dictionary=False) as writer:
        for group in rebatch(chain([first], parts), GROUP_VALUES // width):
            writer.write_batch(group)
    return width


def keyed_ids(store: KeyedStore, listed: pa.Table | None) -> pa.Table:
    """Return the `id` and `row` of the ids from `distinct_ids`, or else of all that have a row."""
    (shard,) = store.shards
    if listed is None:
        rows, keys = store.rows_and_keys()
        texts = store.texts.get(rows)
        return _listed(pa.array(keys), pc.if_else(pc.equal(texts, ""), None, texts), rows)
    rows = store.vocabularies[shard].find(np.array(listed["row"]))
    return pa.table({"id": listed["id"], "row": rows})


def distinct_ids(config: Config, name: str, files: list[Listed], options: ReadOptions) -> pa.Table:
    """Return the `id` and `row` of each id that any feature of a table has in these files.

    For a keyed table, `row` is the id's key.
    """
    table = config.tables[name]
    features = {column: f for column, f in config.features.items() if f.table == name}
    parts = [_KEYED.empty_table()]
    limit = 0
    held = 0
    for file in files:
        for part in _ids_in(file, options, features, config):
            parts.append(part)
            held += len(part)
            # Deduplicating whenever the ids have doubled bounds both memory and time.
            if held > limit:
                parts = [_distinct(parts)]
                held = len(parts[0])
                limit = 2 * len(parts[0])
    keys, texts = _distinct(parts).columns
    if not len(keys):
        raise UserError(f"--ids: the files have no id of the table {name!r}.")
    rows = keys.to_numpy()
    return _listed(
        keys, texts, hash_rows(rows, table.rows) if table.rows and table.ids == "hash" else rows
    )


def _listed(keys: pa.Array, texts: pa.Array, rows: np.ndarray) -> pa.Table:
    """Return the table of `id` and `row`. The ids are integers unless some have a text."""
    all_integers = texts.null_count == len(texts)
    ids = keys if all_integers else pc.coalesce(texts, keys.cast(texts.type))
    return pa.table({"id": ids, "row": rows}).sort_by("id")


def _ids_in(
    listed: Listed, options: ReadOptions, features: dict[str, FeatureConfig], config: Config
) -> Iterator[pa.Table]:
    """Yield a file's ids as `_KEYED` tables. It must have the column of at least one feature."""
    missing = []
    encoder = Encoder.of(config.data_spec).only_inputs()
    for name, feature in features.items():
        table = config.tables[feature.table]
        # Knowing the feature, the reader of text mends ids with a decimal comma.
        reader = replace(encoder.reading_features([name]), features=((name, feature, table),))
        try:
            file = inspect(listed, options, reader)
        except MissingColumnError as error:
            missing.append(error)
            continue
        row = 0
        for rows in file.read(reader) if file else ():
            with locating_errors(listed.path, row, feature.column_or(name)):
                column = bucket_ids(rows[0], feature) if feature.bucket_count else rows[0]
                bags(column, feature, table)  # called only for its checks
            row += len(rows)
            _, ids, _ = feature_values(column, feature)
            yield _keyed(ids, feature, direct=table.ids == "direct")
    if len(missing) == len(features):
        raise missing[0]


def _keyed(values: pa.Array, feature: FeatureConfig, direct: bool) -> pa.Table:
    keys, present = feature_keys(values, feature, direct)
    return pa.table([keys, id_texts(values, keys)], schema=_KEYED).filter(present)


def _distinct(parts: list[pa.Table]) -> pa.Table:
    joined = pa.concat_tables(parts)
    _, first_indices = np.unique(joined["key"].to_numpy(), return_index=True)
    return joined.take(first_indices)
