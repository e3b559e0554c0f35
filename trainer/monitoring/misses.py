"""Words what a retrieval model cannot find, however good it is, for the terminal and the report."""

from collections.abc import Iterator, Mapping
from typing import Any

NOTABLE_SHARE = 0.01


def about_misses(metrics: Mapping[str, Any], rows: str) -> Iterator[str]:
    """Yield a sentence and a remedy for each notable share of the `rows` that must be misses."""
    if (share := metrics.get("target_seen_share") or 0) >= NOTABLE_SHARE:
        yield (
            f"In {share:.1%} of the {rows}, the item is among those already seen, and so counts "
            "as a miss. If items may come again, give the task `seen: none`."
        )
    if (share := metrics.get("target_unknown_share") or 0) >= NOTABLE_SHARE:
        yield (
            f"In {share:.1%} of the {rows}, the item is not in the catalogue, and so counts as a "
            "miss. The task's `items` may list items that training never saw."
        )
