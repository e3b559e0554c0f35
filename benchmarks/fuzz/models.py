"""The good input that the fuzzers start from, and how they judge a damaged copy of it.

It is what the tests keep of each stored format, so a case has the same bytes on any machine.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks.fuzz.cases import OTHER_MODEL, REFUSED, RIGHT, ROOT, WrongOutcomeError
from benchmarks.fuzz.files import Damage
from trainer.checkpoint.reader import CheckpointReader
from trainer.core.errors import RunError, UserError
from trainer.export.export import write_export
from trainer.export.tables import Precision

STORED = ROOT / "tests/trainer"
ROWS = 48  # that are scored


@dataclass(frozen=True)
class StoredModel:
    """A folder with an `export`, and rows to score. A run's also has `checkpoints`."""

    name: str
    data: str

    @property
    def folder(self) -> Path:
        return STORED / self.name

    @cached_property
    def rows(self) -> pa.Table:
        read = csv.read_csv if self.data.endswith(".csv") else pq.read_table
        return read(self.folder / self.data)[:ROWS]

    def exported(self, scratch: Path, precision: Precision = "fp32") -> Path:
        """Return a run's export as it is written today, which a lost child may have left."""
        folder = scratch / f"{self.folder.name}-{precision}"
        if not folder.exists():
            folder.mkdir()
            write_export(CheckpointReader.open(str(self.folder)), folder, precision, {}, 2**30)
        return folder


RUNS = (
    StoredModel("checkpoint/format1", "clicks.csv"),
    StoredModel("checkpoint/format2", "clicks.csv"),
    StoredModel("checkpoint/format2_tasks", "ratings.csv"),
    StoredModel("checkpoint/format2_retrieval", "valid.parquet"),
)
# These have vectors, weights and padding. Like the runs' own exports, they have no checksums.
EXPORTS = (
    StoredModel("export/format2", "rows.parquet"),
    StoredModel("export/format2_retrieval", "rows.parquet"),
)


def results(model: Any, rows: Any, retrieves: bool) -> str:
    """Return a model's scores or best items, as text in which NaN equals itself."""
    return str((model.recommend(rows) if retrieves else model.predict(rows)).to_pydict())


def judge(damage: Damage, read: Callable[[], str], expected: str, has_checksums: bool) -> str:
    """Return the verdict on reading a damaged folder, whose sound copy gives `expected`.

    Where checksums fit or are absent, a well-formed file is simply another model's. And where two
    files disagree, a refusal may then blame either, or the data that no longer suits the model.
    """
    is_evident = has_checksums and not damage.is_resealed
    try:
        found = read()
    except (UserError, RunError) as refusal:
        if is_evident and damage.file not in str(refusal):
            raise WrongOutcomeError(f"the refusal does not name the file\n{refusal}") from None
        return REFUSED
    if found == expected:
        return RIGHT
    if is_evident or damage.is_malformed:
        kind = "damaged" if is_evident else "malformed"
        raise WrongOutcomeError(f"a {kind} {Path(damage.file).suffix} file gives other results")
    return OTHER_MODEL
