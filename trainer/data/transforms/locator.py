"""Finds the columns that a config names in a file, and words the error for one that it lacks."""

from collections import deque
from collections.abc import Iterable, Mapping

import pyarrow as pa

from trainer.core.errors import MissingColumnError, MissingColumnsError, UserError, suggest
from trainer.data.transforms.parsing.values import fold
from trainer.data.transforms.structs import column_names, holders

MAX_REMEMBERED = 16  # headers and schemas, for which the work that they take is kept


class Locator:
    """Looks for some stored columns and fields. Case and surrounding spaces may differ."""

    def __init__(self, keys: Mapping[str, str], derived: Iterable[str]) -> None:
        """`keys` has the config key that names each. A misspelling may mean a `derived` one."""
        self.keys = keys
        self._derived = list(derived)
        self._headers = deque[tuple[list[str], dict[str, str]]](maxlen=MAX_REMEMBERED)

    def locate(self, header: list[str], path: str) -> dict[str, str]:
        """Map each name to the file's column that it means, or is a field of."""
        for known, names in self._headers.copy():
            if known == header:
                return names
        found = {}
        for name in self.keys:
            matches = holders(name, header)
            if not matches:
                raise self._missing(name, header, path)
            if len(matches) > 1:
                raise UserError(f"{path} has {len(matches)} columns {name!r}. Rename all but one.")
            found[name] = matches[0]
        self._headers.append((list(header), found))
        return found

    def check(self, schema: pa.Schema, path: str, optional: Iterable[str]) -> None:
        """Refuse a missing column, and also a missing field, which a header does not show."""
        known = list(column_names(schema))
        allowed = set(map(fold, [*known, *optional]))
        for name, column in self.locate(schema.names, path).items():
            if fold(name) not in allowed and schema.field(column).type != pa.null():
                raise self._missing(name, known, path)

    def _missing(self, name: str, known: list[str], path: str) -> MissingColumnError:
        key = self.keys[name]
        lacking = set(map(fold, self.keys)) - set(map(fold, known))
        is_most = 2 * len(lacking) > len(self.keys)
        derived = [x for x in self._derived if key not in ("keep", f"data.derive.{x}")]
        return (MissingColumnsError if is_most else MissingColumnError)(
            f"{path} has no column {name!r}, which {key} names. {suggest(name, known + derived)}",
            key,
        )
