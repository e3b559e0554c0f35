"""Tells when the workers wait for their data, and how many cores would keep up with them."""

from math import ceil

NOTABLE_WAIT = 0.2  # of a step
MAX_WAIT = 0.99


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
