"""What checkpoints cost dcn on one worker, beside `torch.distributed.checkpoint`."""

import tempfile
from pathlib import Path

from benchmarks.checkpoints import peer
from benchmarks.checkpoints.lone_trainer import LoneTrainer
from benchmarks.checkpoints.runs import FILE_BATCHES, Runs
from benchmarks.harness import cli
from benchmarks.harness.report import print_figures
from launch.config.loader import load_config

PARTS = ("pauses", "stock", "lost", "tracking")


def main() -> None:
    parser = cli.new_parser(__doc__)
    parser.add_argument("--recipe", default="mlperf_dcn_v2")
    parser.add_argument("--part", action="append", choices=PARTS, help="by default all")
    parser.add_argument("--data", type=Path, help="keeps the 10 GB of batches, off the timed disk")
    options = parser.parse_args()
    parts = options.part or PARTS
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        runs = Runs(options.recipe, options.overrides, options.data or scratch, scratch)
        if "pauses" in parts:
            runs.measure_pauses().print()
        if "stock" in parts:
            peer.measure(runs.config_over(FILE_BATCHES), scratch).print()
        if {"lost", "tracking"} & set(parts):  # last, as this process then holds the tables
            trainer = LoneTrainer(load_config(options.recipe, options.overrides), scratch)
            if "lost" in parts:
                trainer.measure_lost_time().print()
            if "tracking" in parts:
                print_figures(trainer.measure_dirty_tracking())


if __name__ == "__main__":
    main()
