"""Compares several runs: the config keys that differ, the metrics, and the curves."""

import json
import math
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from launch.report import quality
from launch.report.charts import COLOURS, calibration_chart, legend, line_chart, short
from launch.report.history import History, Series
from launch.report.layout import document, heading, section, table
from launch.report.quality import Metric
from trainer.core.formatting import format_metric
from trainer.planner.summary import Rows

RUN = "Run"  # the heading of the column of names
UNSET = "unset"


class Comparison:
    """Some runs, the best first, by the metric that the first one given is judged by."""

    def __init__(self, folders: Sequence[str], histories: Sequence[History]) -> None:
        if len({str(history.settings.get("data.label")) for history in histories}) > 1:
            histories = list(map(quality.labelled, histories))
        self._leader = histories[0]
        self._headlines = list(dict.fromkeys(chain(*map(quality.headline_metrics, histories))))
        named = zip(_short_names(folders), histories, strict=True)
        self._runs = dict(sorted(named, key=lambda run: -self._merit(run[1])))

    def differences(self) -> Rows:
        """Return a table of the keys in which the runs differ, with its longer side downwards."""
        every = dict.fromkeys(key for run in self._runs.values() for key in run.settings)
        values = {
            key: {name: _setting(run.masked_settings, key) for name, run in self._runs.items()}
            for key in every
            if key != "run.dir"
            and len({_setting(run.settings, key) for run in self._runs.values()}) > 1
        }
        if len(values) > len(self._runs):
            return [{"Config key": key} | by_run for key, by_run in values.items()]
        rows = [{RUN: name} | {key: of[name] for key, of in values.items()} for name in self._runs]
        return rows if values else []

    def overview(self) -> Rows:
        """Return a table of each run's state and main metrics."""
        columns = self._headline_columns()
        rows = []
        for (name, run), figures in zip(self._runs.items(), self._cells(columns), strict=True):
            best = quality.best(run)
            steps = f"{run.last('step') or 0:,.0f}" + ("" if run.summary else ", not finished")
            state = {"Best step": f"{best.step:,}" if best else "", "Steps": steps}
            speed = {"Samples a second": short(round(run.typical("samples_per_second")))}
            rows.append({RUN: name} | figures | self._baselines(run) | state | speed)
        return rows

    def caveat(self) -> str:
        """Return a warning if the runs were not evaluated alike, or else ""."""
        for split, name in quality.EVALUATIONS.items():
            if len({run.last(f"{split}/rows") for run in self._runs.values()} - {None}) > 1:
                return f"{name} had different numbers of rows, so its metrics are not comparable."
            if any(len(self._baseline_values(split, x) - {None}) > 1 for x in self._headlines):
                return (
                    f"Popularity's {name.lower()} metrics differ, so the runs had other data, "
                    "items or seen items, and may not be comparable."
                )
        return ""

    def page(self) -> str:
        """Return the whole page as HTML."""
        title = f"{len(self._runs)} runs"
        differences = self.differences()
        drawn = dict(list(self._runs.items())[:COLOURS])
        cut = f" The charts have the first {COLOURS}." * (len(drawn) < len(self._runs))
        order = (
            f"By validation {self._headlines[0].name}, the best first." if self._headlines else ""
        )
        body = [
            f"<h1>{title}</h1>",
            heading("Results", f"{order}{cut} {self.caveat()}".strip()),
            table(self.overview(), self._winners(self._headline_columns())),
            heading("Keys that differ", "" if differences else "None but run.dir."),
            table(differences) if differences else "",
            *self._all_metrics(),
            f"<div><p class='legend'>{legend(drawn)}</p>",
            section("Validation", *self._curves(drawn, "valid")),
            section("Calibration", *_calibration(drawn), note=quality.ABOUT_CALIBRATION),
            section("Training", *self._curves(drawn, "train")),
            "</div>",
        ]
        return document(title, body)

    def _merit(self, run: History) -> float:
        for metric in self._headlines[:1]:
            if (value := quality.result(run, "valid", metric)) is not None:
                return quality.direction(self._leader, metric) * value
        return -math.inf

    def _baseline_values(self, split: str, metric: Metric) -> set[str | None]:
        values = (quality.baseline_result(run, split, metric) for run in self._runs.values())
        return {None if value is None else format_metric(value) for value in values}

    def _baselines(self, run: History) -> dict[str, str]:
        """Return a run's cells for the popularity baseline, in the first metric that has one."""
        cells = {}
        for split, name in quality.EVALUATIONS.items():
            for metric in self._headlines:
                if self._baseline_values(split, metric) != {None}:
                    value = quality.baseline_result(run, split, metric)
                    text = "" if value is None else format_metric(value)
                    cells[f"{name} {metric.name}, popularity"] = text
                    break
        return cells

    def _metrics(self) -> list[Metric]:
        return list(dict.fromkeys(chain(*map(quality.metrics, self._runs.values()))))

    def _headline_columns(self) -> dict[str, tuple[str, Metric]]:
        splits = quality.EVALUATIONS.items()
        return self._filled({f"{to} {x.name}": (s, x) for s, to in splits for x in self._headlines})

    def _all_metrics(self) -> Iterator[str]:
        for split, name in quality.EVALUATIONS.items():
            if columns := self._filled({x.title: (split, x) for x in self._metrics()}):
                cells = zip(self._runs, self._cells(columns), strict=True)
                yield heading(f"{name} metrics")
                yield table([{RUN: run} | row for run, row in cells], self._winners(columns))

    def _filled(self, columns: dict[str, tuple[str, Metric]]) -> dict[str, tuple[str, Metric]]:
        """Return the columns, each a split and a metric, in which some run has a value."""
        return {key: of for key, of in columns.items() if set(self._values(*of)) != {None}}

    def _values(self, split: str, metric: Metric) -> list[float | None]:
        return [quality.result(run, split, metric) for run in self._runs.values()]

    def _cells(self, columns: dict[str, tuple[str, Metric]]) -> Rows:
        rows: Rows = [{} for _ in self._runs]
        for key, column in columns.items():
            for row, value in zip(rows, self._values(*column), strict=True):
                row[key] = "" if value is None else format_metric(value)
        return rows

    def _winners(self, columns: dict[str, tuple[str, Metric]]) -> set[tuple[int, str]]:
        """Return the cells with the best value of their column."""
        cells = set()
        for key, (split, metric) in columns.items():
            sign = quality.direction(self._leader, metric)
            values = enumerate(self._values(split, metric))
            merits = {n: sign * value for n, value in values if value is not None}
            if len(set(merits.values())) > 1:
                cells |= {(n, key) for n, merit in merits.items() if merit == max(merits.values())}
        return cells

    def _curves(self, runs: dict[str, History], split: str) -> Iterator[str]:
        """Yield a chart for each metric: by step or, if the batches differ in size, by samples."""
        sizes = {name: run.settings.get("train.batch_size", 1) for name, run in runs.items()}
        by_samples = len(set(sizes.values())) > 1
        keys = {metric.title: metric.key(split) for metric in self._metrics()}
        if split == "train":
            keys |= {"Loss": "loss", "Samples a second": "samples_per_second"}
        for title, key in keys.items():
            lines = {
                name: _stretched(run.get(key), sizes[name] if by_samples else 1)
                for name, run in runs.items()
            }
            unit = "sample" if by_samples else "step"
            yield line_chart(f"{title}, by {unit}", lines, False, unit=unit, has_legend=False)


def _calibration(runs: dict[str, History]) -> Iterator[str]:
    curves = {name: quality.calibration(run, "valid") for name, run in runs.items()}
    for label in dict.fromkeys(chain(*curves.values())):
        lines = {name: by_label.get(label, []) for name, by_label in curves.items()}
        yield calibration_chart(f"Of {label}, in validation", lines, has_legend=False)


def _stretched(series: Series, factor: int) -> Series:
    return Series(array("q", (step * factor for step in series.steps)), series.values)


def _short_names(folders: Sequence[str]) -> list[str]:
    """Return the fewest last parts of the folders' distinct paths that tell all apart."""
    paths = [folder.split("/") for folder in folders]
    depths = range(1, max(map(len, paths)) + 1)
    candidates = (["/".join(path[-depth:]) for path in paths] for depth in depths)
    return next(names for names in candidates if len(set(names)) == len(names))


def _setting(settings: dict[str, Any], key: str) -> str:
    """Return a key's value as text. A path in the run's own folder starts with `RUN`."""
    value = settings.get(key)
    if value is None or value == []:
        return UNSET
    # A DataFrame is written there under its checksum, so the same one gets the same text.
    folder = f"{settings.get('run.dir')}/"

    def relative(entry: Any) -> Any:
        is_inside = isinstance(entry, str) and entry.startswith(folder)
        return f"RUN/{entry.removeprefix(folder)}" if is_inside else entry

    value = list(map(relative, value)) if isinstance(value, list) else relative(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
