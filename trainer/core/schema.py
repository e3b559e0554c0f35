"""The `tables` and `features` sections of the config, which data, models and embeddings share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from trainer.core.errors import suggest
from trainer.core.section import Count, NotNegative, Positive, Section, Text
from trainer.core.sections.tasks import TaskConfig

ShardingType = Literal["table_wise", "row_wise", "column_wise", "table_row_wise", "data_parallel"]
Tier = Literal["device", "host", "disk"]
Precision = Literal["fp32", "fp16"]
MAX_SEQUENCE_LENGTH = 2**16
MAX_BAG_LENGTH = 1_000_000
MAX_BUCKETS = 2**14
# As a separator or a padding, this says that there is none, whatever the data looks like.
NONE = "none"
STATE_DICT_ENDINGS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


def _read_separator(text: str) -> str:
    """Read `\\t` as a tab, and refuse the curly quotes that a word processor puts in."""
    if len(text) > 2 and text[0] in "\u201c\u2018":
        raise ValueError(f"{text} is in curly quotes. Use straight ones.")
    return text.replace("\\t", "\t")


def _as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _unless_none(text: str | None) -> str | None:
    return None if text == NONE else text


Separator = Annotated[Text, AfterValidator(_read_separator)]


class TableConfig(Section):
    """One embedding table: its shape, how ids map to its rows, and where it is placed."""

    rows: Count | None = None
    """How many it has, into which ids are hashed. If unset, the table is
    [keyed](../guides/keyed-tables.md): each id gets a row of its own."""
    dim: Annotated[Count, Field(le=2048)]
    """The width of a row."""
    ids: Literal["hash", "direct"] = "hash"
    """`direct` takes integer ids as rows, and refuses any out of range."""
    min_count: Annotated[Count, Field(le=10**9)] | None = None
    """In a keyed table, an id gets its row once it has come this often. If unset, at once."""
    ttl_steps: Count | None = None
    """In a keyed table, an id loses its row this many steps after it last came."""
    max_rows: Count | None = None
    """Beyond this many rows, a keyed table evicts the ids that are the longest unseen."""
    init_scale: NotNegative = 0.01
    """Rows start uniform between minus and plus this."""
    init_from: Text | None = None
    """[Vectors or weights](../guides/pretrained.md) to start from: files with the columns `id` and
    `embedding`, or a state dict."""
    init_key: Text | None = None
    """Its key in that state dict. If unset, the only matrix, or the one named after the table."""
    frozen: bool = False
    """Its rows are never updated, and have no optimizer state."""
    lr: Positive | None = None
    """Its own learning rate, in place of `optimizer.sparse.lr`. The schedule applies to it too."""
    precision: Precision = "fp32"
    """The [type](../guides/training.md#narrow-types) of its weights."""
    sharding: Literal["auto", ShardingType] = "auto"
    """How it is [cut](../internals/architecture.md#sharding)."""
    exchange: Literal["auto", "pooled", "rows"] = "auto"
    """What its shards send back: each bag's sum (`pooled`), or each distinct id's row (`rows`),
    which costs a worker the same on any number of them. Replicas send neither, and `pooled` still
    lets the planner choose them."""
    storage: Literal["auto", Tier] = "auto"
    """Its [tier](../guides/large-tables.md)."""
    cache_rows: Count | None = None
    """For each shard off the device, the rows cached there. If unset, up to a tenth."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_keyed()
        if self.frozen and self.lr:
            raise ValueError("lr has no effect on a frozen table. Remove one of them.")
        if self.exchange == "rows" and self.sharding == "data_parallel":
            raise ValueError(
                "a data_parallel table is whole on every worker, and exchanges no rows. Remove its "
                "exchange or its sharding."
            )
        if self.init_key and not self.has_state_dict:
            endings = ", ".join(STATE_DICT_ENDINGS)
            raise ValueError(f"init_key needs a state dict as init_from, which ends in {endings}.")
        if self.has_state_dict and self.ids != "direct":
            raise ValueError(
                "init_from is a state dict, whose row n belongs to the id n. Set rows, and ids to "
                "direct, or save the ids and their embeddings as Parquet."
            )
        return self

    def _check_keyed(self) -> None:
        given = [key for key in ("min_count", "ttl_steps", "max_rows") if getattr(self, key)]
        if given and self.rows:
            raise ValueError(f"{given[0]} is for a keyed table, which has no rows. Remove one.")
        if given and self.frozen:
            raise ValueError(f"{given[0]} has no effect on a frozen table. Remove one of them.")
        if self.rows:
            return
        if self.ids == "direct":
            raise ValueError("ids: direct needs rows. Without either, each id gets a row too.")
        if self.sharding in ("column_wise", "data_parallel"):
            raise ValueError(
                f"a keyed table cannot be {self.sharding}. Give it rows, or another sharding."
            )

    @property
    def is_keyed(self) -> bool:
        return self.rows is None

    @property
    def admission_count(self) -> int:
        """`min_count`, or its default."""
        return self.min_count or 1

    @property
    def has_state_dict(self) -> bool:
        """Whether `init_from` names a state dict, and not files of vectors."""
        return (self.init_from or "").lower().endswith(STATE_DICT_ENDINGS)


class FeatureConfig(Section):
    """One sparse feature: a column of ids, how they are written, and the table they look up."""

    table: Text
    """Features may share one."""
    column: Text | None = None
    """The column that it reads, which [other features may read too](../guides/derived-columns.md).
    If unset, the one of its own name."""
    buckets: Annotated[Count, Field(ge=2, le=MAX_BUCKETS)] | None = None
    """Makes ids of numbers, by [so many quantiles](../guides/derived-columns.md#buckets) of the
    training data."""
    boundaries: Annotated[list[float], Field(min_length=1, max_length=MAX_BUCKETS)] | None = None
    """The largest number of each bucket but the last, in rising order. If unset, `buckets` measures
    them at the start."""
    pooling: Literal["sum", "mean", "sequence"] = "sum"
    """A [`sequence`](data.md#sequences) is not pooled."""
    separator: Separator | None = None
    """Splits a string into a [list of ids](data.md#lists). `none`: each string is one id."""
    padding: Annotated[Text, BeforeValidator(_as_text)] | None = None
    """The value that lists are [filled up with](data.md#padding), which is no id. `none`: they are
    not padded."""
    max_length: Annotated[Count, Field(le=MAX_BAG_LENGTH)] | None = None
    """Keeps a list's last ids. A sequence needs it, and at most 65,536."""
    weights: Text | None = None
    """The column with [a weight for each id](data.md#weighted-bags)."""
    weight_separator: Separator | None = None
    """Splits each pair such as `7:0.5` into an id and its weight. `none`: they are not pairs."""
    # Unset, these two are left out of a stored config, which earlier releases can then read.
    times: Text | None = Field(None, exclude_if=lambda column: not column)
    """For a sequence, the column with [the time of each id](data.md#times-and-actions)."""
    time_unit: Literal["s", "ms", "us", "ns"] = Field("s", exclude_if=lambda unit: unit == "s")
    """What its `times` count since 1970, if they are plain numbers."""
    actions: Text | None = Field(None, exclude_if=lambda feature: not feature)
    """For a sequence, another that says [what was done](data.md#times-and-actions) with each id."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pair_separator and self.weights:
            raise ValueError("weights and weight_separator both give the weights. Remove one.")
        if self.pair_separator and self.pair_separator == self.list_separator:
            raise ValueError("separator and weight_separator are the same. Change one.")
        for key in ("times", "actions"):
            if getattr(self, key) and not self.is_sequence:
                raise ValueError(f"only a sequence has {key}. Set `pooling: sequence`.")
        if self.time_unit != "s" and not self.times:
            raise ValueError("time_unit is that of its times. Name their column in `times`.")
        self._check_buckets()
        return self

    def _check_buckets(self) -> None:
        if self.bucket_count and (self.padding_id or self.pair_separator):
            raise ValueError("buckets take plain numbers, with no padding or weight_separator.")
        if self.boundaries and self.boundaries != sorted(self.boundaries):
            raise ValueError("its boundaries must rise. Sort them.")
        if self.buckets and self.buckets != self.bucket_count:
            raise ValueError(
                f"its boundaries make {self.bucket_count} buckets, and not {self.buckets}. Remove "
                "them, or buckets."
            )

    def column_or(self, name: str) -> str:
        """Return the column that the feature of this `name` reads."""
        return self.column or name

    @property
    def bucket_count(self) -> int | None:
        """How many buckets it has, or None if its column holds ids."""
        return len(self.boundaries) + 1 if self.boundaries else self.buckets

    @property
    def lacks_boundaries(self) -> bool:
        """Whether they have yet to be measured, which comes before any training."""
        return bool(self.buckets and not self.boundaries)

    @property
    def is_sequence(self) -> bool:
        return self.pooling == "sequence"

    @property
    def is_weighted(self) -> bool:
        return bool(self.weights or self.pair_separator)

    @property
    def needs_divisor(self) -> bool:
        """Whether to divide its sum by its length. A weighted mean's weights come divided."""
        return self.pooling == "mean" and not self.is_weighted

    @property
    def list_separator(self) -> str | None:
        """`separator`, or None if it is unset or `none`."""
        return _unless_none(self.separator)

    @property
    def pair_separator(self) -> str | None:
        """`weight_separator`, or None if it is unset or `none`."""
        return _unless_none(self.weight_separator)

    @property
    def padding_id(self) -> str | None:
        """`padding`, or None if it is unset or `none`."""
        return _unless_none(self.padding)


@dataclass(frozen=True)
class Retrieval:
    """A retrieval task, with the features that it leaves open worked out."""

    label: str
    task: TaskConfig
    target: str  # the feature that reads the label's column
    item_features: tuple[str, ...]  # in config order, with the target
    item_dense: tuple[str, ...]  # the dense columns of the item's side, in config order
    history: str | None  # the sequence that is learnt from at every position
    seen: FeatureConfig | None  # how to read the items that were seen; it has a `column`

    def columns(
        self, schema: "Schema", dense: Sequence[str], of_items: bool
    ) -> list[tuple[str, str]]:
        """Return each input of the item's side, or of the query's, with a column that it reads."""
        features = [x for x in schema.features.items() if (x[0] in self.item_features) == of_items]
        return [
            *((name, x.column_or(name)) for name, x in features),
            *((name, more) for name, x in features for more in (x.weights, x.times) if more),
            *((name, name) for name in dense if (name in self.item_dense) == of_items),
        ]


@dataclass(frozen=True)
class Schema:
    """A run's tables, and its features in the order in which the model sees them."""

    tables: dict[str, TableConfig]
    features: dict[str, FeatureConfig]

    @property
    def sequences(self) -> dict[str, FeatureConfig]:
        return {name: feature for name, feature in self.features.items() if feature.is_sequence}

    @property
    def timed(self) -> list[str]:
        """The sequences that have `times`."""
        return [name for name, feature in self.features.items() if feature.times]

    @property
    def histories(self) -> dict[str, FeatureConfig]:
        """The sequences, but for those that are another's `actions`."""
        actions = {feature.actions for feature in self.features.values()}
        return {name: x for name, x in self.sequences.items() if name not in actions}

    @property
    def keyed(self) -> list[str]:
        """The tables in which each id has a row of its own."""
        return [name for name, table in self.tables.items() if table.is_keyed]

    @property
    def unpooled(self) -> list[str]:
        """The tables that serve a sequence or a weighted bag.

        Their shards return single rows, and any pooling happens on the sample's own worker.
        """
        tables = (
            feature.table
            for feature in self.features.values()
            if feature.is_sequence or feature.is_weighted
        )
        return list(dict.fromkeys(tables))

    def check(self) -> None:
        """Raise a `ValueError` unless the features and the tables fit together."""
        for column, feature in self.features.items():
            if feature.table not in self.tables:
                raise ValueError(
                    f"features.{column}.table: there is no table {feature.table!r}. "
                    + suggest(feature.table, self.tables)
                )
        used = {feature.table for feature in self.features.values()}
        for name, table in self.tables.items():
            if name not in used:
                raise ValueError(f"tables.{name}: no feature uses it. Add one, or remove it.")
            if table.sharding == "data_parallel" and table.storage in ("host", "disk"):
                raise ValueError(
                    f"tables.{name}.storage: a data_parallel table is always on the device. "
                    "Change its sharding, or its storage."
                )
        self._check_actions()

    def _check_actions(self) -> None:
        sequences = self.sequences
        for name, feature in sequences.items():
            others = [x for x in sequences if x != name]
            if feature.actions and feature.actions not in others:
                remedy = suggest(feature.actions, others) if others else "Add one for that column."
                raise ValueError(
                    f"features.{name}.actions: {feature.actions!r} is not another feature with "
                    f"`pooling: sequence`. {remedy}"
                )
            actions = sequences.get(feature.actions or "")
            if actions and actions.max_length != feature.max_length:
                raise ValueError(
                    f"features.{feature.actions}.max_length: it has an action for each id of "
                    f"{name!r}. Give the two the same max_length."
                )
            if actions and (actions.actions or actions.times):
                raise ValueError(
                    f"features.{feature.actions}: it has the actions of {name!r}, and so no times "
                    "or actions of its own. Remove them."
                )
