"""Reads a run's folder for the report. The run may still be training."""

import json
from array import array
from collections import defaultdict
from dataclasses import dataclass
from io import BytesIO
from itertools import compress, pairwise
from statistics import median
from typing import Any, NamedTuple, Self

from trainer.core.errors import UserError
from trainer.io.folder import Folder, failure
from trainer.io.metrics_log import read_metrics
from trainer.io.run_files import CONFIG, METRICS, PLAN, SUMMARY


class Series(NamedTuple):
    """One metric's values, and the step at which each was logged."""

    steps: "array[int]"
    values: "array[float]"


@dataclass(frozen=True)
class History:
    """All that a run has written so far: its config, plan, metrics and summary."""

    name: str
    config: str  # as YAML
    plan: dict[str, Any]
    summary: dict[str, Any] | None  # None until the run has finished
    series: dict[str, Series]  # each metric that is a number
    checkpoints: list[dict[str, Any]]  # their lines of metrics

    @classmethod
    def read(cls, folder: Folder) -> Self:
        """Read a run's folder, and refuse one that is no run's or is damaged."""
        try:
            for name in (CONFIG, PLAN, METRICS):
                if not folder.has(name):
                    raise UserError(f"RUN: {folder} has no {name}. Name a run that has started.")
            config = str(folder.read(CONFIG), "utf-8", "replace")
            plan = json.loads(bytes(folder.read(PLAN)))
            summary = json.loads(bytes(folder.read(SUMMARY))) if folder.has(SUMMARY) else None
            series, checkpoints = _read_series(folder)
        except OSError as error:
            raise failure(f"Cannot read {folder}", error) from None
        except ValueError as error:
            if isinstance(error, UserError):
                raise
            raise UserError(f"RUN: a file in {folder} is damaged: {error}.") from None
        series |= _without_short_windows(series)
        return cls(folder.name, config, plan, summary, series, checkpoints)

    def typical(self, key: str) -> float:
        """Return a metric's median, or 0 if the run lacks it. The first value is warm-up."""
        values = self.series[key].values if key in self.series else [0]
        return median(values[1:] or values)

    def last(self, key: str) -> float | None:
        return self.series[key].values[-1] if key in self.series else None

    def total(self, key: str) -> float:
        return sum(self.series[key].values) if key in self.series else 0

    @property
    def stages(self) -> dict[str, float]:
        """Each pipeline stage's typical milliseconds."""
        keys = (key for key in self.series if key.startswith("stages/"))
        return {key.removeprefix("stages/").removesuffix("_ms"): self.typical(key) for key in keys}


def _read_series(folder: Folder) -> tuple[dict[str, Series], list[dict[str, Any]]]:
    """Return each numeric metric in the run's log, and the lines that record a checkpoint."""
    series = defaultdict[str, Series](lambda: Series(array("q"), array("d")))
    checkpoints = []
    for text in BytesIO(read_metrics(folder)):
        if not text.endswith(b"\n"):  # it is still being written
            continue
        line = json.loads(text)
        if "checkpoint/step" in line:
            checkpoints.append(line)
        for key, value in line.items():
            if isinstance(value, int | float):
                series[key].steps.append(line["step"])
                series[key].values.append(value)
    return dict(series), checkpoints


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
