"""What an export with fp32, fp16 or int8 tables changes of a run's test AUC, on real data."""

import tempfile
from pathlib import Path
from statistics import mean

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks.harness import command
from benchmarks.harness.report import Row, print_table
from benchmarks.quality import runs
from trainer.checkpoint.reader import CheckpointReader
from trainer.data.sources.text.csv_dialect import CRITEO_COLUMNS
from trainer.export.export import write_export
from trainer.export.tables import Precision
from trainer.runtime.memory_stats import node_ram
from trainer.serving.export import Export
from trainer.tasks.metrics import EVALUATION_SCORES, AucState

PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16", "int8")


def main() -> None:
    options = runs.new_parser(__doc__, seeds=3).parse_args()
    recipes = runs.DATA_FILES
    print_table([_measure(r, options.data, options.seeds, options.overrides) for r in recipes])


def _measure(recipe: str, data: Path, seeds: int, overrides: list[str]) -> Row:
    """Train with each seed, and give each precision's least and greatest change of the AUC."""
    test_rows = read_as_typed(runs.data_file(recipe, data, "test"))
    settings = [*runs.data_settings(recipe, data), "wandb.mode=disabled", *overrides]
    run_aucs = []
    changes: dict[Precision, list[float]] = {precision: [] for precision in PRECISIONS}
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch)
            lines = command.train(recipe, run, [*settings, f"run.seed={seed}"])
            run_aucs.append(lines[-1]["test/auc"])
            for precision in PRECISIONS:
                auc = _auc(exported_scores(run, test_rows, precision), test_rows)
                changes[precision].append(auc - run_aucs[-1])
    row = {"Recipe": f"`{recipe}`", "The run's test AUC": f"{mean(run_aucs):.4f}"}
    for precision, by_seed in changes.items():
        row[precision] = f"{min(by_seed):+.6f} to {max(by_seed):+.6f}"
    return row


def read_as_typed(path: Path) -> pa.Table:
    """Read Parquet, or Criteo's text with its ids left as text."""
    if path.suffix == ".parquet":
        return pq.read_table(path)
    types = {name: pa.string() if name[0] == "C" else pa.int64() for name in CRITEO_COLUMNS}
    names = csv.ReadOptions(column_names=CRITEO_COLUMNS)
    tabs = csv.ParseOptions(delimiter="\t")
    return csv.read_csv(path, names, tabs, csv.ConvertOptions(column_types=types))


def exported_scores(run: Path, rows: pa.Table, precision: Precision) -> np.ndarray:
    """Export the run, and return the export's own scores [rows] for the first label."""
    with tempfile.TemporaryDirectory() as folder:
        write_export(CheckpointReader.open(str(run)), Path(folder), precision, {}, node_ram() // 2)
        return Export.open(folder).score(rows)[:, 0]


def _auc(scores: np.ndarray, rows: pa.Table) -> float:
    logits = np.log(scores / (1 - scores)).astype(np.float32)
    auc = AucState.of(logits, rows["label"].to_numpy(), EVALUATION_SCORES).metrics()["auc"]
    assert auc is not None
    return auc


if __name__ == "__main__":
    main()
