"""How a file may write a binary label: as 0 and 1, as -1 and 1, or as words such as yes and no.

Whatever the notation, a sample's label is 0 or 1, as `trainer.tasks.binary` takes it. A column that
has -1 in place of 0 is called signed.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.transforms.values import BadValueError, may_hold, numbers, plain, refuse

_WORDS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}
_NUMERAL = r"-?[01](\.0+)?"
# Regular expressions for a label in text: in any notation, and in those that are rare in prose.
LABEL_PATTERN = "|".join([_NUMERAL, *_WORDS])
PLAIN_LABEL_PATTERN = f"{_NUMERAL}|true|false"

_NOT_A_LABEL = (
    "is not a label. A column of labels has 0 and 1, -1 and 1, or words such as yes and no: "
    "convert it, or change data.label."
)


def label_values(values: pa.Array, signed: bool = False) -> np.ndarray:
    """Return a column's labels as float32, 0 or 1. Any other value is refused, also a gap."""
    labels = _as_numbers(values)
    if signed:
        problem = "is not a label, as the first rows have -1 and 1. Write every row's alike."
        refuse(np.abs(labels) != 1, values, problem)
    else:
        refuse((labels != 0) & (labels != 1), values, _NOT_A_LABEL)
    return (labels == 1).astype(np.float32)


def label_bounds(signed: bool) -> tuple[int, int]:
    """Return the least and the greatest number that a column of labels may hold."""
    return (-1 if signed else 0, 1)


def signed_labels(batches: Iterable[pa.RecordBatch], labels: Sequence[str]) -> tuple[str, ...]:
    """Given rows of just the labels, return those that show -1 and 1 before any other value.

    Beside 0, or alone, -1 more likely marks a row with no label, and is refused.
    """
    seen: dict[str, set[float]] = {label: set() for label in labels}

    def is_settled(values: set[float]) -> bool:
        return len(values) > 1 or not values <= {-1, 1}

    for rows in batches if labels else ():
        for label, column in zip(labels, rows.columns, strict=True):
            if not is_settled(seen[label]):
                try:
                    written = pa.array(_as_numbers(column), from_pandas=True)
                except BadValueError:  # the encoder will say where
                    return ()
                seen[label].update(written.drop_null().unique().to_pylist())
        if all(map(is_settled, seen.values())):
            break
    return tuple(label for label in labels if seen[label] == {-1, 1})


def _as_numbers(values: pa.Array) -> np.ndarray:
    """Return labels as the numbers that they are written as. Words such as yes are 1 and 0."""
    values = plain(values)
    if pa.types.is_string(values.type) and may_hold(values, b"tTyYfFnN"):
        texts = pc.ascii_lower(pc.utf8_trim_whitespace(values))
        word_indices = pc.index_in(texts, pa.array(_WORDS.keys()))
        digits = pa.array(map(str, _WORDS.values())).take(word_indices)
        values = pc.coalesce(digits, values)
    return numbers(values, _NOT_A_LABEL)
