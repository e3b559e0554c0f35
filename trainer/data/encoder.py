"""A file's columns to samples: a label, dense numbers and bags of table rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import pyarrow as pa

from trainer.config import Config
from trainer.data.ids import bags
from trainer.data.values import blaming, dense_values, label_values
from trainer.embeddings.config import FeatureConfig, TableConfig
from trainer.errors import UserError, suggest


@dataclass(frozen=True)
class Encoder:
    """Samples are record batches with the columns label, dense0, dense1, ..., bags0, bags1, ..."""

    label: str
    dense: tuple[str, ...]
    features: tuple[tuple[str, FeatureConfig, TableConfig], ...]

    @classmethod
    def of(cls, config: Config) -> Self:
        features = [(name, f, config.tables[f.table]) for name, f in config.features.items()]
        return cls(config.data.label, tuple(config.data.dense), tuple(features))

    def without_features(self) -> Self:
        return replace(self, features=())

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(
            [("label", pa.float32())]
            + [(f"dense{i}", pa.float64()) for i in range(len(self.dense))]
            + [(f"bags{i}", pa.large_list(pa.int64())) for i in range(len(self.features))]
        )

    def locate(self, header: list[str], path: str) -> dict[str, str]:
        """Map each column of the config to its name in a file. Case and spaces may differ."""
        found = {}
        for key, name, _ in self._columns():
            matches = [column for column in header if column == name]
            matches = matches or [column for column in header if fold(column) == fold(name)]
            if not matches and f"/{name}=" in path:
                raise UserError(
                    f"{path} has {name!r} only in its folder's name. Save the data without "
                    "partitioning by that column."
                )
            if not matches:
                raise UserError(
                    f"{path} has no column {name!r}, which {key} names. {suggest(name, header)}"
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
        for _, name, convert in self._columns():
            with blaming(path, first_row, names[name]):
                arrays.append(convert(raw.column(names[name])))
        return pa.record_batch(arrays, schema=self.schema)

    def _columns(self) -> Iterator[tuple[str, str, Callable[[pa.Array], object]]]:
        yield "data.label", self.label, label_values
        for name in self.dense:
            yield "data.dense", name, dense_values
        for name, feature, table in self.features:
            yield "features", name, partial(bags, feature=feature, table=table)


def fold(column: str) -> str:
    return column.strip().casefold()
