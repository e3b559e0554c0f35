"""Makes a retrieval task's `Catalogue`, from files of items or else from the training files."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.core.errors import UserError
from trainer.core.schema import FeatureConfig
from trainer.data.catalogue import Catalogue, encoded
from trainer.data.config import DataSpec
from trainer.data.discovery.listing import Note
from trainer.data.discovery.opening import checked_files
from trainer.data.discovery.survey import FileHead, check_separator
from trainer.data.sources.source import UserFile
from trainer.data.sources.text.csv import TextFile
from trainer.data.transforms.encoder import ColumnReader, Encoder
from trainer.data.transforms.parsing.ids import feature_keys, feature_values, id_texts
from trainer.data.transforms.parsing.labels import item_keys
from trainer.data.transforms.parsing.printed_lists import is_plain_text
from trainer.data.transforms.parsing.values import locating_errors, plain, within_lists
from trainer.data.transforms.towers import item_encoder

LEAST_MERGED = 2**20  # values that collect before they are merged into the distinct ones


class ItemRows(Protocol):
    """A file of items, or a table in memory."""

    @property
    def path(self) -> str: ...

    def read(self, encoder: ColumnReader, /) -> Iterator[pa.RecordBatch]: ...


def item_files(spec: DataSpec, entries: list[str], key: str, note: Note) -> list[UserFile]:
    """List and check the files of items that a config's or a command's `key` names."""
    options = spec.data.read_options
    own = replace(options, format=None, columns=(), optional=(), skips_bad_rows=False)
    return checked_files(entries, own, _reader(spec, filters=False), key, note)


def listed_items(spec: DataSpec, files: Sequence[ItemRows]) -> Catalogue:
    """Return the catalogue of files with a row for each item. All its counts are 0."""
    pieces = list(_labelled_items(spec, files, _reader(spec, filters=False)))
    items = _joined(pieces)
    distinct = _distinct(items)
    if len(distinct) < len(items) and items.num_columns > 2:
        keys = np.sort(items.column(0).to_numpy())
        twice = items.filter(pc.equal(items.column(0), keys[1:][keys[1:] == keys[:-1]][0]))
        shown = twice.column(1)[0].as_py() or twice.column(0)[0].as_py()
        raise UserError(f"{files[0].path}: the item {shown!r:.60} has several rows. Keep one.")
    return _catalogue(spec, distinct, files)


def check_item_lists(
    spec: DataSpec,
    files: Sequence[ItemRows],
    lists: Collection[str],
    signs_in_ids: Mapping[str, str],
) -> None:
    """Refuse items whose lists are not written as the training files', which `Splits` describes."""
    assert spec.retrieval
    features = {name: spec.features[name] for name in spec.retrieval.item_features}
    joined = {name: x for name, x in features.items() if x.list_separator or name in lists}
    reader = Encoder.of(spec).only_inputs().reading_features(joined)
    for file in files if joined else ():
        if (rows := next(filter(len, file.read(reader)), None)) is None:
            continue
        head = FileHead.of(file.path, rows)
        for name, feature in joined.items():
            column = feature.column_or(name)
            if feature.list_separator:
                remedy = "Join them as in training."
                check_separator(head, name, feature, signs_in_ids.get(name), remedy)
            elif _has_plain_text(head.columns[column]):
                raise UserError(
                    f"{file.path}, column {column!r}: it has text, and a model that is trained on "
                    "lists cannot split that. Give lists, as Parquet has them."
                )


def _has_plain_text(values: pa.Array) -> bool:
    return bool(pa.types.is_string(values.type) and is_plain_text(values).any())


def trained_items(spec: DataSpec, files: Sequence[UserFile]) -> Catalogue:
    """Return the catalogue of the training files' labels, and of any history that is learnt from.

    An item has the features of the last row whose label it is. All counts are 0.
    """
    assert spec.retrieval
    items = _all_distinct(_labelled_items(spec, files, _reader(spec, filters=True)))
    if history := spec.retrieval.history:
        items = _all_distinct([items, _all_distinct(_history_items(spec, history, files))])
    return _catalogue(spec, items, files)


def _reader(spec: DataSpec, filters: bool) -> ColumnReader:
    """Return a reader of the label's column, and then of the others of the item's side."""
    assert spec.retrieval
    encoder = Encoder.of(spec)
    if not filters:
        encoder = replace(encoder, derivation=encoder.only_inputs().derivation)
    return encoder.reading_values(spec.item_columns)


def _labelled_items(
    spec: DataSpec, files: Sequence[ItemRows], reader: ColumnReader
) -> Iterator[pa.Table]:
    """Yield each row's key, its id if that is text, and the item's other columns."""
    assert spec.retrieval
    encoder = item_encoder(Encoder.of(spec), spec.retrieval)
    for file in files:
        first_row = 0
        for rows in file.read(reader):
            ids = plain(rows.column(0))
            with locating_errors(
                file.path, None if reader.filters else first_row, rows.field(0).name
            ):
                keys = item_keys(
                    ids, encoder.format_of(spec.retrieval.label), "Give each row its id."
                )
            if not reader.filters:  # a bad value is refused here, where its row is still known
                encoded(encoder, rows, file.path, first_row)
            first_row += len(rows)
            yield _with_keys(keys, ids, rows.remove_column(0))


def _history_items(spec: DataSpec, name: str, files: Sequence[UserFile]) -> Iterator[pa.Table]:
    feature: FeatureConfig = spec.features[name]
    reader = Encoder.of(spec).reading_values([feature.column_or(name)])
    for file in files:
        for rows in file.read(reader):
            with locating_errors(file.path, None, feature.column_or(name)):
                offsets, ids, _ = feature_values(rows.column(0), feature)
                with within_lists(offsets):
                    keys, present = feature_keys(ids, feature, direct=False)
            yield _with_keys(keys, ids, rows.select([])).filter(present)


def _with_keys(keys: np.ndarray, ids: pa.Array, others: pa.RecordBatch) -> pa.Table:
    is_number = pa.types.is_signed_integer(ids.type) or pa.types.is_floating(ids.type)
    texts = pa.nulls(len(ids), pa.large_string()) if is_number else id_texts(ids, keys)
    columns = [keys, texts, *map(plain, others.columns)]
    return pa.table(columns, names=["shardline.key", "shardline.text", *others.column_names])


def _joined(pieces: Sequence[pa.Table]) -> pa.Table:
    try:
        return pa.concat_tables(pieces, promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise UserError(
            f"The files give the items' features different types. Save them alike. {error}"
        ) from None


def _distinct(items: pa.Table) -> pa.Table:
    """Keep each key's last row, in the order of the keys."""
    _, from_end = np.unique(items.column(0).to_numpy()[::-1], return_index=True)
    return items.take(len(items) - 1 - from_end)


def _all_distinct(pieces: Iterable[pa.Table]) -> pa.Table:
    """Like `_distinct`, in memory that grows with the items and not with the rows."""
    held: list[pa.Table] = []
    waiting = 0
    for piece in pieces:
        held.append(piece)
        waiting += len(piece)
        if waiting > max(LEAST_MERGED, len(held[0])):
            held = [_distinct(_joined(held))]
            waiting = 0
    return _distinct(_joined(held))


def _catalogue(spec: DataSpec, items: pa.Table, files: Sequence[ItemRows]) -> Catalogue:
    """Give the ids the type that the first file has for them. In text, numerals are integers."""
    keys, texts, *others = items.combine_chunks().columns
    first = next(rows for file in files for rows in file.read(_reader(spec, filters=False)))
    kind = plain(first.column(0)).type
    has_texts = texts.null_count < len(texts)
    if has_texts or (pa.types.is_string(kind) and not isinstance(files[0], TextFile)):
        ids = pc.coalesce(texts, keys.cast(pa.large_string()))
        is_unsigned = kind == pa.uint64() and pc.all(pc.ascii_is_decimal(ids)).as_py()
        ids = ids.cast(pa.uint64() if is_unsigned else pa.string())
    else:
        ids = keys
        with suppress(pa.ArrowInvalid):  # other files may have larger ones
            ids = keys.cast(kind) if pa.types.is_integer(kind) else keys
    return Catalogue.of(keys.to_numpy(), pa.table([ids, *others], names=spec.item_columns))
