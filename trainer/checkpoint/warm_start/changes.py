"""Compares a checkpoint's tables, features, dense columns and labels with a new config's.

Each is matched by its name. One that has the saved name and another meaning, such as a table whose
ids would land on other rows, starts fresh as a new one does.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from trainer.config import Config
from trainer.core.sections.tasks import MAX_CLASSES, TaskConfig, sorted_classes
from trainer.data.config import DataConfig
from trainer.data.discovery.completion import is_redefined
from trainer.data.transforms.normalize import Scaling
from trainer.models.wiring import ALL_DENSE, Key, Span, dense_key, feature_key, label_key

MAX_SCALE_CHANGE = 2  # beyond this factor, a regression's label is taken to have other units


@dataclass(frozen=True)
class Matched:
    """The names of one kind of thing, such as the tables, by what a warm start does with them."""

    kept: list[str]
    fresh: dict[str, str]  # each with the reason
    dropped: list[str]  # only the checkpoint has these


class ConfigChanges:
    """What a run with the config `new` keeps of one with the config `saved`."""

    def __init__(self, saved: Config, new: Config) -> None:
        self.saved = saved
        self.new = new
        self.tables = _match(saved.tables, new.tables, self._table_misfit)
        self.features = _match(saved.features, new.features, self._feature_misfit)
        self.dense = _match(saved.data.dense, new.data.dense, self._dense_misfit)
        # A lone label needs no name to find its head, so its column may be renamed.
        is_lone = len(saved.data.label) == len(new.data.label) == 1
        self.saved_labels = new.data.label if is_lone else saved.data.label
        self.saved_tasks = dict(zip(self.saved_labels, saved.label_tasks.values(), strict=True))
        self.labels = _match(self.saved_labels, new.data.label, self._label_misfit)

        self._fresh_inputs = {
            *map(feature_key, self.features.fresh),
            *map(dense_key, self.dense.fresh),
            *map(label_key, self.labels.fresh),
        }
        if not self.dense.kept:
            self._fresh_inputs.add(ALL_DENSE)
        self._zero_inputs = {
            feature_key(name)
            for name, feature in new.features.items()
            if feature.table in self.tables.fresh
            and not (new.tables[feature.table].init_scale or feature.table in new.pretrained)
        }

    @property
    def copies(self) -> dict[str, int]:
        """For each table that is kept, how many of its rows each saved row becomes."""
        copies = {}
        for name in self.tables.kept:
            table = self.new.tables[name]
            saved_rows = self.saved.tables[name].rows
            copies[name] = 1
            if table.rows and saved_rows and table.ids == "hash":
                copies[name] = table.rows // saved_rows
        return copies

    def keeps(self, key: Key) -> bool:
        """Return whether a key means what it did in the saved model: none of its inputs is new."""
        return self._fresh_inputs.isdisjoint(key)

    def starts_at_zero(self, key: Key) -> bool:
        """Return whether a key depends on a feature whose embeddings are all 0 at first."""
        return not self._zero_inputs.isdisjoint(key)

    def scaling(self, saved: Scaling | None, fitted: Scaling | None) -> Scaling | None:
        """Return the scaling that was `fitted` to the new data, with the kept columns' `saved` one.

        The weights that read those columns were trained on that scale.
        """
        if not (saved and fitted):
            return fitted
        mean = list(fitted.mean)
        std = list(fitted.std)
        for name in self.dense.kept:
            source = self.saved.data.dense.index(name)
            target = self.new.data.dense.index(name)
            mean[target] = saved.mean[source]
            std[target] = saved.std[source]
        return replace(fitted, mean=mean, std=std)

    def tasks(self, given: Mapping[str, TaskConfig]) -> dict[str, TaskConfig]:
        """Return the new tasks, with what the `given` ones left to the data taken over if it fits.

        A kept head then predicts as it did: on its saved scale, and with all its saved classes.
        """
        tasks = dict(self.new.tasks)
        for label in tasks.keys() & self.labels.kept:
            saved = self.saved_tasks[label]
            new = tasks[label]
            keys = given[label].unfitted
            classes = sorted_classes({*saved.classes, *new.classes})
            if "classes" in keys and len(classes) <= MAX_CLASSES:
                tasks[label] = new.model_copy(update={"classes": classes})
            elif new.kind == "regression" and _has_same_units(saved, new):
                tasks[label] = new.model_copy(update=saved.model_dump(include=set(keys)))
        return tasks

    def _label_misfit(self, name: str) -> str | None:
        saved = self.saved_tasks[name]
        new = self.new.label_tasks[name]
        if saved.kind != new.kind:
            return f"its kind was {saved.kind}"
        if saved.has_log_link != new.has_log_link:
            return f"its loss was {saved.loss}"
        if saved.classes and set(saved.classes).isdisjoint(new.classes):
            return "it had other classes"
        # Giving a lone label another name is the way to hand its head to another column.
        return self._column_misfit(name, name) if name in self.saved.data.label else None

    def _table_misfit(self, name: str) -> str | None:
        saved = self.saved.tables[name]
        new = self.new.tables[name]
        if saved.dim != new.dim:
            return f"its dim was {saved.dim}"
        if saved.is_keyed != new.is_keyed:
            return "it was keyed" if saved.is_keyed else f"it had {saved.rows:,} rows"
        if saved.ids != new.ids:
            return f"it had ids: {saved.ids}"
        if new.rows and saved.rows and new.ids == "hash" and new.rows % saved.rows:
            return f"{new.rows:,} rows are not a multiple of its {saved.rows:,}"
        features = [x for x, feature in self.new.features.items() if feature.table == name]
        if all(map(self._has_other_buckets, features)):
            return "it had other buckets"
        return None

    def _feature_misfit(self, name: str) -> str | None:
        saved_table = self.saved.features[name].table
        if saved_table != self.new.features[name].table:
            return f"its table was {saved_table}"
        if saved_table in self.tables.fresh:
            return "its table starts fresh"
        if self._has_other_buckets(name):
            return "it had other buckets"
        saved, new = (x.features[name].column_or(name) for x in (self.saved, self.new))
        return self._column_misfit(saved, new)

    def _has_other_buckets(self, name: str) -> bool:
        saved = self.saved.features.get(name)
        return bool(saved and saved.boundaries != self.new.features[name].boundaries)

    def _column_misfit(self, saved: str, new: str) -> str | None:
        if is_redefined(saved, self.saved.data_spec, new, self.new.data_spec):
            return "it was derived otherwise"
        return None

    def _dense_misfit(self, name: str) -> str | None:
        saved = self.saved.data
        new = self.new.data
        if saved.dense_transform != new.dense_transform:
            return f"it had dense_transform: {saved.dense_transform}"
        width = saved.vectors.get(name)
        if width != new.vectors.get(name):
            return f"it was a vector of {width}" if width else "it was a number"
        return self._column_misfit(name, name)


def dense_spans(data: DataConfig) -> list[Span]:
    """Return the spans of the model's dense input: each column's values, and then any flags."""
    spans = [Span((dense_key(name),), data.vectors.get(name, 1)) for name in data.dense]
    if data.dense_transform == "standard":
        spans += [Span((dense_key(name), "is missing"), 1) for name in data.dense]
    return spans


def _has_same_units(saved: TaskConfig, new: TaskConfig) -> bool:
    assert saved.scale and new.scale and saved.center is not None and new.center is not None
    is_near = abs(new.center - saved.center) <= saved.scale
    return is_near and 1 / MAX_SCALE_CHANGE <= new.scale / saved.scale <= MAX_SCALE_CHANGE


def _match(
    saved: Collection[str], new: Collection[str], misfit: Callable[[str], str | None]
) -> Matched:
    """Sort the names. For one that both sides have, `misfit` says why it cannot be kept."""
    reasons = {name: misfit(name) if name in saved else "new" for name in new}
    return Matched(
        kept=[name for name, reason in reasons.items() if not reason],
        fresh={name: reason for name, reason in reasons.items() if reason},
        dropped=[name for name in saved if name not in new],
    )
