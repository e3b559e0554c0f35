"""The report's verdict: names a run's bottleneck from its timings, and says what would help."""

from collections.abc import Iterator
from typing import NamedTuple

from launch.report.history import History
from trainer.monitoring.advice import NOTABLE_WAIT, input_advice

NOTABLE = 0.2  # the share of a step from which a wait is worth naming
IDLE = 0.1  # a host that waits for its GPU for a smaller share of a step does not keep it busy


class _Part(NamedTuple):
    """A part of a step's work: its pipeline stages, and what helps if it takes the longest."""

    stages: tuple[str, ...]
    remedy: str


_TABLES = "Looking up and updating the tables"
_EXCHANGE = "The exchange between workers"
_PARTS = {
    "The dense model": _Part(
        ("dense", "update_dense"),
        "More workers would share it out, and a smaller model would lessen it.",
    ),
    _TABLES: _Part(
        ("route", "look_up", "merge", "sort_ids", "update_shards", "assign", "swap"),
        "More workers would share it out, and narrower tables or a max_length would lessen it.",
    ),
    _EXCHANGE: _Part(
        (
            "agree_on_counts",
            "agree_on_sizes",
            "exchange_ids",
            "exchange_embeddings",
            "exchange_gradients",
            "all_reduce",
            "update_replicas",
        ),
        "If not yet set, train.exchange=bf16 halves most of it, and train.pipeline=semi_sync "
        "hides more.",
    ),
}


def verdict(history: History) -> list[str]:
    """Return sentences: the bottleneck, its evidence and remedy, and then any other costs."""
    step = history.typical("time/step_ms")
    if not step or not history.stages:
        return ["It is too early to tell what bounds this run.", "No step has been timed yet."]
    if history.is_followed and not history.typical("follow/backlog_files"):
        cause = "The arrival of new files"
        explanation = "It mostly trains on each one before the next is there."
        others = []  # a pause costs nothing while the run would wait anyway
    else:
        seconds = step * (history.last("step") or 0) / 1000
        cause, explanation = _bottleneck(history, step, seconds)
        others = list(_long_pauses(history, seconds))
    if history.last("memory/allocator_retries"):
        others.append("GPU memory is so tight that the allocator stalls. Lower train.batch_size.")
    return [f"{cause} bounds this run.", explanation, *others]


def _long_pauses(history: History, seconds: float) -> Iterator[str]:
    """Yield advice on validations and saves that take long beside all training's `seconds`."""
    validating = history.total("valid/seconds")
    if validating > NOTABLE * seconds and len(history.series["valid/seconds"].steps) > 1:
        yield (
            f"Validation has taken {validating:,.1f} s, beside about {seconds:,.1f} s of training. "
            "Raise train.eval_every_steps or eval_every_epochs, or validate on fewer rows."
        )
    paused = history.total("checkpoint/pause_seconds")
    if paused > NOTABLE / 2 * seconds:
        yield (
            f"Checkpoints have paused it for {paused:,.1f} s, beside about {seconds:,.1f} s of "
            "training. Save and validate less often, or raise checkpoint.buffer_gb."
        )


def _bottleneck(history: History, step: float, seconds: float) -> tuple[str, str]:
    """Return the cause and its explanation, given a step's ms and all training's seconds."""
    workers = history.plan["workers"]
    stages = history.stages
    # Both waits are shares of a step.
    data_wait = history.typical("time/data_wait_ms") / step
    row_wait = max(
        history.typical("time/disk_wait_ms") / step, history.total("tiers/stall_seconds") / seconds
    )
    if data_wait > max(NOTABLE_WAIT, row_wait):
        return "Reading the data", input_advice(data_wait, history.last("data/cores"))
    if row_wait > NOTABLE:
        return "Fetching rows into the caches", (
            f"Lookups wait for rows for {min(row_wait, 1):.0%} of a step, and "
            f"{history.typical('tiers/device_hit_rate'):.0%} of rows are found on the device. "
            "Raise the tables' cache_rows, or storage.host_gb for those on disk."
        )
    imbalance = history.typical("time/imbalance")
    if imbalance > NOTABLE:
        return "The busiest worker", (
            f"It has {imbalance:.0%} more work than the average, and the others wait for it. Shard "
            "the tables with the most ids row_wise, or look for a slow node."
        )
    if workers[0]["device"] == "cuda" and history.typical("time/device_wait_ms") < IDLE * step:
        return "The host's CPU", (
            "It hardly ever has to wait for the GPU, which finishes the work as fast as it is "
            "issued. A larger train.batch_size would cost little more time a step."
        )
    times = {
        name: sum(stages.get(stage, 0) for stage in part.stages) for name, part in _PARTS.items()
    }
    if len(workers) == 1:  # its exchanges only do the tables' bookkeeping
        times[_TABLES] += times.pop(_EXCHANGE)
    name = max(times, key=times.__getitem__)
    return (
        name,
        f"Its stages take {times[name]:,.2f} ms of a step of {step:,.2f}. {_PARTS[name].remedy}",
    )
