"""Samples a second from files: training and scoring, beside their limits and stock TorchRec."""

import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from statistics import mean

from benchmarks.data.files import pyarrow_rate, write_files
from benchmarks.harness import cli, command
from benchmarks.harness.batches import splits_of, training_loader
from benchmarks.harness.measurement import Measurement, losses_agree
from benchmarks.harness.report import Row, print_table
from benchmarks.speed.comparison import compiler_cache, measure_shardline, print_machine, write_data
from benchmarks.speed.first_pass import first_pass
from benchmarks.stock import pipelines as stock
from benchmarks.stock.loader import batches_from
from benchmarks.stock.variants import Variant, matching, variants_of
from benchmarks.workloads import (
    FROM_FILES,
    SMALL_BATCH_DIVISOR,
    SMALL_SETTINGS,
    WORKLOADS,
    Workload,
    device_for,
)
from trainer.data.splits import Splits
from trainer.runtime.memory_stats import keep_freed_memory

TEXT = "criteo-text"
TEXT_ROWS = 2**23
TEXT_BATCH = 8192
DEFAULT_WORKLOADS = ("dcn-files", "everyday-files", "everyday-text-files", TEXT)
PARTS = ("pyarrow", "loader", "training", "predict", "peer", "memory")
DEFAULT_PEER = "sparse_dist/bf16/eager"  # its loader bounds it, so compiling would only take time
PEER_WINDOWS = 4  # which together have as many steps as one of Shardline's
LOADER_SECONDS = 3  # of warm-up, and then as many that are timed

Part = Callable[[], str]  # measures one thing, and describes the result


class FileSides:
    """The sides of one workload. They share the files that `write` makes."""

    def __init__(self, workload: Workload, scratch: Path) -> None:
        self._workload = workload
        self._scratch = scratch
        self._config = workload.config()
        self._batch_size = self._config.train.batch_size
        self._rows = workload.batches * self._batch_size
        self._data = scratch / "data"
        self._run = scratch / "run"
        self._paths: list[Path] = []
        self._trained: Measurement | None = None

    def write(self) -> str:
        self._data.mkdir()
        self._paths = write_files(self._config, self._rows, self._data, self._workload.text_ids)
        size = sum(path.stat().st_size for path in self._paths)
        return f"{len(self._paths)} files, with {self._rows:,} rows in {size / 1e9:.1f} GB"

    def pyarrow(self) -> str:
        return f"{pyarrow_rate(self._paths):,.0f}"

    def loader(self) -> str:
        batches = training_loader(self._splits, device_for(self._config)).batches()
        next(batches)

        def samples_in(seconds: float) -> int:
            end = time.perf_counter() + seconds
            timely = takewhile(lambda _: time.perf_counter() < end, batches)
            return self._batch_size * (1 + sum(1 for _ in timely))

        samples_in(LOADER_SECONDS)
        began = time.perf_counter()
        cpu = time.process_time()
        samples = samples_in(LOADER_SECONDS)
        seconds = time.perf_counter() - began
        return f"{samples / seconds:,.0f}, on {(time.process_time() - cpu) / seconds:.1f} cores"

    def training(self) -> str:
        workload = self._workload
        cache = [f"data.cache_dir={self._scratch}/cache"] * workload.is_cached
        self._trained = measure_shardline(workload.with_settings(cache), self._data, self._run)
        lines = command.metrics(self._run, "loss")[workload.timed_windows]
        wait = mean(line["time/data_wait_ms"] / line["time/step_ms"] for line in lines)
        return (
            f"{_rate(self._trained, workload)}; {wait:.0%} of a step waits for data; the first "
            f"step after {self._trained.first_step_seconds:.1f} s"
        )

    def predict(self) -> str:
        """Time `shardline predict` on the model of `training`, from when that is loaded."""
        output = self._scratch / "scores.parquet"
        flags = [f"--data={self._data}", f"--output={output}"]
        flags.append(f"--device={device_for(self._config).type}")
        began = time.perf_counter()
        said_at = {}  # by a line's first word
        with subprocess.Popen(
            [*command.SHARDLINE, "predict", self._run, *flags],
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
        ) as process:
            for line in map(bytes.decode, process.stdout or ()):
                said_at[line.partition(" ")[0]] = time.perf_counter() - began
                sys.stderr.write(line)
        command.wait(process)
        seconds = said_at["Wrote"] - said_at["Plan:"]
        return f"{self._rows / seconds:,.0f} for {seconds:.1f} s, after {said_at['Plan:']:.1f} s"

    def peer(self, variant: Variant) -> str:
        """Train stock TorchRec for one of Shardline's windows, and compare their mean losses."""
        window = self._workload.window
        short = replace(
            self._workload, steps=window, window=window // PEER_WINDOWS, warm_up=1, drain=0
        )
        device = device_for(self._config)
        with stock.lone_group(device):
            on_gpu = device.type == "cuda"
            stream = batches_from(self._config, self._paths, self._splits.scaling, on_gpu)
            measured = stock.measure(self._config, variant, stream, short, device)
            del stream  # which ends its processes
            stock.clear(device)
        loss = mean(measured.losses)
        result = f"{_rate(measured, short)}; loss {loss:.4f}"
        if not self._trained:
            return result
        ours = self._trained.losses[0]
        verdict = "as" if losses_agree([ours], [loss]) else "UNLIKE"
        return f"{result}, {verdict} Shardline's {ours:.4f}"

    @cached_property
    def _splits(self) -> Splits:
        return splits_of(self._workload.reading(self._data).config(), self._scratch)


def main() -> None:
    parser = cli.new_parser(__doc__)
    cli.add_small(parser)
    cli.add_stock(parser, DEFAULT_PEER)
    parser.add_argument("--workload", action="append", choices=[*FROM_FILES, TEXT])
    parser.add_argument("--skip", action="append", choices=PARTS, default=[])
    parser.add_argument("--compiled", type=Path, help="a folder that keeps the compiler's cache")
    options = parser.parse_args()
    overrides = ["wandb.mode=offline", *SMALL_SETTINGS * options.small, *options.overrides]
    measured_in_memory = set()

    def sized(workload: Workload) -> Workload:
        return (workload.small() if options.small else workload).with_settings(overrides)

    def parts_of(name: str, scratch: Path) -> Iterator[tuple[str, Part]]:
        if name == TEXT:
            divisor = SMALL_BATCH_DIVISOR if options.small else 1
            sizes = TEXT_ROWS // divisor, TEXT_BATCH // divisor
            yield "training", partial(first_pass, *sizes, overrides, scratch)
            return
        workload = sized(FROM_FILES[name])
        sides = FileSides(workload, scratch)
        yield "files", sides.write
        if not workload.is_cached:
            yield "pyarrow alone", sides.pyarrow
            yield "loader alone", sides.loader
        yield "training", sides.training
        if workload.is_scored:
            yield "predict", sides.predict
        for variant in matching(variants_of(workload), options.stock or [DEFAULT_PEER]):
            yield f"peer {variant}", partial(sides.peer, variant)
        if (base := name.partition("-")[0]) not in measured_in_memory:
            measured_in_memory.add(base)
            yield "memory", partial(_from_memory, sized(WORKLOADS[base]), scratch / "memory")

    keep_freed_memory()  # the loader and the peer get the allocator settings of a worker
    rows = []
    with compiler_cache(options.compiled):
        for name in options.workload or DEFAULT_WORKLOADS:
            with tempfile.TemporaryDirectory() as scratch:
                for side, part in parts_of(name, Path(scratch)):
                    if side.partition(" ")[0] not in options.skip:
                        rows.append(attempt(name, side, part))
    print()
    print_machine()
    print_table(rows)
    _exit_if_failed(rows)


def attempt(name: str, side: str, part: Part) -> Row:
    """Measure one part, and print its row at once. A failure is a result too."""
    began = time.perf_counter()
    try:
        result = part()
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        result = f"FAILED: {error!r:.100}"
    row = {
        "Workload": f"`{name}`",
        "Side": side,
        "Samples a second": result,
        "Took, s": f"{time.perf_counter() - began:.0f}",
    }
    print(" | ".join(row.values()), flush=True)
    return row


def _exit_if_failed(rows: Sequence[Row]) -> None:
    if failed := [row for row in rows if row["Samples a second"].startswith("FAILED")]:
        sys.exit(f"{len(failed)} of {len(rows)} parts failed.")


def _from_memory(workload: Workload, scratch: Path) -> str:
    write_data(workload, scratch / "data")
    return _rate(measure_shardline(workload, scratch / "data", scratch / "run"), workload)


def _rate(measured: Measurement, workload: Workload) -> str:
    """Return the mean rate of all timed windows, so that a loader's stalls count."""
    step_seconds = mean(measured.window_step_ms) / 1000
    seconds = step_seconds * workload.window * len(measured.window_step_ms)
    return f"{workload.config().train.batch_size / step_seconds:,.0f} for {seconds:.1f} s"


if __name__ == "__main__":
    main()
