"""Says in words what bounds a run, and what would help."""

from launch.report.history import History

NOTABLE = 0.2  # of a step
IDLE = 0.1  # a host that waits for its GPU for less of a step does not keep it busy

_PARTS = {
    "The dense model": (
        "dense update_dense",
        "More workers would share it out, and a smaller model would lessen it.",
    ),
    "Looking up and updating the tables": (
        "route look_up merge sort_ids update_shards assign swap",
        "More workers would share it out, and narrower tables or a max_length would lessen it.",
    ),
    "The exchange between workers": (
        "exchange_lengths exchange_ids exchange_embeddings exchange_gradients all_reduce "
        "update_replicas",
        "If not yet set, train.exchange=bf16 halves most of it, and train.pipeline=semi_sync "
        "hides more.",
    ),
}


def verdict(record: History) -> list[str]:
    """Return the bound, the evidence with the remedy, and anything else that has cost time."""
    if not (step := record.typical("time/step_ms")) or not record.stages:
        return ["It is too early to tell what bounds this run.", "No step has been timed yet."]
    seconds = step * (record.last("step") or 0) / 1000
    validating = record.total("valid/seconds")
    others = []
    if validating > NOTABLE * seconds and len(record.series["valid/seconds"].steps) > 1:
        others.append(
            f"Validation has taken {validating:,.1f} s, beside about {seconds:,.1f} s of training. "
            "Raise train.eval_every_steps, or validate on fewer rows."
        )
    if (paused := record.total("checkpoint/pause_seconds")) > NOTABLE / 2 * seconds:
        others.append(
            f"Checkpoints have paused it for {paused:,.1f} s, beside about {seconds:,.1f} s of "
            "training. Save and validate less often, or raise checkpoint.buffer_gb."
        )
    if record.last("memory/allocator_retries"):
        others.append("GPU memory is so tight that the allocator stalls. Lower train.batch_size.")
    cause, explanation = _bound(record, step, seconds)
    return [f"{cause} bounds this run.", explanation, *others]


def _bound(record: History, step: float, seconds: float) -> tuple[str, str]:
    workers = record.plan["workers"]
    stages = record.stages
    data = record.typical("time/data_wait_ms") / step
    rows = max(
        record.typical("time/disk_wait_ms") / step, record.total("tiers/stall_seconds") / seconds
    )
    if data > max(NOTABLE, rows):
        return "Reading the data", (
            f"A worker waits for its batch for {min(data, 1):.0%} of a step. Give the workers more "
            "cores, or faster storage; a small data set can stay in memory, with data.in_memory."
        )
    if rows > NOTABLE:
        return "Fetching rows into the caches", (
            f"Lookups wait for rows for {min(rows, 1):.0%} of a step, and "
            f"{record.typical('tiers/device_hit_rate'):.0%} of rows are found on the device. Raise "
            "the tables' cache_rows, or storage.host_gb for those on disk."
        )
    if (imbalance := record.typical("time/imbalance")) > NOTABLE:
        return "The busiest worker", (
            f"It has {imbalance:.0%} more work than the average, and the others wait for it. Shard "
            "the tables with the most ids row_wise, or look for a slow node."
        )
    if workers[0]["device"] == "cuda" and record.typical("time/device_wait_ms") < IDLE * step:
        return "The host's CPU", (
            "It hardly ever has to wait for the GPU, which finishes the work as fast as it is "
            "issued. A larger train.batch_size would cost little more time a step."
        )
    times = {
        part: sum(stages.get(s, 0) for s in names.split()) for part, (names, _) in _PARTS.items()
    }
    if len(workers) == 1:  # its exchanges only do the tables' bookkeeping
        times["Looking up and updating the tables"] += times.pop("The exchange between workers")
    part = max(times, key=times.__getitem__)
    return (
        part,
        f"Its stages take {times[part]:,.2f} ms of a step of {step:,.2f}. {_PARTS[part][1]}",
    )
