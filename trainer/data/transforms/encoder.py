"""Encodes a file's columns as samples: labels, dense values and bags of table rows.

Every reader in `sources` hands its raw Arrow rows to an `Encoder`, so all formats follow the same
rules. For a model, the samples are packed into records, which are then collated into tensors.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import pyarrow as pa

from trainer.core.errors import MissingColumnError, MissingColumnsError, UserError, suggest
from trainer.core.schema import FeatureConfig, TableConfig
from trainer.data.config import DataSpec
from trainer.data.records.layout import RECORD, RecordLayout
from trainer.data.transforms.ids import bags, groups
from trainer.data.transforms.labels import BINARY, LabelFormat, label_values
from trainer.data.transforms.values import (
    BadValueError,
    as_type,
    dense_values,
    fold,
    locating_errors,
    sample_weights,
)
from trainer.data.transforms.vectors import vector_values
from trainer.data.transforms.weights import bag_weights
from trainer.io.paths import reading

if TYPE_CHECKING:
    from trainer.data.records.packing import Packer

MAX_REMEMBERED = 16  # headers and schemas, for which the work that they take is kept

# Rows that have been read but not yet encoded. Calling it returns their samples, on any thread.
Piece = Callable[[], pa.RecordBatch]


class _Column(NamedTuple):
    """A column of the samples, and the file's column that it is made from."""

    field: pa.Field
    key: str  # the config key that names the file's column
    name: str  # of the file's column, as the config spells it
    convert: Callable[..., object]
    extra_inputs: tuple[str, ...] = ()  # further columns of the file that `convert` takes


@dataclass(frozen=True)
class Encoder:
    """Turns raw rows into samples, which are record batches with these columns:

    - labelN: float32, as `labels` has it for each kind of task.
    - denseN: float64 with NaN where missing or, for a vector, a float32 list of fixed size.
    - bagsN: the list of table rows that feature N looks up or, in a keyed table, of keys.
    - weightsN: if feature N is weighted, a list with a weight for each of those rows.
    - sample_weight and group, if the config names them.
    - keptN: one of the file's own columns, unchanged.

    Under `packs`, all but the kept ones are packed into one column of records.

    Its repr is part of the key of the conversion cache.
    """

    labels: tuple[str, ...]
    dense: tuple[str, ...]
    features: tuple[tuple[str, FeatureConfig, TableConfig], ...]
    sample_weight: str | None = None
    group: str | None = None
    kept: tuple[tuple[str, pa.DataType], ...] = ()
    lists: tuple[str, ...] = ()  # features trained on lists, for which unsplit text is refused
    vectors: tuple[tuple[str, int], ...] = ()  # dense columns, each with its width
    signed_labels: tuple[str, ...] = ()  # written as -1 and 1
    label_formats: tuple[tuple[str, LabelFormat], ...] = ()  # a label with none is `BINARY`
    packs: bool = False

    @classmethod
    def of(cls, spec: DataSpec) -> Self:
        data = spec.data
        features = tuple((name, f, spec.tables[f.table]) for name, f in spec.features.items())
        return cls(
            labels=tuple(data.label),
            dense=tuple(data.dense),
            features=features,
            sample_weight=data.sample_weight,
            group=data.group,
            vectors=tuple(data.vector_widths.items()),
            label_formats=tuple((name, LabelFormat.of(x)) for name, x in spec.tasks.items()),
        )

    @classmethod
    def of_kept(cls, names: Iterable[str]) -> Self:
        """Return an encoder that is only good to `locate` these columns."""
        return cls(labels=(), dense=(), features=()).keeping(dict.fromkeys(names, pa.null()))

    def packing(self) -> Self:
        """Return the encoder that makes records of the same samples."""
        return self if self.packs else replace(self, packs=True)

    def signed(self, labels: tuple[str, ...]) -> Self:
        """Return the encoder for a file that writes these labels as -1 and 1."""
        if labels not in self._signed:
            self._signed[labels] = replace(self, signed_labels=labels)
        return self._signed[labels]

    def without_features(self) -> Self:
        return replace(self, features=())

    def only_inputs(self) -> Self:
        """Return the encoder of what a model needs to score."""
        return replace(self, labels=(), sample_weight=None, group=None)

    def keeping(self, types: Mapping[str, pa.DataType]) -> Self:
        """Return an encoder that also passes these columns through, cast to their `types`."""
        return replace(self, kept=tuple(types.items()))

    @property
    def names(self) -> list[str]:
        """The file's columns, as the config spells them."""
        return list(dict.fromkeys(column.name for column in self._columns))

    def only_targets(self) -> Self:
        """Return the encoder of what the metrics need: labels, sample weights and groups."""
        return replace(self, features=(), dense=(), vectors=())

    def format_of(self, label: str) -> LabelFormat:
        return dict(self.label_formats).get(label, BINARY)

    def labels_of(self, kind: str) -> tuple[str, ...]:
        """Return the labels whose `LabelFormat` is of this kind."""
        return tuple(name for name in self.labels if self.format_of(name).kind == kind)

    @property
    def required(self) -> tuple[str, ...]:
        """The file's columns that may have no missing values, unless a label's task allows it."""
        return (*self.labels, *filter(None, [self.sample_weight]))

    @property
    def numbers(self) -> tuple[str, ...]:
        """The file's columns that hold one number."""
        others = {*dict(self.vectors), *self.labels_of("class")}
        return tuple(name for name in (*self.dense, *self.required) if name not in others)

    @property
    def single_ids(self) -> tuple[str, ...]:
        """The file's columns of ids that no separator splits."""
        unsplit = (name for name, feature, _ in self.features if not feature.list_separator)
        return (*unsplit, *self.labels_of("class"), *filter(None, [self.group]))

    @cached_property
    def schema(self) -> pa.Schema:
        fields = [column.field for column in self._columns]
        return pa.schema([RECORD, *fields[len(self.layout.slots) :]] if self.packs else fields)

    @cached_property
    def layout(self) -> RecordLayout:
        """The layout of the samples as records."""
        return RecordLayout(column.field for column in self._columns if column.key != "keep")

    def unpack(self, records: pa.LargeBinaryArray, wanted: "Encoder") -> pa.RecordBatch:
        """Return this encoder's records as the samples of one that has some of its columns."""
        unpacked = self.layout.unpack(records)
        found = {(x.key, x.name): unpacked[x.field.name] for x in self._columns}
        arrays = [found[x.key, x.name].cast(x.field.type) for x in wanted._columns]
        return pa.record_batch(arrays, schema=wanted.schema)

    def locate(self, header: list[str], path: str) -> dict[str, str]:
        """Map each column of the config to its name in a file. Case and spaces may differ."""
        for known, names in self._headers.copy():
            if known == header:
                return names
        found = {}
        for wanted in self._columns:
            name = wanted.name
            key = wanted.key
            matches = [column for column in header if column == name]
            matches = matches or [column for column in header if fold(column) == fold(name)]
            if not matches:
                lacking = set(map(fold, self.names)) - set(map(fold, header))
                error_type = (
                    MissingColumnsError
                    if 2 * len(lacking) > len(self.names)
                    else MissingColumnError
                )
                raise error_type(
                    f"{path} has no column {name!r}, which {key} names. {suggest(name, header)}",
                    key,
                )
            if len(matches) > 1:
                raise UserError(f"{path} has {len(matches)} columns {name!r}. Rename all but one.")
            found[name] = matches[0]
        self._headers.append((list(header), found))
        return found

    def encode(
        self, raw: pa.RecordBatch, names: dict[str, str], path: str, first_row: int
    ) -> pa.RecordBatch:
        """Encode the rows of a file that start at `first_row`. `names` comes from `locate`."""

        def convert(index: int) -> pa.Array:
            column = self._columns[index]
            with reading(path), locating_errors(path, first_row, names[column.name]):
                try:
                    inputs = [raw.column(names[n]) for n in (column.name, *column.extra_inputs)]
                    values = column.convert(*inputs)
                except BadValueError as error:
                    if error.index:  # another column may have an earlier bad row, to report first
                        self.encode(raw[: error.index], names, path, first_row)
                    raise
            return values if isinstance(values, pa.Array) else pa.array(values)

        indices = range(len(self._columns))
        if not self.packs:
            return pa.record_batch(list(map(convert, indices)), schema=self.schema)
        records = self._packer(raw.schema, names).pack(raw, convert)
        kept = map(convert, indices[len(self.layout.slots) :])
        return pa.record_batch([records, *kept], schema=self.schema)

    def _packer(self, schema: pa.Schema, names: dict[str, str]) -> "Packer":
        for known, known_names, packer in self._packers.copy():
            if known.equals(schema) and known_names == names:
                return packer
        # Numba takes long to import, and the commands that only check files do without.
        from trainer.data.records.packing import Packer, Source

        features = {name: (feature, table) for name, feature, table in self.features}
        sources = []
        for column in self._columns[: len(self.layout.slots)]:
            name = column.name
            feature, table = features[name] if column.key == "features" else (None, None)
            is_signed = name in self.signed_labels
            source = Source(names[name], is_signed, feature, table, name in self.lists)
            sources.append(source._replace(is_binary=self.format_of(name).kind == "binary"))
        packer = Packer(self.layout, sources, schema)
        self._packers.append((schema, names, packer))
        return packer

    @cached_property
    def _packers(self) -> "deque[tuple[pa.Schema, dict[str, str], Packer]]":
        return deque(maxlen=MAX_REMEMBERED)

    @cached_property
    def _headers(self) -> deque[tuple[list[str], dict[str, str]]]:
        return deque(maxlen=MAX_REMEMBERED)

    @cached_property
    def _signed(self) -> dict[tuple[str, ...], Self]:
        return {}

    @cached_property
    def _columns(self) -> list[_Column]:
        return list(self._list_columns())

    def _list_columns(self) -> Iterator[_Column]:
        for n, name in enumerate(self.labels):
            format = self.format_of(name)
            labels = partial(label_values, signed=name in self.signed_labels, format=format)
            yield _Column(pa.field(f"label{n}", format.type), "data.label", name, labels)
        widths = dict(self.vectors)
        for n, name in enumerate(self.dense):
            if width := widths.get(name):
                field = pa.field(f"dense{n}", pa.list_(pa.float32(), width))
                yield _Column(field, "data.dense", name, partial(vector_values, width=width))
            else:
                yield _Column(pa.field(f"dense{n}", pa.float64()), "data.dense", name, dense_values)
        # Until a batch is on the device, table rows are only copied, which is faster in int32.
        is_narrow = all(table.rows and table.rows <= 2**31 for *_, table in self.features)
        dtype = np.int32 if is_narrow else np.int64
        for n, (name, feature, table) in enumerate(self.features):
            field = pa.field(f"bags{n}", pa.large_list(pa.from_numpy_dtype(dtype)))
            is_list = name in self.lists
            convert = partial(bags, feature=feature, table=table, is_list=is_list, dtype=dtype)
            yield _Column(field, "features", name, convert)
            if feature.is_weighted:
                field = pa.field(f"weights{n}", pa.large_list(pa.float32()))
                weigh = partial(bag_weights, name=name, feature=feature)
                key = f"features.{name}.weights"
                yield _Column(field, key, feature.weights or name, weigh, (name,))
        if self.sample_weight:
            field = pa.field("sample_weight", pa.float32())
            yield _Column(field, "data.sample_weight", self.sample_weight, sample_weights)
        if self.group:
            yield _Column(pa.field("group", pa.int64()), "data.group", self.group, groups)
        for n, (name, kind) in enumerate(self.kept):
            yield _Column(pa.field(f"kept{n}", kind), "keep", name, partial(as_type, kind=kind))
