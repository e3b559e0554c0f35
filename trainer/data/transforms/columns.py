"""The columns of an `Encoder`'s samples, each with the function that makes it from a file's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from trainer.core.schema import FeatureConfig, TableConfig
from trainer.data.config import DataSpec
from trainer.data.transforms.parsing.buckets import bucket_texts
from trainer.data.transforms.parsing.events import sequence_times
from trainer.data.transforms.parsing.ids import bags, groups, slice_texts
from trainer.data.transforms.parsing.labels import label_values
from trainer.data.transforms.parsing.values import (
    as_type,
    dense_values,
    fold,
    sample_weights,
)
from trainer.data.transforms.parsing.vectors import vector_values
from trainer.data.transforms.parsing.weights import bag_weights

if TYPE_CHECKING:
    from trainer.data.transforms.encoder import Encoder

KEYS = TableConfig(dim=1)  # stands for the table of `Carried` ids, which stay keys


class SampleColumn(NamedTuple):
    """A column of the samples, and the file's column that it is made from."""

    field: pa.Field
    key: str  # the config key that names the file's column
    name: str  # of that column, which may be a field or be derived, as the config spells it
    convert: Callable[..., object]
    ids: "SampleColumn | None" = (
        None  # for weights and times, their feature's; `convert` takes it too
    )
    feature: tuple[str, FeatureConfig, TableConfig] | None = None  # whose bags these are

    @property
    def identity(self) -> tuple[str, str]:
        """What tells it from the other columns, in any encoder of the same config."""
        return self.key, self.feature[0] if self.feature else self.name


class Carried(NamedTuple):
    """A column of lists that no table looks up: ids that stay keys, or a sequence's times.

    In a batch, each is one more feature after those of the model. The times come first, in the
    order of their features, and only they go on to the device.
    """

    role: Literal["times", "target", "seen", "history"]
    key: str  # the config key that names it
    feature: FeatureConfig  # how it is read; it has a `column`
    of: str | None = None  # the feature whose times it has; they are read as that one says


def times_column(name: str, sequence: FeatureConfig) -> Carried:
    """Return the column with the times of the sequence of this `name`."""
    times = FeatureConfig(table=sequence.table, column=sequence.times)
    return Carried("times", f"features.{name}.times", times, of=name)


def carried_columns(spec: DataSpec) -> Iterator[Carried]:
    """Yield those that a run's batches need, in their order."""
    for name in spec.timed:
        yield times_column(name, spec.features[name])
    if retrieval := spec.retrieval:
        target = spec.features[retrieval.target]
        yield Carried(
            "target",
            f"tasks.{retrieval.label}",
            target.model_copy(update={"column": retrieval.label}),
        )
        if retrieval.seen:
            yield Carried("seen", f"tasks.{retrieval.label}.seen", retrieval.seen)
        table = spec.tables[target.table]
        if retrieval.history and table.rows and table.ids == "hash":  # or its rows tell its items
            history = spec.features[retrieval.history]
            keys = {"column": history.column_or(retrieval.history)}
            yield Carried(
                "history", f"tasks.{retrieval.label}.history", history.model_copy(update=keys)
            )


def sample_columns(encoder: "Encoder") -> Iterator[SampleColumn]:
    """Yield the columns of an encoder's samples, in the order that `Encoder` describes."""
    for n, name in enumerate(encoder.labels):
        format = encoder.format_of(name)
        labels = partial(label_values, signed=name in encoder.signed_labels, format=format)
        yield SampleColumn(pa.field(f"label{n}", format.type), "data.label", name, labels)
    widths = dict(encoder.vectors)
    for n, name in enumerate(encoder.dense):
        if width := widths.get(name):
            field = pa.field(f"dense{n}", pa.list_(pa.float32(), width))
            yield SampleColumn(field, "data.dense", name, partial(vector_values, width=width))
        else:
            yield SampleColumn(
                pa.field(f"dense{n}", pa.float64()), "data.dense", name, dense_values
            )
    yield from _lists(encoder)
    if encoder.sample_weight:
        field = pa.field("sample_weight", pa.float32())
        yield SampleColumn(field, "data.sample_weight", encoder.sample_weight, sample_weights)
    if encoder.group:
        yield SampleColumn(pa.field("group", pa.int64()), "data.group", encoder.group, groups)
    for n, (name, kind) in enumerate(encoder.kept):
        yield SampleColumn(pa.field(f"kept{n}", kind), "keep", name, partial(as_type, kind=kind))
    yield from _slices(encoder)


def _lists(encoder: "Encoder") -> Iterator[SampleColumn]:
    # Until a batch is on the device, table rows are only copied, which is faster in int32.
    tables = [*(table for *_, table in encoder.features), *[KEYS] * len(encoder.carried)]
    is_narrow = all(table.rows and table.rows <= 2**31 for table in tables)
    dtype = np.int32 if is_narrow else np.int64
    of_feature = {}
    for n, (name, feature, table) in enumerate(encoder.features):
        field = pa.field(f"bags{n}", pa.large_list(pa.from_numpy_dtype(dtype)))
        is_list = name in encoder.lists
        convert = partial(bags, feature=feature, table=table, is_list=is_list, dtype=dtype)
        ids = SampleColumn(
            field, "features", feature.column_or(name), convert, None, encoder.features[n]
        )
        of_feature[name] = ids, feature
        yield ids
        if feature.is_weighted:
            field = pa.field(f"weights{n}", pa.large_list(pa.float32()))
            weigh = partial(bag_weights, name=name, feature=feature)
            key = f"features.{name}.weights"
            yield SampleColumn(field, key, feature.weights or ids.name, weigh, ids)
    for n, (_, key, feature, of) in enumerate(encoder.carried, len(encoder.features)):
        field = pa.field(f"bags{n}", pa.large_list(pa.int64()))
        if of:
            ids, sequence = of_feature[of]
            times = partial(sequence_times, name=of, feature=sequence)
            yield SampleColumn(field, key, str(feature.column), times, ids)
        else:
            keys = partial(bags, feature=feature, table=KEYS)
            yield SampleColumn(field, key, str(feature.column), keys)


def _slices(encoder: "Encoder") -> Iterator[SampleColumn]:
    bag_of = {
        fold(feature.column_or(name)): feature
        for name, feature, _ in encoder.features
        if (feature.list_separator or name in encoder.lists) and not feature.bucket_count
    }
    bucketed = {name: feature for name, feature, _ in encoder.features if feature.bucket_count}
    for n, (name, key) in enumerate(encoder.by):
        field = pa.field(f"by{n}", pa.large_list(pa.string()))
        if name in bucketed:
            buckets = partial(bucket_texts, feature=bucketed[name])
            yield SampleColumn(field, key, bucketed[name].column_or(name), buckets)
        else:
            yield SampleColumn(field, key, name, partial(slice_texts, bag=bag_of.get(fold(name))))
