"""What narrow tables cost an export of test AUC, on real data.

python -m benchmarks.export [--data FOLDER] [--seeds N] [key.path=value ...]
"""

import tempfile
from pathlib import Path
from statistics import mean

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks import command
from benchmarks.quality import RECIPES, data_files, parse_options
from trainer.checkpoint.reader import CheckpointReader
from trainer.data.sources.csv_dialect import CRITEO_COLUMNS
from trainer.export.export import write_export
from trainer.export.score import Export
from trainer.export.tables import Precision
from trainer.runtime.memory_stats import node_ram
from trainer.tasks.metrics import EVALUATION_SCORES, AucState

PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16", "int8")


def main() -> None:
    options = parse_options(__doc__, seeds=3)
    lines = []
    for recipe, files in RECIPES.items():
        rows = read_as_typed(options.data / files.format("test"))
        aucs = []
        settings = [*data_files(recipe, options.data), "wandb.mode=disabled", *options.overrides]
        for seed in range(options.seeds):
            with tempfile.TemporaryDirectory() as scratch:
                own = command.train(recipe, run := Path(scratch), [*settings, f"run.seed={seed}"])
                exported = (_auc(exported_scores(run, rows, form), rows) for form in PRECISIONS)
                aucs.append([own[-1]["test/auc"], *exported])
        changes = (np.array(aucs)[:, 1:] - np.array(aucs)[:, :1]).T
        cells = [f"{each.min():+.6f} to {each.max():+.6f}" for each in changes]
        lines.append(f"| `{recipe}` | {mean(own for own, *_ in aucs):.4f} | {' | '.join(cells)} |")
    print(f"| Recipe | The run's test AUC | {' | '.join(PRECISIONS)} |", "|---" * 5 + "|", sep="\n")
    print(*lines, sep="\n")


def read_as_typed(path: Path) -> pa.Table:
    """Read Parquet, or Criteo's text with its ids left as text."""
    if path.suffix == ".parquet":
        return pq.read_table(path)
    types = {name: pa.string() if name[0] == "C" else pa.int64() for name in CRITEO_COLUMNS}
    names = csv.ReadOptions(column_names=CRITEO_COLUMNS)
    tabs = csv.ParseOptions(delimiter="\t")
    return csv.read_csv(path, names, tabs, csv.ConvertOptions(column_types=types))


def exported_scores(run: Path, rows: pa.Table, precision: Precision) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        write_export(CheckpointReader.open(str(run)), Path(folder), precision, {}, node_ram() // 2)
        return Export(folder).score(rows)[:, 0]


def _auc(scores: np.ndarray, rows: pa.Table) -> float:
    logits = np.log(scores / (1 - scores)).astype(np.float32)
    auc = AucState.of(logits, rows["label"].to_numpy(), EVALUATION_SCORES).metrics()["auc"]
    assert auc is not None
    return auc


if __name__ == "__main__":
    main()
