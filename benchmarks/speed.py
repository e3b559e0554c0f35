"""Step time, memory and time to the first step on one worker: `shardline train` beside TorchRec.

python -m benchmarks.speed [--small] [--workload NAME] [--stock PATTERN] [key.path=value ...]
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from benchmarks import criteo_text
from benchmarks.comparison import Comparison, compare, variants_of
from benchmarks.workloads import SMALL, WORKLOADS
from trainer.runtime.memory_stats import keep_freed_memory

TEXT = "criteo-text"
HEADLINE = ("dcn", "dcn-65536", "dcn-host", "dcn-files", TEXT)
TEXT_ROWS = 2**23
TEXT_BATCH = 8192
COLUMNS = (
    *("Workload", "", "ms a step (range)", "samples/s", "Speed over stock's best"),
    *("Time over the limit", "GPU busy, ms", "Peak reserved, GB", "First step, s", "Last loss"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="on the CPU, with less of everything")
    parser.add_argument("--workload", action="append", choices=[*WORKLOADS, TEXT])
    parser.add_argument("--stock", action="append", help="some peers only, as in '*/bf16/eager'")
    parser.add_argument("--compiled", type=Path, help="a folder that keeps the compiler's cache")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    names = options.workload or HEADLINE
    overrides = ["wandb.mode=offline", *SMALL * options.small, *options.overrides]
    workloads = {
        name: (WORKLOADS[name].small() if options.small else WORKLOADS[name]).changed(overrides)
        for name in names
        if name != TEXT
    }
    peers = {name: variants_of(x, options.stock or ["*"]) for name, x in workloads.items()}
    for name, workload in workloads.items():
        if not peers[name] and (known := variants_of(workload, ["*"])):
            parser.error(f"--stock matches none of {name}'s peers: {', '.join(map(str, known))}")

    keep_freed_memory()  # the peer gets what our workers do
    if options.small:  # the peer's threads spin between operations, so those of our workers do too
        os.environ.setdefault("OMP_WAIT_POLICY", "ACTIVE")
    found = {}
    notes = []
    with tempfile.TemporaryDirectory() as compiled:
        # The first run then has to compile, and the others show what its cache saves.
        cache = Path(options.compiled or compiled).absolute()
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(cache), TRITON_CACHE_DIR=f"{cache}/triton")
        for name in names:
            with tempfile.TemporaryDirectory() as scratch:
                if name == TEXT:
                    rows, batch = (size // 32**options.small for size in (TEXT_ROWS, TEXT_BATCH))
                    notes.append(criteo_text.first_pass(rows, batch, overrides, Path(scratch)))
                    print(notes[-1], file=sys.stderr)
                else:
                    found[name] = compare(workloads[name], peers[name], Path(scratch))

    on_gpu = torch.cuda.is_initialized()
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, {os.cpu_count()} cores.")
    if policy := os.environ.get("OMP_WAIT_POLICY"):
        print(f"OMP_WAIT_POLICY={policy}. By default, our threads sleep and the peer's spin.")
    print()
    print(*table(found), "", *notes, sep="\n")
    if astray := [f"{name}: {fault}" for name, x in found.items() for fault in x.astray()]:
        sys.exit("\n".join(astray))


def table(found: Mapping[str, Comparison]) -> Iterator[str]:
    yield _line(*COLUMNS)
    yield "|---" * len(COLUMNS) + "|"
    for name, compared in found.items():
        for side in (*compared.ours.values(), *compared.peers):
            ratio = compared.peers[0].step / side.step if compared.peers else None
            figures = ratio, side.step / compared.limit, side.gpu_busy, side.reserved_gb
            yield _line(
                f"`{name}`",
                side.name,
                f"{side.step:.2f} ({min(side.milliseconds):.2f} to {max(side.milliseconds):.2f})",
                f"{1000 * compared.batch_size / side.step:,.0f}",
                *("" if figure is None else f"{figure:.2f}" for figure in figures),
                "" if side.first_step is None else f"{side.first_step:.1f}",
                f"{side.losses[-1]:.4f}",
            )
    yield ""
    yield from (f"{name}: {note}" for name, compared in found.items() for note in compared.notes)
    if {"dcn", "dcn-files"} <= found.keys():
        share = found["dcn"].ours["sync"].step / found["dcn-files"].ours["sync"].step
        yield f"From Parquet, dcn trains at {share:.0%} of its rate from memory."


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
