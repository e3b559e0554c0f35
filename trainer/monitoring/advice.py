"""Words the advice that both the terminal and the report give: on slow input, and on misses."""

from collections.abc import Iterator, Mapping
from math import ceil
from typing import Any

NOTABLE_WAIT = 0.2  # of a step
MAX_WAIT = 0.99
NOTABLE_MISSES = 0.01  # of an evaluation's rows


def input_advice(wait: float, cores: float | None) -> str:
    """Explain a `wait` for this share of a step. `cores` decode the data, if that is known."""
    wait = min(wait, MAX_WAIT)
    more = "More cores would keep up"
    if cores:
        more = f"About {ceil(cores / (1 - wait))} cores would keep up, in place of {cores:.0f}"
    return (
        f"A worker waits for its batch for {wait:.0%} of a step. {more}, unless the storage is "
        "what is slow: add them to the workers' nodes, or on other nodes with cluster.readers. "
        "With data.cache_dir, Parquet is decoded only once."
    )


def about_misses(metrics: Mapping[str, Any], rows: str) -> Iterator[str]:
    """Say what a retrieval model cannot find in some `rows`, however good it is, and the remedy."""
    if (share := metrics.get("target_seen_share") or 0) >= NOTABLE_MISSES:
        yield (
            f"In {share:.1%} of the {rows}, the item is among those already seen, and so counts "
            "as a miss. If items may come again, give the task `seen: none`."
        )
    if (share := metrics.get("target_unknown_share") or 0) >= NOTABLE_MISSES:
        yield (
            f"In {share:.1%} of the {rows}, the item is not in the catalogue, and so counts as a "
            "miss. The task's `items` may list items that training never saw."
        )
