"""Step time, memory and time to the first step on one worker, beside stock TorchRec."""

import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks.harness import cli
from benchmarks.harness.measurement import Measurement
from benchmarks.harness.report import Row, median_and_range, optional, print_table
from benchmarks.speed.comparison import Comparison, compare, compiler_cache, print_machine
from benchmarks.stock.variants import matching, variants_of
from benchmarks.workloads import SMALL_SETTINGS, WORKLOADS
from trainer.runtime.memory_stats import keep_freed_memory

DEFAULT_WORKLOADS = ("dcn", "dcn-65536", "dcn-host", "everyday")


def main() -> None:
    parser = cli.new_parser(__doc__)
    cli.add_small(parser)
    cli.add_stock(parser)
    parser.add_argument("--workload", action="append", choices=list(WORKLOADS))
    parser.add_argument("--compiled", type=Path, help="a folder that keeps the compiler's cache")
    options = parser.parse_args()
    names = options.workload or DEFAULT_WORKLOADS
    small_settings = SMALL_SETTINGS if options.small else ()
    overrides = ["wandb.mode=offline", *small_settings, *options.overrides]

    workloads = {}
    peers = {}
    for name in names:
        workload = WORKLOADS[name].small() if options.small else WORKLOADS[name]
        workloads[name] = workload.with_settings(overrides)
        known = variants_of(workloads[name])
        peers[name] = matching(known, options.stock or ["*"])
        if known and not peers[name]:
            parser.error(f"--stock matches none of {name}'s peers: {', '.join(map(str, known))}")

    keep_freed_memory()  # the peer gets the same allocator settings as Shardline's workers
    comparisons = {}
    with compiler_cache(options.compiled):
        for name in names:
            with tempfile.TemporaryDirectory() as scratch:
                comparisons[name] = compare(workloads[name], peers[name], Path(scratch))

    print_machine()
    print_table(table(comparisons), notes(comparisons))
    mismatches = [
        f"{name}: {mismatch}"
        for name, comparison in comparisons.items()
        for mismatch in comparison.loss_mismatches()
    ]
    if mismatches:
        sys.exit("\n".join(mismatches))


def table(comparisons: Mapping[str, Comparison]) -> list[Row]:
    """Return a row for each side of each workload."""
    return [
        _row(name, comparison, side)
        for name, comparison in comparisons.items()
        for side in (*comparison.ours.values(), *comparison.peers)
    ]


def notes(comparisons: Mapping[str, Comparison]) -> Iterator[str]:
    for name, comparison in comparisons.items():
        yield from (f"{name}: {note}" for note in comparison.notes)


def _row(name: str, comparison: Comparison, side: Measurement) -> Row:
    speedup = comparison.peers[0].step_ms / side.step_ms if comparison.peers else None
    return {
        "Workload": f"`{name}`",
        "Side": side.name,
        "ms a step (range)": median_and_range(side.window_step_ms, ".2f"),
        "samples/s": f"{1000 * comparison.batch_size / side.step_ms:,.0f}",
        "Speed over stock's best": optional(speedup, ".2f"),
        "Time over the limit": f"{side.step_ms / comparison.limit_ms:.2f}",
        "GPU busy, ms": optional(side.gpu_busy_ms, ".2f"),
        "Peak reserved, GB": optional(side.reserved_gb, ".2f"),
        "First step, s": optional(side.first_step_seconds, ".1f"),
        "Last loss": f"{side.losses[-1]:.4f}",
    }


if __name__ == "__main__":
    main()
