"""Encodes a file's columns as samples: labels, dense values and bags of table rows.

Every reader in `sources` hands its raw Arrow rows to an `Encoder`, so all formats follow the same
rules. For a model, the samples are packed into records, which are then collated into tensors.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import pyarrow as pa

from trainer.core.schema import NONE, FeatureConfig, TableConfig
from trainer.data.config import DataSpec
from trainer.data.records.layout import RECORD, RecordLayout
from trainer.data.sql.query import SqlQuery
from trainer.data.transforms.columns import (
    KEYS,
    Carried,
    SampleColumn,
    carried_columns,
    sample_columns,
)
from trainer.data.transforms.derivation import Derivation, FileRows, evaluated
from trainer.data.transforms.locator import MAX_REMEMBERED, Locator
from trainer.data.transforms.parsing.buckets import bucket_ids
from trainer.data.transforms.parsing.events import check_actions, present_ids
from trainer.data.transforms.parsing.labels import BINARY, LabelFormat
from trainer.data.transforms.parsing.values import (
    BadValueError,
    fold,
    locating_errors,
    plain,
)
from trainer.data.transforms.structs import is_field
from trainer.io.paths import reading

if TYPE_CHECKING:
    from trainer.data.records.packing import Packer

NO_DERIVATION = Derivation()

# Rows that have been read but not yet encoded. Calling it returns their samples, on any thread.
Piece = Callable[[], pa.RecordBatch]


@dataclass(frozen=True)
class Encoder:
    """Turns raw rows into samples, which are record batches with these columns:

    - labelN: float32, as `labels` has it for each kind of task.
    - denseN: float64 with NaN where missing or, for a vector, a float32 list of fixed size.
    - bagsN: the list of table rows that feature N looks up or, in a keyed table, of keys.
    - weightsN: if feature N is weighted, a list with a weight for each of those rows.
    - more bagsN, for which no table is looked up: int64 lists that are `carried` to the step.
    - sample_weight and group, if the config names them.
    - keptN: one of the file's own columns, unchanged.
    - byN: the list of texts that a column to slice metrics by has, or a feature's buckets.

    Under `packs`, all but those last two kinds are packed into one column of records.

    Its repr is part of the key of the conversion cache.
    """

    labels: tuple[str, ...]
    dense: tuple[str, ...]
    features: tuple[tuple[str, FeatureConfig, TableConfig], ...]
    sample_weight: str | None = None
    group: str | None = None
    kept: tuple[tuple[str, pa.DataType], ...] = ()
    by: tuple[tuple[str, str], ...] = ()  # each with the flag or argument that names it
    lists: tuple[str, ...] = ()  # features trained on lists, for which unsplit text is refused
    vectors: tuple[tuple[str, int], ...] = ()  # dense columns, each with its width
    signed_labels: tuple[str, ...] = ()  # written as -1 and 1
    label_formats: tuple[tuple[str, LabelFormat], ...] = ()  # a label with none is `BINARY`
    derivation: Derivation = NO_DERIVATION
    carried: tuple[Carried, ...] = ()
    unread: tuple[str, ...] = ()  # the samples' fields that stay empty, whatever a file has
    packs: bool = False

    @classmethod
    def of(cls, spec: DataSpec) -> Self:
        data = spec.data
        features = tuple((name, f, spec.tables[f.table]) for name, f in spec.features.items())
        is_verbatim = bool(
            spec.retrieval and spec.features[spec.retrieval.target].separator == NONE
        )
        formats = {name: LabelFormat.of(x, is_verbatim) for name, x in spec.tasks.items()}
        return cls(
            labels=tuple(data.label),
            dense=tuple(data.dense),
            features=features,
            sample_weight=data.sample_weight,
            group=data.group,
            vectors=tuple(data.vector_widths.items()),
            label_formats=tuple(formats.items()),
            derivation=Derivation.of(data),
            carried=tuple(carried_columns(spec)),
        )

    @classmethod
    def of_kept(cls, names: Iterable[str]) -> Self:
        """Return an encoder that is only good to `locate` these columns."""
        return cls(labels=(), dense=(), features=()).keeping(dict.fromkeys(names, pa.null()))

    @staticmethod
    def of_stored(keys: Mapping[str, str]) -> "ColumnReader":
        """Return a reader of these stored columns. Each comes with the config key that names it."""
        return ColumnReader((), (), (), shown=tuple(keys.items()))

    def reading(self, columns: Iterable[str]) -> "ColumnReader":
        """Return a reader of these columns as they are before encoding, stored or derived."""
        keys = {column.name: column.key for column in self.columns}
        shown = {name: keys.get(name, "keep") for name in columns}
        return ColumnReader((), (), (), derivation=self.derivation, shown=tuple(shown.items()))

    def reading_values(self, columns: Sequence[str]) -> "ColumnReader":
        """Like `reading`, but text is read as for encoding: with its decimal sign, and so on."""
        wanted = set(map(fold, columns))
        return replace(
            self.reading(columns),
            labels=tuple(x for x in self.labels if fold(x) in wanted),
            label_formats=self.label_formats,
            dense=tuple(x for x in self.dense if fold(x) in wanted),
            vectors=tuple(x for x in self.vectors if fold(x[0]) in wanted),
            features=tuple(x for x in self.features if fold(x[1].column_or(x[0])) in wanted),
        )

    def reading_features(self, names: Iterable[str]) -> "ColumnReader":
        """Return a reader of the columns of these features."""
        columns = {name: feature.column_or(name) for name, feature, _ in self.features}
        return self.reading(columns[name] for name in names)

    def packing(self) -> Self:
        """Return the encoder that makes records of the same samples."""
        return self if self.packs else replace(self, packs=True)

    def signed(self, labels: tuple[str, ...]) -> Self:
        """Return the encoder for a file that writes these labels as -1 and 1."""
        if labels not in self._signed:
            self._signed[labels] = replace(self, signed_labels=labels)
        return self._signed[labels]

    def without_features(self) -> Self:
        return replace(self, features=(), carried=())

    def only_inputs(self) -> Self:
        """Return the encoder of what a model needs to score, which leaves out no row."""
        derivation = replace(self.derivation, where=None)
        return replace(self, labels=(), sample_weight=None, group=None, derivation=derivation)

    def keeping(self, types: Mapping[str, pa.DataType]) -> Self:
        """Return an encoder that also passes these columns through, cast to their `types`."""
        return replace(self, kept=tuple(types.items()))

    @property
    def names(self) -> list[str]:
        """The file's columns and fields that are read, as the config spells them."""
        return list(self._locator.keys)

    @property
    def filters(self) -> bool:
        """Whether `data.where` may leave rows out."""
        return bool(self.derivation.where)

    def only_targets(self) -> Self:
        """Return the encoder of what the metrics need: labels, sample weights and groups."""
        return replace(self, features=(), carried=(), dense=(), vectors=())

    def index_of(self, role: str) -> int | None:
        """Return the index among a batch's features of the `carried` column with this role."""
        roles = [each.role for each in self.carried]
        return len(self.features) + roles.index(role) if role in roles else None

    def format_of(self, label: str) -> LabelFormat:
        return dict(self.label_formats).get(label, BINARY)

    def labels_of(self, kind: str) -> tuple[str, ...]:
        """Return the labels whose `LabelFormat` is of this kind."""
        return tuple(name for name in self.labels if self.format_of(name).kind == kind)

    def as_written(self, names: dict[str, str]) -> dict[str, str]:
        """Of the `names` from `locate`, keep the columns that are encoded whole, as they are."""
        whole = [name for name in self.stored(names) if not is_field(name, names[name])]
        return {} if self.filters else {name: names[name] for name in whole}

    @cached_property
    def schema(self) -> pa.Schema:
        fields = [column.field for column in self.columns]
        return pa.schema([RECORD, *fields[len(self.layout.slots) :]] if self.packs else fields)

    @cached_property
    def layout(self) -> RecordLayout:
        """The layout of the samples as records."""
        packed = self.columns[: len(self.columns) - len(self.kept) - len(self.by)]
        return RecordLayout(column.field for column in packed)

    def unpack(self, records: pa.LargeBinaryArray, wanted: "Encoder") -> pa.RecordBatch:
        """Return this encoder's records as the samples of one that has some of its columns."""
        unpacked = self.layout.unpack(records)
        found = {x.identity: unpacked[x.field.name] for x in self.columns}
        arrays = [found[x.identity].cast(x.field.type) for x in wanted.columns]
        return pa.record_batch(arrays, schema=wanted.schema)

    def locate(self, header: list[str], path: str) -> dict[str, str]:
        """Map each of `names` to the file's column that holds it. Case and spaces may differ."""
        return self._locator.locate(header, path)

    def check_columns(self, schema: pa.Schema, path: str, optional: Iterable[str] = ()) -> None:
        """Refuse a file that lacks one of `names`, unless that is an `optional` field."""
        self._locator.check(schema, path, optional)

    def encode(
        self,
        raw: pa.RecordBatch,
        names: dict[str, str],
        path: str,
        first_row: int,
        wanted: pa.BooleanArray | None = None,
    ) -> pa.RecordBatch:
        """Encode the rows of a file that start at `first_row`. `names` comes from `locate`.

        Rows that are not `wanted`, or that `data.where` leaves out, give no sample and no error.
        """
        rows = FileRows(raw, names, path, first_row)
        with reading(path):
            if wanted is not None:
                rows = rows.filter(wanted)
            return self._samples(self.derivation.filtered(rows))

    def plain_packer(self, schema: pa.Schema, names: dict[str, str]) -> "Packer | None":
        """Return the packer of raw rows, unless `encode` has more to do than to pack them."""
        if self.filters or self._actions or not self._reads_as_stored(names):
            return None
        return self._packer(schema, names, lambda column: names[column.name])

    def _reads_as_stored(self, names: dict[str, str]) -> bool:
        return not (self._computes or any(is_field(name, names[name]) for name in self._dotted))

    def _samples(self, rows: FileRows) -> pa.RecordBatch:
        if not self._reads_as_stored(rows.names):
            return self._converted(self._inputs(rows), rows, lambda column: column.field.name)
        return self._converted(rows.raw, rows, lambda column: rows.names[column.name])

    def _inputs(self, rows: FileRows) -> pa.RecordBatch:
        """Return what each of `columns` is converted from, under the name of its field."""
        derived = evaluated(self.query, rows)
        inputs = {}
        for column in self.columns:
            if column.field.name in self.unread:
                is_needed = column.key in ("data.label", "data.sample_weight")  # a null is refused
                inputs[column.field.name] = pa.repeat(0 if is_needed else None, len(rows.raw))
                continue
            name = self._derived(column)
            values = derived[name] if name else rows.column(column.name)
            if column.feature and column.feature[1].bucket_count:
                with locating_errors(rows.path, rows.rows, column.name):
                    values = bucket_ids(values, column.feature[1])
            inputs[column.field.name] = values
        return pa.record_batch(inputs)

    def _converted(
        self, inputs: pa.RecordBatch, rows: FileRows, source: Callable[[SampleColumn], str]
    ) -> pa.RecordBatch:
        """Return the samples. `source` names the one of the `inputs` that a column is made from."""

        def convert(index: int) -> pa.Array:
            column = self.columns[index]
            shown = source(column) if inputs is rows.raw else column.name
            with locating_errors(rows.path, rows.rows, shown):
                try:
                    read = filter(None, (column, column.ids))
                    values = column.convert(*(inputs.column(source(x)) for x in read))
                except BadValueError as error:
                    if error.index:  # another column may have an earlier bad row, to report first
                        self._samples(replace(rows, raw=rows.raw[: error.index]))
                    raise
            return values if isinstance(values, pa.Array) else pa.array(values)

        for ids, actions in self._actions:
            assert ids.feature and actions.feature
            with locating_errors(rows.path, rows.rows, ids.name):
                written = present_ids(inputs.column(source(ids)), ids.feature[1])
            with locating_errors(rows.path, rows.rows, actions.name):
                done = present_ids(inputs.column(source(actions)), actions.feature[1])
                check_actions(done, written, ids.feature[0])
        indices = range(len(self.columns))
        if not self.packs:
            return pa.record_batch(list(map(convert, indices)), schema=self.schema)
        records = self._packer(inputs.schema, rows.names, source).pack(inputs, convert)
        kept = map(convert, indices[len(self.layout.slots) :])
        return pa.record_batch([records, *kept], schema=self.schema)

    def _packer(
        self, schema: pa.Schema, names: dict[str, str], source: Callable[[SampleColumn], str]
    ) -> "Packer":
        for known, known_names, packer in self._packers.copy():
            if known.equals(schema) and known_names == names:
                return packer
        # Numba takes long to import, and the commands that only check files do without.
        from trainer.data.records.packing import Packer, SlotSource

        sources = []
        for column in self.columns[: len(self.layout.slots)]:
            table = KEYS if column.field.name.startswith("bags") else None
            name, feature, table = column.feature or (column.name, None, table)
            is_signed = name in self.signed_labels
            found = SlotSource(source(column), is_signed, feature, table, name in self.lists)
            sources.append(found._replace(is_binary=self.format_of(name).kind == "binary"))
        packer = Packer(self.layout, sources, schema)
        self._packers.append((schema, names, packer))
        return packer

    def _derived(self, column: SampleColumn) -> str | None:
        """Return the derived column that one is made from, if any. A kept one is the file's own."""
        return None if column.key == "keep" else self.derivation.derived(column.name)

    def stored(self, names: Iterable[str | None]) -> tuple[str, ...]:
        """Keep those of the `names` that are the file's own columns, and are not left unread."""
        own = (name for name in names if name and not self.derivation.derived(name))
        return tuple(name for name in own if name not in self._unread_names)

    @cached_property
    def _unread_names(self) -> set[str]:
        """The columns that nothing is encoded from. They may still be kept as they are."""
        unread = {column.name for column in self.columns if column.field.name in self.unread}
        return unread - {column.name for column in self._read_columns if column.key != "keep"}

    @cached_property
    def query(self) -> SqlQuery:
        """The query of the derived columns that it encodes."""
        return self.derivation.query(filter(None, map(self._derived, self._read_columns)))

    @cached_property
    def whole_query(self) -> SqlQuery:
        """`query` and `data.where` together, which is never run, and says what both read."""
        return self.derivation.query(self.query.expressions, filters=True)

    @cached_property
    def _locator(self) -> Locator:
        keys: dict[str, str] = {}
        own = (
            (column.name, column.key) for column in self._read_columns if not self._derived(column)
        )
        for name, key in (*own, *self.whole_query.inputs.items()):
            keys.setdefault(name, key)
        return Locator(keys, dict(self.derivation.derive))

    @cached_property
    def _dotted(self) -> list[str]:
        return [name for name in self.names if "." in name]

    @cached_property
    def _computes(self) -> bool:
        return bool(self.query.expressions or self.unread) or any(
            x.bucket_count for _, x, _ in self.features
        )

    @cached_property
    def _packers(self) -> "deque[tuple[pa.Schema, dict[str, str], Packer]]":
        return deque(maxlen=MAX_REMEMBERED)

    @cached_property
    def _signed(self) -> dict[tuple[str, ...], Self]:
        return {}

    @cached_property
    def columns(self) -> list[SampleColumn]:
        """The samples' columns, before any are packed."""
        return list(self._list_columns())

    @cached_property
    def _actions(self) -> list[tuple[SampleColumn, SampleColumn]]:
        """The column of each sequence that has actions, with theirs, if it has both."""
        bags = {column.feature[0]: column for column in self.columns if column.feature}
        pairs = ((name, feature.actions) for name, feature, _ in self.features)
        return [(bags[name], bags[actions]) for name, actions in pairs if actions in bags]

    @property
    def _read_columns(self) -> list[SampleColumn]:
        return [column for column in self.columns if column.field.name not in self.unread]

    def _list_columns(self) -> Iterator[SampleColumn]:
        return sample_columns(self)


@dataclass(frozen=True)
class ColumnReader(Encoder):
    """An encoder that encodes nothing, for looking at columns. They keep their names and types."""

    shown: tuple[tuple[str, str], ...] = ()  # each column, with the config key that names it

    def _samples(self, rows: FileRows) -> pa.RecordBatch:
        return self._inputs(rows)

    def _derived(self, column: SampleColumn) -> str | None:
        return self.derivation.derived(column.name)

    def _list_columns(self) -> Iterator[SampleColumn]:
        return (
            SampleColumn(pa.field(name, pa.null()), key, name, plain) for name, key in self.shown
        )
