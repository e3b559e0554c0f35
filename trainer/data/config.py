"""The `data` section of the config. The docstring under a key is its entry in the reference."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from trainer.core.errors import suggest
from trainer.core.schema import Retrieval, Schema
from trainer.core.section import (
    Count,
    NotNegative,
    Positive,
    Section,
    Text,
    listed,
    switched,
    without_nulls,
)
from trainer.core.sections.tasks import TaskConfig
from trainer.data.sources.options import DecimalSign, Format, Quoting, ReadOptions, checked_encoding

SPLITS = ("train", "valid", "test")
MAX_VECTOR_WIDTH = 16_384
RETIRED_KEYS = ("shuffle_window", "streams")  # stored configs have them
COLUMN_TYPES = ("bigint", "ubigint", "float", "double", "boolean", "varchar", "date", "timestamp")


def _checked_type(name: str) -> str:
    if name.lower().removesuffix("[]") not in COLUMN_TYPES:
        raise ValueError(f"{name!r} is not a type. {suggest(name, COLUMN_TYPES)}")
    return name.lower()


def _as_sql(value: Any) -> Any:
    if isinstance(value, list):
        raise ValueError("YAML has read it as a list. Put the expression in quotes.")
    return str(value) if isinstance(value, int | float) else value


ValidFrom = Literal["end", "spread", "random"]
ColumnType = Annotated[Text, AfterValidator(_checked_type)]
Expression = Annotated[Text, BeforeValidator(_as_sql)]
Texts = Annotated[list[Text], BeforeValidator(listed)]
# A single label is written back as plain text, and not as a list of one.
Labels = Annotated[Texts, Field(min_length=1), PlainSerializer(lambda x: x if x[1:] else x[0])]


class GeneratedColumn(Section):
    """One column of ids in generated data."""

    values: Annotated[Count, Field(le=2**32)]
    """How many distinct ids."""
    length: Count = 1
    """Ids in a bag."""
    ragged: bool = False
    """Bags hold anywhere from 0 to `length` ids."""


class GenerateConfig(Section):
    """Synthetic data with a planted signal, which a run makes for itself."""

    train_rows: Count
    """To train on."""
    valid_rows: Count | None = None
    """To validate on."""
    test_rows: Count | None = None
    """To test on."""
    exponent: Positive = 1.05
    """Of the power law that ids follow."""
    columns: dict[Text, GeneratedColumn] = Field(min_length=1)


class FollowConfig(Section):
    """How a run takes files as they arrive."""

    late_hours: Positive = 24.0
    """A file is [too late](../guides/following.md#late-files) if it is so much older than the
    newest that was taken."""
    poll_seconds: Positive = 0.5
    """Between two looks for new files."""
    group_gb: Positive = 1.0
    """The most that is taken as one [group](../guides/following.md#groups), as stored, unless one
    file has more."""


class DataConfig(Section):
    """A run's files, how they are parsed, the roles of their columns, and the samples' order."""

    train: Texts = []
    """Files, folders, globs or URIs, relative to the working directory. Required, unless the data
    is generated."""
    follow: Annotated[FollowConfig | None, BeforeValidator(switched)] = Field(
        None, exclude_if=lambda follow: follow is None
    )
    """`true`, or any key below it, [trains on files as they arrive](../guides/following.md) in
    `train`, and never ends."""
    valid: Texts = []
    """The same, for validation."""
    test: Texts = []
    """The same, for one evaluation at the end."""
    valid_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    """In place of `valid`, [hold out](data.md#validation-from-the-training-files) this share of the
    training rows."""
    valid_from: Literal["auto", ValidFrom] = "auto"
    """The last rows, the last of each tenth of the data, or rows at random. `auto` takes the last
    unless the files are grouped by the label or an id."""
    generate: GenerateConfig | None = None
    """[Generated data](recipes.md#generated-data), in place of files."""
    format: Format | None = None
    """If unset, it goes by each [file's name](data.md#files)."""
    encoding: Annotated[Text, AfterValidator(checked_encoding)] | None = None
    """Of [text](data.md#text) without a byte-order mark, such as `latin-1`. If unset, UTF-8."""
    columns: Texts = []
    """The names, in order, of the columns of text that has no header."""
    quoting: Quoting | None = None
    """`none` reads a quote as a character like any other. If unset, each file's
    [first lines](data.md#text) decide."""
    decimal: DecimalSign | None = None
    """The [decimal sign](data.md#text) of text whose fields are not separated by commas."""
    bad_rows: Literal["refuse", "skip"] = "refuse"
    """For rows of text with the wrong number of fields. Skipped ones are counted."""
    optional: Texts = []
    """Inputs that [some files lack](data.md#columns-that-older-files-lack), and that count as empty
    there."""
    derive: Annotated[dict[Text, Expression], BeforeValidator(without_nulls)] = {}
    """New columns by their names, each as an [SQL expression](../guides/derived-columns.md) of its
    own row."""
    where: Expression | None = None
    """Training and evaluation take only the rows for which this SQL expression is true."""
    types: Annotated[dict[Text, ColumnType], BeforeValidator(without_nulls)] = {}
    """The [type](../guides/derived-columns.md#types) as which expressions read a column, by its
    name. If unset, as in the first training rows."""
    label: Labels
    """The column of [labels](data.md#labels), or
    [several](../guides/training.md#several-labels)."""
    label_weights: Annotated[dict[Text, NotNegative], BeforeValidator(without_nulls)] = {}
    """Each label's weight in the loss, by its name. If unset, 1."""
    sample_weight: Text | None = None
    """The column of [sample weights](../guides/training.md#sample-weights)."""
    group: Text | None = None
    """The column to group by for [GAUC and NDCG](../guides/training.md#gauc-and-ndcg)."""
    dense: Texts = []
    """Columns of numbers, or of [vectors](data.md#vectors)."""
    vectors: Annotated[
        dict[Text, Annotated[Count, Field(le=MAX_VECTOR_WIDTH)]], BeforeValidator(without_nulls)
    ] = {}
    """The length of each dense column of vectors, by its name. If unset, as in the first training
    rows."""
    dense_transform: Literal["standard", "none"] = "standard"
    """How those are [scaled](data.md#dense-values)."""
    shuffle: bool = True
    """See the [order](data.md#order)."""
    in_memory: bool = False
    """Keep the first epoch's batches in memory, and repeat them in the same order."""
    cache_dir: Text | None = None
    """Keeps the [cache](data.md#the-cache) for later runs, and has Parquet cached too. If unset, it
    is in the run folder, until the run ends."""

    @model_validator(mode="before")
    @classmethod
    def _without_retired_keys(cls, tree: Any) -> Any:
        if isinstance(tree, dict):
            return {key: value for key, value in tree.items() if key not in RETIRED_KEYS}
        return tree

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.train and not self.generate:
            raise ValueError("data.train is missing. Name the files to train on.")
        if self.generate and (self.train or self.valid or self.test):
            raise ValueError(
                "data.generate makes its own files. To use yours, add data.generate=null."
            )
        if self.valid_share and (self.valid or (self.generate and self.generate.valid_rows)):
            raise ValueError(
                "data.valid_share: there is validation data already. To use that, add "
                "data.valid_share=null."
            )
        for key, names in (("dense", self.dense), ("label", self.label), ("columns", self.columns)):
            for name in names:
                if names.count(name) > 1:
                    raise ValueError(f"data.{key} names {name!r} twice. Remove one.")
        for name in self.label_weights:
            if name not in self.label:
                raise ValueError(
                    f"data.label_weights: {name!r} is not a label. {suggest(name, self.label)}"
                )
        derived = [name.strip().casefold() for name in self.derive]
        for name, folded in zip(self.derive, derived, strict=True):
            if derived.count(folded) > 1:
                raise ValueError(f"data.derive names {name!r} twice, as case does not count.")
        if self.generate and self.vector_widths:
            raise ValueError("data.vectors: data.generate makes no vectors. Remove one of them.")
        if not any(self.loss_weights):
            raise ValueError("data.label_weights: all are 0, so nothing would be learnt.")
        return self

    @model_validator(mode="after")
    def _check_following(self) -> Self:
        reasons = {
            "generate": "generated data does not grow",
            "valid_share": "every row is scored before it is learnt from, so none is held out",
            "in_memory": "no batch is repeated",
        }
        for key, reason in reasons.items():
            if self.follow and getattr(self, key):
                raise ValueError(f"data.{key}: under data.follow, {reason}. Add data.{key}=null.")
        return self

    @property
    def loss_weights(self) -> list[float]:
        """Each label's weight in the loss, in the order of `label`."""
        return [self.label_weights.get(name, 1.0) for name in self.label]

    @property
    def has_expressions(self) -> bool:
        return bool(self.derive or self.where)

    @property
    def has_valid(self) -> bool:
        return bool(self.valid_share or (self.generate.valid_rows if self.generate else self.valid))

    @property
    def dense_width(self) -> int:
        """The width of the model's dense input. `standard` adds a missing flag for each column."""
        values = sum(self.vectors.get(name, 1) for name in self.dense)
        return values + (len(self.dense) if self.dense_transform == "standard" else 0)

    def dense_sides(self, names: Collection[str]) -> tuple[tuple[int, int, bool], ...]:
        """Cut the model's dense input, which has all values and then all flags, into runs.

        Return each one's start and stop, and whether it is of the columns with these `names`.
        """
        columns = [name for name in self.dense for _ in range(self.vectors.get(name, 1))]
        columns += self.dense if self.dense_transform == "standard" else []
        runs = [[*run] for _, run in groupby(enumerate(columns), lambda x: x[1] in names)]
        return tuple((run[0][0], run[-1][0] + 1, run[0][1] in names) for run in runs)

    @property
    def vector_widths(self) -> dict[str, int]:
        """The entries of `vectors` whose columns are in `dense`."""
        return {name: self.vectors[name] for name in self.dense if name in self.vectors}

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions(
            format=self.format,
            encoding=self.encoding,
            columns=tuple(self.columns),
            quoting=self.quoting,
            decimal=self.decimal,
            skips_bad_rows=self.bad_rows == "skip",
            optional=tuple(self.optional),
        )


@dataclass(frozen=True)
class DataSpec(Schema):
    """All of a run's config that decides which samples each batch has."""

    data: DataConfig
    batch_size: int
    seed: int
    tasks: dict[str, TaskConfig] = field(default_factory=dict)
    retrieval: Retrieval | None = None

    @property
    def item_columns(self) -> list[str]:
        """A retrieval task's label, and then the other columns that the item's side reads."""
        assert self.retrieval
        read = (x for _, x in self.retrieval.columns(self, self.data.dense, of_items=True))
        columns: dict[str, str] = {}
        for name in (self.retrieval.label, *read):
            columns.setdefault(name.strip().casefold(), name)
        return [*columns.values()]

    @property
    def computes_columns(self) -> bool:
        """Whether it has expressions, buckets, or features that are not named as their columns."""
        features = self.features.values()
        return self.data.has_expressions or any(x.column or x.bucket_count for x in features)
