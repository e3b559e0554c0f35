"""Reads the training labels once, for what their tasks leave open: classes, centers and scales.

The result goes into the config, so that the checkpoint carries it and a resume reads nothing.
"""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from trainer.core.errors import UserError
from trainer.core.sections.tasks import MAX_CLASSES, TaskConfig, are_integers, sorted_classes
from trainer.data.discovery.listing import Note, some_of
from trainer.data.discovery.opening import THREADS
from trainer.data.loader.prefetch import prefetch
from trainer.data.reservoir import Reservoir
from trainer.data.sources.source import UserFile
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.labels import MAYBE_NO_CLASS, NO_CLASS

SAMPLE_VALUES = 2**20  # of a number, drawn evenly from all rows
# Under the Huber loss, this share at either end is clipped, or one outlier would set the scale.
CLIPPED_SHARE = 0.01


class _Seen:
    """One label's distinct classes, or a sample of its numbers."""

    def __init__(self, label: str) -> None:
        self._label = label
        self.classes: set[str] = set()
        self.numbers = Reservoir(SAMPLE_VALUES)

    def add_classes(self, classes: Iterable[str]) -> None:
        self.classes.update(classes)
        if len(self.classes) > 2 * MAX_CLASSES:  # it may have as many as it has rows
            raise _too_many_classes(self._label)

    def merge(self, other: "_Seen") -> None:
        self.add_classes(other.classes)
        if other.numbers:
            self.numbers.add(*other.numbers.sample())


def fit_tasks(
    tasks: Mapping[str, TaskConfig], files: Sequence[UserFile], encoder: Encoder, note: Note
) -> dict[str, TaskConfig]:
    """Return the tasks with their `unfitted` keys measured on these files."""
    labels = tuple(label for label, task in tasks.items() if task.unfitted)
    if not labels:
        return dict(tasks)
    encoder = replace(encoder.only_targets(), labels=labels, sample_weight=None, group=None)
    calls = (partial(_read, file, encoder, seed) for seed, file in enumerate(files))
    totals = list(map(_Seen, labels))
    for of_file in prefetch(calls, "labels", THREADS):
        for total, seen in zip(totals, of_file, strict=True):
            total.merge(seen)
    fitted = dict(tasks)
    for label, seen in zip(labels, totals, strict=True):
        task = tasks[label]
        found = _classes(label, seen) if task.kind == "multiclass" else _spread(label, task, seen)
        fitted[label] = task.model_copy(update={key: found[key] for key in task.unfitted})
        if classes := fitted[label].classes:
            note(f"{label!r} has {len(classes)} classes: {', '.join(classes):.200}.")
    return fitted


def class_names(distinct: Iterable[str]) -> list[str]:
    """Return the classes among a column's distinct names, in order. NA beside integers is none."""
    names = [name for name in distinct if name.lower() not in NO_CLASS]
    certain = [name for name in names if name.lower() not in MAYBE_NO_CLASS]
    return sorted_classes(certain if are_integers(certain) else names)


def _read(file: UserFile, encoder: Encoder, seed: int) -> list[_Seen]:
    # A generator for each label makes the draws independent of how the file comes in pieces.
    generators = [np.random.default_rng(seed) for _ in encoder.labels]
    found = list(map(_Seen, encoder.labels))
    for rows in file.read(encoder):
        for seen, column, generator in zip(found, rows.columns, generators, strict=True):
            if column.type == pa.string():
                seen.add_classes(column.unique().to_pylist())
            else:
                values = column.to_numpy()
                values = values[~np.isnan(values)]
                seen.numbers.add(generator.random(len(values)), pa.record_batch({"": values}))
    return found


def _classes(label: str, seen: _Seen) -> dict[str, Any]:
    classes = class_names(seen.classes)
    if len(classes) > MAX_CLASSES:
        raise _too_many_classes(label)
    if len(classes) < 2:
        found = f"only {some_of(classes)}" if classes else "no class"
        raise UserError(
            f"tasks.{label}: the training files have {found}. A model needs two or more. If later "
            f"data has others, list them all in tasks.{label}.classes."
        )
    spellings: dict[str, str] = {}
    for name in classes:
        first = spellings.setdefault(
            unicodedata.normalize("NFKC", name).casefold().strip("."), name
        )
        if first != name:
            raise UserError(
                f"tasks.{label}: {first!r} and {name!r} seem to be one class. Write them alike or, "
                f"if they are two, list all classes in tasks.{label}.classes."
            )
    return {"classes": classes}


def _too_many_classes(label: str) -> UserError:
    return UserError(
        f"tasks.{label}: it has over {MAX_CLASSES:,} classes, the limit. Merge the rare ones or, "
        "if they are amounts, set its kind to regression."
    )


def _spread(label: str, task: TaskConfig, seen: _Seen) -> dict[str, Any]:
    sampled = seen.numbers.sample()[1].column(0) if seen.numbers else []
    values = np.sort(np.asarray(sampled, np.float64))
    if not len(values) or (values[0] == values[-1] and not task.scale):
        found = f"is {values[0]:g} in all training rows" if len(values) else "is in no training row"
        raise UserError(f"tasks.{label}: it {found}, so there is nothing to learn. Check the data.")
    if task.loss == "huber":
        clipped = values.clip(*np.quantile(values, [CLIPPED_SHARE, 1 - CLIPPED_SHARE]))
        values = clipped if clipped[0] < clipped[-1] else values
    center = float(values.mean())
    if task.has_log_link and not center and task.center is None:
        raise UserError(f"tasks.{label}: it is 0 in all training rows. Set tasks.{label}.center.")
    # The labels are float32, so further digits would be noise.
    return {"center": float(f"{center:.8g}"), "scale": float(f"{values.std():.8g}")}
