"""How a file may write a label, and the float32 that it becomes.

A binary label is written as 0 and 1, as -1 and 1, or as words such as yes and no, and becomes 0 or
1. A column that has -1 in place of 0 is called signed. A class becomes its index, a missing
label NaN, and an item to retrieve 0.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.core.errors import suggest
from trainer.core.sections.tasks import TaskConfig, class_name
from trainer.data.transforms.parsing.ids import id_keys
from trainer.data.transforms.parsing.printed_lists import is_printed_list
from trainer.data.transforms.parsing.values import (
    FLOAT32_MAX,
    BadValueError,
    as_numpy,
    may_hold,
    numbers,
    plain,
    refuse,
)

_WORDS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}
_NUMERAL = r"-?[01](\.0+)?"
# Regular expressions for a label in text: in any notation, and in those that are rare in prose.
LABEL_PATTERN = "|".join([_NUMERAL, *_WORDS])
PLAIN_LABEL_PATTERN = f"{_NUMERAL}|true|false"

# In lower case, what stands for a missing class, and what does so unless it is one of the classes.
NO_CLASS = ("", "null", "nan", "<na>", "#n/a", "\\n")
MAYBE_NO_CLASS = ("na", "n/a", "none")

_PROBLEMS = {
    "binary": "is not a label. A column of labels has 0 and 1, -1 and 1, or words such as yes and "
    "no: convert it, change data.label, or give it another kind under tasks.",
    "soft": "is not a soft label, which is a number from 0 to 1.",
    "number": "is not a label for regression, which is a finite number, written as 1234.5.",
    "count": "is not a label for a Poisson or Tweedie loss, which is a finite number from 0 up.",
}
_BOUNDS = {"soft": (0, 1), "number": (-FLOAT32_MAX, FLOAT32_MAX), "count": (0, FLOAT32_MAX)}


class LabelFormat(NamedTuple):
    """All of a label's task that decides how its column is read."""

    # `text` takes any value as it is written, for `init` to judge.
    kind: Literal["binary", "soft", "number", "count", "class", "item", "text"] = "binary"
    is_optional: bool = False
    classes: tuple[str, ...] = ()  # until they are known, a class is read as its name
    is_verbatim: bool = False  # an item's text is its id, even if it looks like a list

    @classmethod
    def of(cls, task: TaskConfig, is_verbatim: bool = False) -> Self:
        is_optional = task.missing == "skip"
        if task.kind == "multiclass":
            return cls("class", is_optional, tuple(task.classes))
        if task.kind == "retrieval":
            return cls("item", is_verbatim=is_verbatim)
        if task.kind == "regression":
            return cls("count" if task.has_log_link else "number", is_optional)
        return cls("soft" if task.soft else "binary", is_optional)

    @property
    def type(self) -> pa.DataType:
        """The type of what `label_values` returns."""
        return pa.string() if self.kind in ("class", "text") and not self.classes else pa.float32()

    def bounds(self, signed: bool) -> tuple[float, float]:
        """Return the least and the greatest number that the column may hold."""
        if self.kind == "binary":
            return (-1 if signed else 0, 1)
        return _BOUNDS.get(self.kind, (-np.inf, np.inf))


BINARY = LabelFormat()


def label_values(
    values: pa.Array, signed: bool = False, format: LabelFormat = BINARY
) -> np.ndarray | pa.Array:
    """Return a column's labels. A value that does not fit the format is refused."""
    if format.kind in ("class", "text"):
        return _class_values(values, format)
    if format.kind == "item":
        return _item_values(values, format)
    problem = _PROBLEMS[format.kind]
    is_probability = format.kind in ("binary", "soft")
    labels = _as_numbers(values, problem) if is_probability else numbers(values, problem)
    missing = np.isnan(labels)
    low, high = format.bounds(signed)
    if format.kind == "binary":
        fits = (labels == low) | (labels == high)
        labels = np.maximum(labels, 0)
    else:
        fits = (labels >= low) & (labels <= high)
    if signed:
        problem = "is not a label, as the first rows have -1 and 1. Write every row's alike."
    _refuse_misfits(~fits, missing, values, format, problem)
    return labels.astype(np.float32)


def signed_labels(batches: Iterable[pa.RecordBatch], labels: Sequence[str]) -> tuple[str, ...]:
    """Given rows of just some binary labels, return those with -1 and 1 before any other value.

    Beside 0, or alone, -1 more likely marks a row with no label, and is refused.
    """
    seen: dict[str, set[float]] = {label: set() for label in labels}

    def is_settled(values: set[float]) -> bool:
        return len(values) > 1 or not values <= {-1, 1}

    for rows in batches if labels else ():
        for label, column in zip(labels, rows.columns, strict=True):
            if not is_settled(seen[label]):
                try:
                    written = pa.array(_as_numbers(column, ""), from_pandas=True)
                except BadValueError:  # the encoder will say where
                    return ()
                seen[label].update(written.drop_null().unique().to_pylist())
        if all(map(is_settled, seen.values())):
            break
    return tuple(label for label in labels if seen[label] == {-1, 1})


def as_two_classes(labels: np.ndarray) -> np.ndarray:
    """Return labels of any kind as 0 and 1, cut near their median, for tests that need those."""
    known = labels[~np.isnan(labels)]
    if np.isin(known, (0, 1)).all():
        return np.nan_to_num(labels)
    middle = np.quantile(known, 0.5, method="lower")
    cuts = [labels > middle, labels >= middle]
    return np.asarray(min(cuts, key=lambda cut: abs(cut.sum() - len(known) / 2)), np.float32)


def _item_values(values: pa.Array, format: LabelFormat) -> np.ndarray:
    """Refuse a row without exactly one item. The item itself is encoded by its feature."""
    item_keys(plain(values), format, "Leave out the rows without one, with data.where.")
    return np.zeros(len(values), np.float32)


def item_keys(ids: pa.Array, format: LabelFormat, remedy: str) -> np.ndarray:
    """Return the key of each row's item. The `remedy` is for a row that has none."""
    if pa.types.is_nested(ids.type):
        raise BadValueError(0, f"a value of type {ids.type} is not an item. Give each row one.")
    if pa.types.is_string(ids.type) and not format.is_verbatim:
        problem = "is a list, and not an item. If it is an id, give its feature `separator: none`."
        refuse(is_printed_list(ids), ids, problem)
    keys, present = id_keys(ids, direct=False)
    refuse(~present, ids, f"is not an item. {remedy}")
    return keys


def _class_values(values: pa.Array, format: LabelFormat) -> np.ndarray | pa.Array:
    values = plain(values)
    if pa.types.is_nested(values.type):
        raise BadValueError(0, f"a value of type {values.type} is not a label. Give each row one.")
    try:
        texts = values.cast(pa.string()).fill_null("").dictionary_encode()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise BadValueError(0, "it or a later value is no text or number, as a label is.") from None
    if format.kind == "text":
        return texts.dictionary_decode()
    names = pa.array(map(class_name, texts.dictionary.to_pylist()), pa.string())
    if not format.classes:
        return names.take(texts.indices)
    at = texts.indices.to_numpy()
    indices = as_numpy(pc.index_in(names, pa.array(format.classes)).cast(pa.float32()), np.nan)[at]
    is_blank = pc.is_in(pc.ascii_lower(names), pa.array(NO_CLASS + MAYBE_NO_CLASS))
    unknown = np.isnan(indices)
    missing = unknown & as_numpy(is_blank, False)[at]
    problem = ""
    if (strangers := unknown & ~missing).any():
        nearest = suggest(names[at[strangers.argmax()]].as_py(), format.classes)
        problem = (
            f"is not among the label's classes. {nearest} To train with a class that the training "
            "files lack, list all classes in the label's task."
        )
    _refuse_misfits(unknown, missing, values, format, problem)
    return indices


def _refuse_misfits(
    misfits: np.ndarray, missing: np.ndarray, values: pa.Array, format: LabelFormat, problem: str
) -> None:
    """Raise for the first of the `misfits`, which include the `missing`, unless it may be that."""
    if format.is_optional:
        misfits = misfits & ~missing
    elif misfits.any() and missing[misfits.argmax()]:
        problem = "is not a label. If rows may lack it, give its task `missing: skip`."
    refuse(misfits, values, problem)


def _as_numbers(values: pa.Array, problem: str) -> np.ndarray:
    """Return labels as the numbers that they are written as. Words such as yes are 1 and 0."""
    values = plain(values)
    if pa.types.is_string(values.type) and may_hold(values, b"tTyYfFnN"):
        texts = pc.ascii_lower(pc.utf8_trim_whitespace(values))
        word_indices = pc.index_in(texts, pa.array(_WORDS.keys()))
        digits = pa.array(map(str, _WORDS.values())).take(word_indices)
        values = pc.coalesce(digits, values)
    return numbers(values, problem)
