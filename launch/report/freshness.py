"""The report's part on a run that follows its data or publishes: how current its model is."""

from collections.abc import Iterator

from launch.report import quality
from launch.report.charts import line_chart
from launch.report.history import History
from launch.report.layout import heading, section, table
from trainer.core.formatting import format_bytes, format_metric

SHOWN_VERSIONS = 10
_AGES = {"lag behind the data": "follow/lag_seconds", "published model": "publish/age_seconds"}
_FILES = {
    "Taken": "taken",
    "Yet to take": "backlog",
    "Waited for": "waiting",
    "Bad": "bad",
    "Too late": "late",
    "Changed": "changed",
}
_ABOUT = (
    "Each row is scored before it is learnt from. The progressive metrics add that up over the "
    "latest rows, and are in the charts of quality."
)


def figures(history: History) -> dict[str, str]:
    """Return the latest values for the top of a followed run's page, by their captions."""
    shown = {}
    for metric in quality.headline_metrics(history):
        if (value := history.last(metric.key("progressive"))) is not None:
            shown[f"Progressive {metric.name}"] = format_metric(value)
    captions = ("Lag behind the data", "Age of the published model")
    for caption, key in zip(captions, _AGES.values(), strict=True):
        if history.is_followed and (seconds := history.last(key)) is not None:
            shown[caption] = f"{seconds:,.0f} s"
    return shown


def sections(history: History) -> Iterator[str]:
    """Yield the HTML on the files and the ages, and on the latest published versions."""
    if history.is_followed:
        ages = {name: history.get(key) for name, key in _AGES.items()}
        backlog = {"files": history.get("follow/backlog_files")}
        yield section(
            "Freshness",
            line_chart("Seconds behind", ages, from_zero=True),
            line_chart("Files yet to take", backlog, from_zero=True),
            note=_ABOUT,
        )
        counts = {name: history.last(f"follow/{key}_files") for name, key in _FILES.items()}
        yield table(
            [{"": "Files"} | {name: f"{count or 0:,.0f}" for name, count in counts.items()}]
        )
    rows = [
        {
            "Version": f"{line['publish/version']:,}",
            "Step": f"{line['publish/step']:,}",
            "Kind": line["publish/kind"],
            "Bytes": format_bytes(1e9 * line["publish/gb"]),
            "Pause": f"{line['publish/pause_seconds']:.2f} s",
            "Visible after": f"{line['publish/seconds']:.2f} s",
        }
        for line in history.publications[-SHOWN_VERSIONS:]
    ]
    if rows:
        yield heading("Latest published versions") + table(rows)
