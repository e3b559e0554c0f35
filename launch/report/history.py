"""Reads a run's folder for the report. The run may still be training."""

import json
import re
from array import array
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from itertools import compress, pairwise
from statistics import median
from typing import Any, NamedTuple, Self

import yaml

from trainer.core.errors import UserError
from trainer.io.folder import Folder, failure
from trainer.io.masking import mask_config
from trainer.io.metrics_log import read_metrics
from trainer.io.run_files import CONFIG, METRICS, PLAN, SUMMARY


class Series(NamedTuple):
    """One metric's values, and the step at which each was logged."""

    steps: "array[int]"
    values: "array[float]"


Curve = list[list[float]]  # of calibration: the mean prediction and the mean label of each bin
_EVENTS = ("checkpoint/step", "publish/version")  # the keys of a save's line, and of a version's


@dataclass(frozen=True)
class History:
    """All that a run has written so far: its config, plan, metrics and summary."""

    name: str
    masked_config: dict[str, Any]  # what may be shown of the config
    settings: dict[str, Any]  # the config's values by their dotted keys, with any credentials
    plan: dict[str, Any]
    summary: dict[str, Any] | None  # None until the run has finished
    series: dict[str, Series]  # each metric that is a number
    checkpoints: list[dict[str, Any]]  # their lines of metrics
    publications: list[dict[str, Any]]  # likewise
    calibration: dict[str, dict[int, dict[str, Curve]]]  # by split, step and label

    @classmethod
    def read(cls, folder: Folder) -> Self:
        """Read a run's folder, and refuse one that is no run's or is damaged."""
        try:
            for name in (CONFIG, PLAN, METRICS):
                if not folder.has(name):
                    raise UserError(f"RUN: {folder} has no {name}. Name a run that has started.")
            config = yaml.safe_load(str(folder.read(CONFIG), "utf-8", "replace"))
            if not isinstance(config, dict):
                raise ValueError(f"{CONFIG} has no sections")
            plan = json.loads(bytes(folder.read(PLAN)))
            summary = json.loads(bytes(folder.read(SUMMARY))) if folder.has(SUMMARY) else None
            series, events, calibration = _read_metrics(folder)
        except OSError as error:
            raise failure(f"Cannot read {folder}", error) from None
        except (ValueError, yaml.YAMLError) as error:
            if isinstance(error, UserError):
                raise
            raise UserError(f"RUN: a file in {folder} is damaged: {error}.") from None
        series |= _without_short_windows(series)
        saves, versions = ([x for x in events if key in x] for key in _EVENTS)
        return cls(
            name=folder.name,
            masked_config=mask_config(config),
            settings=_flattened(config),
            plan=plan,
            summary=summary,
            series=series,
            checkpoints=saves,
            publications=versions,
            calibration=calibration,
        )

    @cached_property
    def masked_settings(self) -> dict[str, Any]:
        """The `settings` as they may be shown."""
        return _flattened(self.masked_config)

    def get(self, key: str) -> Series:
        """Return a metric's series, which is empty if the run lacks it."""
        return self.series.get(key) or _empty_series()

    def typical(self, key: str) -> float:
        """Return a metric's median, or 0 if the run lacks it. The first value is warm-up."""
        values = self.series[key].values if key in self.series else [0]
        return median(values[1:] or values)

    def last(self, key: str) -> float | None:
        return self.series[key].values[-1] if key in self.series else None

    def total(self, key: str) -> float:
        return sum(self.series[key].values) if key in self.series else 0

    @property
    def is_followed(self) -> bool:
        """Whether the run trains on files as they arrive."""
        return "follow/taken_files" in self.series

    @property
    def stages(self) -> dict[str, float]:
        """Each pipeline stage's typical milliseconds."""
        keys = (key for key in self.series if key.startswith("stages/"))
        return {key.removeprefix("stages/").removesuffix("_ms"): self.typical(key) for key in keys}


def _empty_series() -> Series:
    return Series(array("q"), array("d"))


def _flattened(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        flat |= _flattened(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def _read_metrics(folder: Folder) -> tuple[dict[str, Series], list[dict[str, Any]], dict[str, Any]]:
    """Return a `History`'s series, the lines of its `_EVENTS`, and its calibration."""
    series = defaultdict[str, Series](_empty_series)
    events = []
    calibration: dict[str, Any] = {"valid": {}, "test": {}}
    for text in BytesIO(read_metrics(folder)):
        if not text.endswith(b"\n"):  # it is still being written
            continue
        line = json.loads(text)
        if not line.keys().isdisjoint(_EVENTS):
            events.append(line)
        for key, value in line.items():
            if isinstance(value, int | float):
                series[key].steps.append(line["step"])
                series[key].values.append(value)
            elif curve := re.fullmatch(r"(valid|test)/calibration_curve/(.+)", key, re.DOTALL):
                calibration[curve[1]].setdefault(line["step"], {})[curve[2]] = value
    return dict(series), events, calibration


def _without_short_windows(series: dict[str, Series]) -> dict[str, Series]:
    """Return the timing series without the values of unusually short logging windows.

    Such a window comes before a pause. Most of its work was done by the time of the previous
    report, so it would seem far too fast.
    """
    steps = series["samples_per_second"].steps if "samples_per_second" in series else []
    lengths = {end: end - start for start, end in pairwise([0, *steps])}
    min_length = median([*lengths.values()] or [0]) / 2
    found = {}
    for key, (logged_at, values) in series.items():
        if not key.startswith(("samples_per_second", "time/")):
            continue
        kept = [lengths[step] >= min_length for step in logged_at]
        if any(kept):
            found[key] = Series(
                array("q", compress(logged_at, kept)), array("d", compress(values, kept))
            )
    return found
