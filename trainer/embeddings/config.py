"""The `tables`, `features`, `storage` and `optimizer.sparse` sections of the config."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from trainer.section import Count, Positive, Section, Text

Sharding = Literal["table_wise", "row_wise", "column_wise", "table_row_wise", "data_parallel"]
Tier = Literal["device", "host", "disk"]
Beta = Annotated[float, Field(ge=0, lt=1)]


def _read_separator(text: str) -> str:
    if len(text) > 2 and text[0] in "\u201c\u2018":
        raise ValueError(f"{text} is in curly quotes. Use straight ones.")
    return text.replace("\\t", "\t")


class TableConfig(Section):
    rows: Count
    dim: Annotated[Count, Field(le=2048)]  # the widest that FBGEMM's kernels take
    ids: Literal["hash", "direct"] = "hash"
    init_scale: Annotated[float, Field(ge=0)] = 0.01
    sharding: Literal["auto", Sharding] = "auto"
    storage: Literal["auto", Tier] = "auto"
    cache_rows: Count | None = None


class FeatureConfig(Section):
    table: Text
    pooling: Literal["sum", "mean"] = "sum"
    separator: Annotated[Text, AfterValidator(_read_separator)] | None = None
    max_length: Count | None = None


class StorageConfig(Section):
    dir: Text | None = None
    host_gb: Positive | None = None
    preallocate: bool = False


class SparseOptimizerConfig(Section):
    name: Literal["sgd", "adagrad", "rowwise_adagrad", "adam"] = "rowwise_adagrad"
    lr: Positive = 0.05
    eps: Positive = 1e-8
    betas: tuple[Beta, Beta] = (0.9, 0.999)
