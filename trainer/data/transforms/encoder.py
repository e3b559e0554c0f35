"""Encodes a file's columns as samples: labels, dense values and bags of table rows.

Every reader in `sources` hands its raw Arrow rows to an `Encoder`, so all formats follow the same
rules. `trainer.data.loader.collate` then turns the samples into tensors.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from trainer.core.errors import MissingColumnError, MissingColumnsError, UserError, suggest
from trainer.core.schema import FeatureConfig, TableConfig
from trainer.data.config import DataSpec
from trainer.data.transforms.ids import bags, groups
from trainer.data.transforms.labels import label_values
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

    - labelN: float32, 0 or 1.
    - denseN: float64 with NaN where missing or, for a vector, a float32 list of fixed size.
    - bagsN: the list of table rows that feature N looks up.
    - weightsN: if feature N is weighted, a list with a weight for each of those rows.
    - sample_weight and group, if the config names them.
    - keptN: one of the file's own columns, unchanged.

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
        )

    @classmethod
    def of_kept(cls, names: Iterable[str]) -> Self:
        """Return an encoder that is only good to `locate` these columns."""
        return cls(labels=(), dense=(), features=()).keeping(dict.fromkeys(names, pa.null()))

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
        return list(dict.fromkeys(column.name for column in self._columns()))

    def only_targets(self) -> Self:
        """Return the encoder of what the metrics need: labels, sample weights and groups."""
        return replace(self, features=(), dense=(), vectors=())

    @property
    def required(self) -> tuple[str, ...]:
        """The file's columns that may have no missing values."""
        return (*self.labels, *filter(None, [self.sample_weight]))

    @property
    def numbers(self) -> tuple[str, ...]:
        """The file's columns that hold one number."""
        vectors = dict(self.vectors)
        return (*(name for name in self.dense if name not in vectors), *self.required)

    @property
    def single_ids(self) -> tuple[str, ...]:
        """The file's columns of ids that no separator splits."""
        unsplit = (name for name, feature, _ in self.features if not feature.list_separator)
        return (*unsplit, *filter(None, [self.group]))

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.schema([column.field for column in self._columns()])

    def locate(self, header: list[str], path: str) -> dict[str, str]:
        """Map each column of the config to its name in a file. Case and spaces may differ."""
        found = {}
        for wanted in self._columns():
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
        return found

    def encode(
        self, raw: pa.RecordBatch, names: dict[str, str], path: str, first_row: int
    ) -> pa.RecordBatch:
        """Encode the rows of a file that start at `first_row`. `names` comes from `locate`."""
        arrays = []
        for column in self._columns():
            with reading(path), locating_errors(path, first_row, names[column.name]):
                try:
                    inputs = [raw.column(names[n]) for n in (column.name, *column.extra_inputs)]
                    arrays.append(column.convert(*inputs))
                except BadValueError as error:
                    if error.index:  # another column may have an earlier bad row, to report first
                        self.encode(raw[: error.index], names, path, first_row)
                    raise
        return pa.record_batch(arrays, schema=self.schema)

    def _columns(self) -> Iterator[_Column]:
        for n, name in enumerate(self.labels):
            labels = partial(label_values, signed=name in self.signed_labels)
            yield _Column(pa.field(f"label{n}", pa.float32()), "data.label", name, labels)
        widths = dict(self.vectors)
        for n, name in enumerate(self.dense):
            if width := widths.get(name):
                field = pa.field(f"dense{n}", pa.list_(pa.float32(), width))
                yield _Column(field, "data.dense", name, partial(vector_values, width=width))
            else:
                yield _Column(pa.field(f"dense{n}", pa.float64()), "data.dense", name, dense_values)
        # Until a batch is collated, table rows are only copied, which is faster in int32.
        dtype = np.int32 if all(table.rows <= 2**31 for *_, table in self.features) else np.int64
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
