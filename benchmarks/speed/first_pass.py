"""Times the first pass of `shardline train` over Criteo text: its conversion, then its training."""

from pathlib import Path

import numpy as np

from benchmarks.data import criteo_text
from benchmarks.harness import command
from trainer.data.sources.text.parts import byte_ranges


def first_pass(rows: int, batch_size: int, overrides: list[str], scratch: Path) -> str:
    """Return the rows a second in all, and those of each of the two phases."""
    cache = scratch / "cache"
    folder = scratch / "run"
    text = criteo_text.write_text(scratch, rows)
    settings = [
        f"data.train={text}",
        "data.valid=null",
        "data.test=null",
        f"data.cache_dir={cache}",
        f"train.batch_size={batch_size}",
        "cluster.workers=1",
    ]
    process = command.start(criteo_text.RECIPE, folder, [*settings, *overrides])
    # The conversion makes the cache's folder first, and its last file is there when it ends.
    parts = len(byte_ranges(text.stat().st_size))
    began, ended = command.wait(
        process, cache.exists, lambda: len([*cache.glob("*.arrow")]) == parts
    )
    converting_seconds = ended - began
    lines = command.metrics(folder, "loss")
    samples = np.diff([0, *(line["samples"] for line in lines)])
    training_seconds = float(sum(samples / [line["samples_per_second"] for line in lines]))
    return (
        f"{rows / (converting_seconds + training_seconds):,.0f} in the first pass: converted at "
        f"{rows / converting_seconds:,.0f}, and then trained on at {rows / training_seconds:,.0f}"
    )
