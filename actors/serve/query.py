"""What a request asks of the model, in either protocol, and the limits that it must keep."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa

from actors.serve.refusal import RefusedError
from actors.serve.settings import Settings
from trainer.core.errors import UserError, nearest
from trainer.data.transforms.parsing.values import fold
from trainer.inference.options import DEFAULT_TOP
from trainer.serving.export import Export, InputColumn

MAX_UNUSED_COLUMNS = 256


class ListOptions(msgspec.Struct, forbid_unknown_fields=True):
    """The choices of a request for recommendations."""

    top: Annotated[int, msgspec.Meta(ge=1)] = DEFAULT_TOP
    include_seen: bool = False


LIST_OPTIONS = ListOptions.__struct_fields__


@dataclass
class Query:
    """A request's columns, as `Export` takes them. The readers add them one by one."""

    export: Export
    settings: Settings
    columns: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)  # unchecked `ListOptions`

    def __post_init__(self) -> None:
        self._known = {column.name: column for column in self.export.columns}
        self._names: set[str] = set()
        self._unused: list[str] = []
        self._rows = 1
        self._single_bytes: dict[str, int] = {}  # of each value that stands for every row

    def declare(self, name: str) -> InputColumn | None:
        """Return the model's column that a name means. None says that it need not be read."""
        if name in self._names:
            raise UserError(f"Column {name!r:.80} is given twice.")
        self._names.add(name)
        if name in self._known:
            return self._known[name]
        folded = fold(name)
        for known, column in self._known.items():
            if fold(known) == folded:
                return column
            if fold(known).startswith(f"{folded}."):
                raise UserError(f"Column {name!r}: give each field as a column, such as {known!r}.")
        self._unused.append(name)
        if len(self._unused) > MAX_UNUSED_COLUMNS:
            raise UserError(
                f"Over {MAX_UNUSED_COLUMNS} columns are not the model's, such as {name!r:.80}."
            )
        return None

    def check_rows(self, name: str, rows: int) -> None:
        """Refuse a column that is too long. A reader calls this before it converts the values."""
        if rows > self.settings.max_rows:
            raise RefusedError(
                "too_large",
                f"Column {name!r} has {rows:,} rows, and the limit is {self.settings.max_rows:,}.",
            )

    def add(self, name: str, values: Any, rows: int, size: int) -> None:
        """Add a column that took `size` bytes in the request. One row stands for every row."""
        self.columns[name] = values
        self._rows = max(self._rows, rows)
        if rows == 1:
            self._single_bytes[name] = size

    def predict(self) -> pa.Table:
        scores: pa.Table = self.export.predict(self._checked_columns())
        for column in scores.columns:
            if pa.types.is_floating(column.type) and not np.isfinite(x := column.to_numpy()).all():
                numbers = [c.name for c in self.export.columns if c.role not in ("id", "time")]
                raise UserError(
                    f"Row {np.isfinite(x).argmin() + 1:,} has a score that is not finite. Look "
                    f"for a huge value in {', '.join(map(repr, numbers)) or 'its columns':.200}."
                )
        return scores

    def recommend(self) -> pa.Table:
        try:
            options = msgspec.convert(self.options, ListOptions, strict=False)
        except msgspec.ValidationError as error:
            raise UserError(
                "`top` is a whole number from 1, and `include_seen` is true or false. "
                f"{error!s:.200}"
            ) from None
        limits = self.settings
        if options.top > limits.max_top:
            raise RefusedError("too_large", f"`top` is over the limit of {limits.max_top:,}.")
        if self._rows * options.top > limits.max_rows:
            raise RefusedError(
                "too_large",
                f"{self._rows:,} rows times a `top` of {options.top:,} is over the limit of "
                f"{limits.max_rows:,} items.",
            )
        columns = self._checked_columns()
        return self.export.recommend(columns, options.top, include_seen=options.include_seen)

    def _checked_columns(self) -> Mapping[str, Any]:
        limit = self.settings.max_repeated_bytes
        if self._rows * sum(self._single_bytes.values()) > limit:
            name = max(self._single_bytes, key=self._single_bytes.__getitem__)
            raise RefusedError(
                "too_large",
                f"Column {name!r} is too long to stand for {self._rows:,} rows: such values may "
                f"take {limit:,} bytes in all, once repeated. Shorten it, or send fewer rows.",
            )
        unused = [name[:80] for name in self._unused if name not in self.options]
        if not unused:
            return self.columns
        given = set(map(fold, self.columns))
        for column in self._known.values():
            is_left_out = column.is_optional and fold(column.name) not in given
            if is_left_out and (meant := nearest(column.name, unused)):
                raise UserError(f"The model has no column {meant!r}. Did you mean {column.name!r}?")
        # With their names, the error for a missing column can point to a misspelling.
        return dict.fromkeys(unused) | self.columns
