"""How new data's lists are split: as in training, or at a separator that the user gives."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from trainer.core.schema import FeatureConfig
from trainer.data.discovery.survey import FileHead, check_seen, check_separator
from trainer.data.transforms.encoder import ColumnReader, Encoder
from trainer.data.transforms.parsing.notation import LIST_SIGNS, SURE_SIGNS, suspect_signs
from trainer.data.transforms.parsing.values import fold, plain

_NUMBERED = r"-?[A-Za-z_-]*\d+"  # such as 7 or item-7
_JOINED = rf"[{SURE_SIGNS}]|^\s*{_NUMBERED}([{re.escape(LIST_SIGNS)}]+{_NUMBERED})+\W*$"


@dataclass(frozen=True)
class Separators:
    """What training knew of its lists, and the separator that is `given` for new data, if any."""

    features: Mapping[str, FeatureConfig]
    lists: Collection[str]  # the features that came as lists, with no separator
    signs_in_ids: Mapping[str, str]  # for each feature, the possible separators within its ids
    given: str | None = None

    def columns(self, encoder: Encoder) -> list[str]:
        """Return the columns whose lists may be joined by a separator."""
        columns = [self.features[name].column_or(name) for name in self._joined(encoder)]
        seen = _seen_apart(encoder)
        return [*columns, str(seen.column)] if seen else columns

    def reader(self, encoder: Encoder) -> ColumnReader:
        """Return a reader of those `columns`."""
        return encoder.reading(self.columns(encoder))

    def applied(self, encoder: Encoder, first_rows: Sequence[FileHead]) -> Encoder:
        """Return the encoder for data whose lists may have another separator than in training.

        The `given` one splits every feature that training read as lists. A feature that had a
        separator takes it only if `first_rows`, from the `reader`, show that it is joined by it.
        """
        given = _unescaped(self.given)
        if not given:
            return encoder
        separators = {}
        for name in self._joined(encoder):
            own = self.features[name].list_separator
            columns = [head.columns[self.features[name].column_or(name)] for head in first_rows]
            is_given = not own or _is_joined_by(given, own, self.signs_in_ids.get(name), columns)
            separators[name] = given if is_given else own
        features = []
        for name, feature, table in encoder.features:
            separator = separators.get(name, feature.separator)
            features.append((name, feature.model_copy(update={"separator": separator}), table))
        # The seen items are split as the feature on their column is, or else by the same rule.
        by_column = {fold(x.column_or(name)): x.separator for name, x, _ in features}
        if seen := _seen_apart(encoder):
            own = seen.list_separator
            columns = [head.columns[str(seen.column)] for head in first_rows]
            is_given = not own or _is_joined_by(given, own, None, columns)
            by_column[fold(str(seen.column))] = given if is_given else seen.separator
        carried = []
        for each in encoder.carried:
            if each.role == "seen":
                update = {"separator": by_column[fold(str(each.feature.column))]}
                each = each._replace(feature=each.feature.model_copy(update=update))
            carried.append(each)
        return replace(encoder, features=tuple(features), carried=tuple(carried), lists=())

    def check(self, encoder: Encoder, head: FileHead, remedy: str) -> None:
        """Refuse lists that the encoder from `applied` would not split rightly.

        `remedy` tells the caller's user how to give a separator, and has {} for that.
        """
        joined = self._joined(encoder)
        for name, feature, _ in encoder.features:
            own = self.features[name].list_separator
            if name in joined and _unescaped(self.given) != own:
                in_ids = self.signs_in_ids.get(name)
                more = f" If that sign is part of the ids, give {own!r} there." if own else ""
                check_separator(head, name, feature, in_ids, remedy + more)
        if seen := _seen_apart(encoder):
            check_seen(head, seen, remedy)

    def suspects(self, encoder: Encoder) -> dict[str, bytes] | None:
        """Return, for each of the `columns`, characters without which `check` refuses nothing.

        None means that only `check` can tell, as a column is derived or has the seen items.
        """
        signs: dict[str, bytes] = {}
        for name in self._joined(encoder):
            feature = self.features[name]
            column = feature.column_or(name)
            own = suspect_signs(feature, self.signs_in_ids.get(name))
            signs[column] = signs.get(column, b"") + own
        is_plain = not (
            self.given or _seen_apart(encoder) or any(map(encoder.derivation.derived, signs))
        )
        return signs if is_plain else None

    def _joined(self, encoder: Encoder) -> list[str]:
        """Return the features whose text is split: as in training, or at the `given` separator."""
        read = [x for n, (x, *_) in enumerate(encoder.features) if f"bags{n}" not in encoder.unread]
        lists = self.lists if self.given else ()
        return [name for name in read if self.features[name].list_separator or name in lists]


def first_joined(column: pa.Array) -> str | None:
    """Return a column's first text that looks like several ids, such as a|b or 5,9.

    This is for where nothing says whether a text is a list, and one row is all the evidence.
    """
    column = plain(column)
    if not pa.types.is_string(column.type):
        return None
    joined = column.filter(pc.match_substring_regex(column, _JOINED))
    return joined[0].as_py() if len(joined) else None


def _seen_apart(encoder: Encoder) -> FeatureConfig | None:
    """Return how the encoder reads the seen items, if they have a column that no feature reads."""
    columns = {fold(feature.column_or(name)) for name, feature, _ in encoder.features}
    seen = (each.feature for each in encoder.carried if each.role == "seen")
    return next((feature for feature in seen if fold(str(feature.column)) not in columns), None)


def _unescaped(separator: str | None) -> str | None:
    """Read a typed backslash and t as a tab."""
    return separator and separator.replace("\\t", "\t")


def _is_joined_by(given: str, own: str, in_ids: str | None, columns: list[pa.Array]) -> bool:
    """Return whether a feature's columns are joined by the `given` separator, and not its `own`.

    That it occurs is not enough: it may be meant for another column, and be part of these ids.
    `in_ids` has the signs that training saw within them, if that is known.
    """
    texts = [column for column in columns if pa.types.is_string(column.type)]

    def occurs(sign: str) -> bool:
        return any(pc.match_substring(column, sign).true_count for column in texts)

    is_new = in_ids is not None and given not in in_ids
    return occurs(given) and (is_new or not occurs(own))
