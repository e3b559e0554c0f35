"""Computes the `tiers/` metrics from the counts of `Caches`, summed over steps and workers."""

from collections import Counter


def tier_metrics(counts: Counter[str]) -> dict[str, float | None]:
    """A tier's hit rate is over the rows that no faster tier had. A new row misses in all."""

    def share(part: int, whole: int) -> float | None:
        return part / whole if whole else None

    if not counts:
        return {}
    steps = counts["batches"] / counts["workers"]
    from_host = counts["rows_in"] - counts["disk_rows_read"]
    metrics = {
        "device_hit_rate": share(counts["distinct"] - counts["misses"], counts["distinct"]),
        "host_hit_rate": share(from_host, counts["misses"]),
        "misses_per_step": counts["misses"] / steps,
        "rows_made": counts["misses"] - counts["rows_in"],
        "stall_seconds": counts["stall_microseconds"] / 1e6 / counts["workers"],
    } | {key: counts[key] for key in ("rows_in", "rows_out", "bytes_in", "bytes_out", "slots")}
    if "disk_rows_read" not in counts:
        return metrics
    on_disk = ("disk_rows_read", "disk_bytes_read", "disk_bytes_written")
    return (
        metrics
        | {"disk_hit_rate": share(counts["disk_rows_read"], counts["misses"] - from_host)}
        | {key: counts[key] for key in on_disk}
        | {"disk_stored_rows": counts["stored_rows"], "disk_gb": counts["file_bytes"] / 1e9}
    )
