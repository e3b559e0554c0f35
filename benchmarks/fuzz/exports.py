"""Damaged exports through `shardline.load`, and publishing folders through a server's reader."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random

import pyarrow as pa

import shardline
from benchmarks.fuzz.cases import Case
from benchmarks.fuzz.files import Files, damage, read_files, write_files
from benchmarks.fuzz.models import EXPORTS, RUNS, StoredModel, judge, results
from trainer.core.errors import UserError
from trainer.export.tables import Precision
from trainer.publishing.index import INDEX
from trainer.publishing.subscriber import ModelSource
from trainer.serving.export import Export
from trainer.serving.spec import SPEC

PUBLISHED = StoredModel("publishing/format1", "scores.parquet")
PRECISIONS: tuple[Precision, ...] = ("fp32", "int8", "fp16", "fp32")  # of each run's new export


@dataclass(frozen=True)
class _Good:
    """A sound folder, how to get results from a copy of it, and what those are."""

    name: str
    files: Files
    read: Callable[[], str]
    expected: str
    has_checksums: bool


class Target:
    """New exports of the `runs`, those of earlier releases, and a publishing folder."""

    def __init__(self, scratch: Path, runs: Sequence[StoredModel] = RUNS) -> None:
        self._copy = scratch / "model"
        new = [
            self._good(run, run.exported(scratch, precision), _load, has_checksums=True)
            for run, precision in zip(runs, PRECISIONS, strict=False)
        ]
        old = [
            self._good(model, model.folder / "export", _load, has_checksums=False)
            for model in (*runs, *EXPORTS)
        ]
        published = self._good(PUBLISHED, PUBLISHED.folder / "model", _follow, has_checksums=True)
        self._kinds = [new, new, old, [published]]

    def case(self, random: Random) -> Case:
        good = random.choice(random.choice(self._kinds))
        damaged = damage(random, good.files, INDEX if INDEX in good.files else SPEC)

        def run() -> str:
            write_files(damaged.files, self._copy)
            return judge(damaged, good.read, good.expected, good.has_checksums)

        return Case(f"{good.name}, {damaged.description}", run)

    def _good(
        self,
        model: StoredModel,
        folder: Path,
        reader: Callable[[Path, pa.Table], str],
        has_checksums: bool,
    ) -> _Good:
        files = read_files(folder)
        write_files(files, self._copy)
        read = partial(reader, self._copy, model.rows)
        return _Good(f"{model.name} as {folder.name}", files, read, read(), has_checksums)


def _load(folder: Path, rows: pa.Table) -> str:
    export = shardline.load(folder, device="cpu")
    assert isinstance(export, Export)
    export.warm_up()
    return results(export, rows, export.is_retrieval)


def _follow(folder: Path, rows: pa.Table) -> str:
    """Return the newest version's results. The problem that a server would log is its refusal."""
    with closing(ModelSource(str(folder))) as source:
        source.refresh()
        served = source.current and results(source.current.export, rows, retrieves=False)
        if source.problem:
            raise UserError(source.problem)
        return served or "no version yet"
