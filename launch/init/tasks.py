"""Decides from a label's sampled values what kind of task it is, and which loss suits it.

What nearly always holds 0 and 1 is binary, so that a stray value is refused and becomes no class.
Other numbers are a regression unless their name says that they are classes, and text is classes.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from launch.init.split_names import words_of
from trainer.core.errors import UserError
from trainer.core.sections.tasks import MAX_CLASSES, TaskConfig, class_name
from trainer.data.discovery.label_fitting import class_names
from trainer.data.transforms.parsing.labels import LABEL_PATTERN, MAYBE_NO_CLASS, NO_CLASS

STRAY_SHARE = 0.01  # of the rows, below which values of another kind are taken for mistakes
MIN_SKEW = 1.5  # from which amounts have a long tail; an exponential distribution's is 2
MIN_ZEROS = 0.2  # the share of zeros from which amounts have a mass there
MIN_KURTOSIS = 10  # from which numbers of either sign have outliers; a normal distribution's is 3

_CLASS_WORDS = r"\b(class|category|type|kind|genre|topic|reaction|action|status|state|id|code)$"
_FEW_CLASSES = 20  # up to which integers that are only named "label" are classes

Keys = dict[str, Any]  # of a task


class Guess(NamedTuple):
    """A label's task, and the reason for it in words for the user."""

    task: TaskConfig
    reason: str


def guess_task(label: str, texts: pa.Array, decimal: str | None) -> Guess:
    """`texts` has the label's values as text, in which numbers have this `decimal` sign."""
    counts: dict[str, int] = {}
    for found in texts.value_counts().to_pylist():
        name = found["values"].strip() if decimal == "comma" else class_name(found["values"])
        counts[name] = counts.get(name, 0) + found["counts"]
    values = {name: _number(name, decimal) for name in counts}
    present = {
        name: n for name, n in counts.items() if name.lower() not in NO_CLASS + MAYBE_NO_CLASS
    }
    if not present:
        raise UserError(f"--label: {label!r} is empty in all {len(texts):,} rows.")
    total = sum(present.values())

    def share(names: Iterator[str]) -> float:
        return sum(present[name] for name in names) / total

    keys: Keys
    is_yes_or_no = share(
        x for x in present if values[x] in (-1, 0, 1) or re.fullmatch(LABEL_PATTERN, x.lower())
    )
    # Mostly zeros and a few amounts, as a revenue is, has more than one number beside 0 and 1.
    others = {values[name] for name in present} - {None, -1, 0, 1}
    if is_yes_or_no > 1 - STRAY_SHARE and len(others) < 2:
        keys, reason = {}, "it is yes or no"
    elif share(x for x in present if values[x] is not None) > 1 - STRAY_SHARE:
        known = [name for name in present if values[name] is not None]
        amounts = np.array([values[x] for x in known]).repeat([present[x] for x in known])
        keys, reason = _task_of_numbers(label, amounts, known)
    else:
        present = {name: counts[name] for name in class_names(counts)}
        keys, reason = {"kind": "multiclass"}, f"it has {len(present):,} different texts"
        if len(present) == 1:
            raise UserError(f"--label: {label!r} is {min(present)!r} in all {len(texts):,} rows.")
        if len(present) > MAX_CLASSES:
            raise UserError(
                f"--label: {label!r} is not a label: {reason}, and a model has at most "
                f"{MAX_CLASSES:,} classes. If they are numbers, write them as 1234.5."
            )
    if gaps := len(texts) - sum(present.values()):
        keys |= {"missing": "skip"}
        reason += f"; {gaps:,} of {len(texts):,} rows lack it"
    return Guess(TaskConfig.model_validate(keys), reason)


def _number(text: str, decimal: str | None) -> float | None:
    try:
        number = float(text.replace(".", "").replace(",", ".") if decimal == "comma" else text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _task_of_numbers(label: str, values: np.ndarray, names: list[str]) -> tuple[Keys, str]:
    if values.min() >= 0 and values.max() <= 1 and len(names) > 1:
        return {"soft": True}, "its numbers are from 0 to 1"
    words = " ".join(words_of(label))
    is_named = re.search(_CLASS_WORDS, words) or (words == "label" and len(names) <= _FEW_CLASSES)
    is_whole = (values == values.round()).all()
    if is_whole and is_named and len(names) <= MAX_CLASSES:
        return {"kind": "multiclass"}, f"by its name, its {len(names):,} integers are classes"
    deviations = (values - values.mean()) / (values.std() or 1)
    keys = {"kind": "regression"}
    is_lopsided = (deviations**3).mean() > MIN_SKEW or (values == 0).mean() > MIN_ZEROS
    if values.min() >= 0 and is_lopsided:
        if is_whole:
            return keys | {"loss": "poisson"}, "it holds counts, with many zeros or a long tail"
        return keys | {"loss": "tweedie"}, "it holds amounts, with many zeros or a long tail"
    if (deviations**4).mean() > MIN_KURTOSIS:
        return keys | {"loss": "huber"}, "its numbers have outliers"
    return keys, f"its numbers are from {values.min():g} to {values.max():g}"
