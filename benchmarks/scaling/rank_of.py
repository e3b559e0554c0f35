"""The step of the busiest rank of a plan for many H100s, alone on one GPU, beside its prediction.

Only the transport is replaced. The rank gets the ids that all workers' different batches would send
it, and every kernel runs. The time on the wire is the cost model's.
"""

import gc
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import torch

from benchmarks.harness import cli
from benchmarks.harness.report import Row, median_and_range, print_table, progress
from benchmarks.scaling.lone_rank import LoneRank, Timed
from benchmarks.scaling.traffic import describe_shardings
from benchmarks.workloads import SMALL_SETTINGS, WORKLOADS
from trainer.pipeline.replay import CYCLE
from trainer.planner.costs.step_time import StepTime
from trainer.runtime.memory_stats import keep_freed_memory, synchronize_and_release

NAMES = ("dcn", "everyday", "din")
WORKERS = (1, 8, 64, 512)
WINDOW = 96  # steps; capturing must end within the first
SMALL_WINDOW = 2
SHOWN_KERNELS = 20
NAME_LENGTH = 100


def main() -> None:
    parser = cli.new_parser(f"{__doc__} train.batch_size is that of one worker.")
    cli.add_small(parser)
    parser.add_argument("--workload", action="append", choices=NAMES, help="by default all")
    parser.add_argument("--workers", action="append", type=int, help=f"by default {WORKERS}")
    parser.add_argument("--batches", type=int, default=2, help="global ones, which repeat")
    parser.add_argument("--profile", action="store_true", help="list the slowest kernels too")
    options = parser.parse_args()
    if options.batches < 1 or CYCLE % options.batches:
        parser.error(f"--batches must divide {CYCLE}, the ticks that the graphs repeat")
    if min(options.workers or WORKERS) < 1:
        parser.error("--workers must be at least 1")

    keep_freed_memory()
    on_gpu = torch.cuda.is_available() and not options.small
    hardware = f"Measured on {torch.cuda.get_device_name() if on_gpu else 'a CPU'}."
    window = SMALL_WINDOW if options.small else WINDOW
    rows = []
    failures: list[str] = []
    for name in options.workload or NAMES:
        workload = WORKLOADS[name]
        if options.small:
            workload = workload.small().with_settings(SMALL_SETTINGS)
        workload = workload.with_settings(options.overrides)
        with _surviving(name, failures), tempfile.TemporaryDirectory() as scratch:
            rank = LoneRank(workload, options.batches, window, scratch)
            for workers in options.workers or WORKERS:
                with _surviving(f"{name} on {workers}", failures):
                    rows.append(measure(name, rank, workers, options.profile))
                gc.collect()  # the last trainer's tables
                synchronize_and_release(rank.device)
    print_table(rows, [hardware])
    if failures:
        sys.exit(f"These failed: {', '.join(failures)}.")


def measure(name: str, rank: LoneRank, workers: int, with_kernels: bool) -> Row:
    """Time one case. Its row also goes to standard error, in case a later one ends the process."""
    began = time.perf_counter()
    planned = rank.plan(workers)
    timed = rank.time(planned, with_kernels)
    row = {
        "Workload": f"`{name}`",
        "Workers": str(workers),
        "Tables": describe_shardings(planned.plan),
        "Rank": str(planned.rank),
        "Its step, ms (range)": median_and_range(timed.window_step_ms, ".2f"),
    }
    if rank.device.type == "cuda":  # the cost model says nothing of a CPU's step
        row |= comparison(planned.step, median(timed.window_step_ms))
    progress(f"{' | '.join(row.values())} (in {time.perf_counter() - began:.0f} s)")
    if with_kernels:
        print(f"{name}, rank {planned.rank} of {workers}:\n")
        print_table(_kernel_rows(timed))
    return row


def comparison(predicted: StepTime, step_ms: float) -> Row:
    """Return the cells that set a measured step beside the cost model's."""
    gpu_ms = 1000 * predicted.gpu
    wire_ms = 1000 * predicted.exchanges
    return {
        "Predicted, ms": f"{gpu_ms:.2f} ({gpu_ms / step_ms - 1:+.0%})",
        "Of that, tables, ms": f"{1000 * predicted.tables:.2f}",
        "Unhidden wire, ms": f"{wire_ms:.2f}",
        "Projected step, ms": f"{step_ms + wire_ms:.2f}",
    }


@contextmanager
def _surviving(case: str, failures: list[str]) -> Iterator[None]:
    """Print an error and note the case as failed, so that the others still run."""
    try:
        yield
    except Exception:
        progress(f"{case} failed: {traceback.format_exc()}")
        failures.append(case)


def _kernel_rows(timed: Timed) -> list[Row]:
    slowest = timed.kernel_ms.most_common(SHOWN_KERNELS)
    named = [("All, some of which overlap", timed.kernel_ms.total()), *slowest]
    return [{"ms a step": f"{ms:.3f}", "Kernel": name[:NAME_LENGTH]} for name, ms in named]


if __name__ == "__main__":
    main()
