"""The models and requests whose latency is timed, and their exports.

Speed does not depend on what a model has learnt, so the exports are written without training: the
dense model has its initial weights, and the tables have random rows.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from benchmarks.workloads import LARGEST_TABLES, Workload
from launch.config.loader import load_config
from trainer.checkpoint.manifest import Manifest
from trainer.checkpoint.reader import CheckpointReader
from trainer.checkpoint.tensor_file import FileLayout
from trainer.config import Config
from trainer.data.batch import Batch
from trainer.data.records.collation import Collator
from trainer.data.records.records import Records
from trainer.data.synthetic import drawn_groups
from trainer.data.transforms.normalize import Scaling
from trainer.export.export import MODEL
from trainer.export.model import DenseProgram
from trainer.export.spec import input_spec
from trainer.export.tables import CHUNK_VALUES
from trainer.inference.inputs.frames import Frame
from trainer.inference.inputs.reading import for_prediction
from trainer.io.folder import Folder
from trainer.models.build import build_model
from trainer.ops.initializer import initial_rows
from trainer.planner.inference import SMALL_TABLE_BYTES
from trainer.serving.spec import SPEC

CANDIDATES = 200
REQUESTS = 16  # different ones, which are sent in turn
STORED_ROWS = 100_000  # of a large table, beside the rows that the requests read
SCALE = 0.5  # of the rows' values
GENRES = [
    "Action",
    "Adventure",
    "Animation",
    "Comedy",
    "Crime",
    "Drama",
    "Fantasy",
    "Horror",
    "Romance",
    "Sci-Fi",
    "War",
]

Request = dict[str, Any]


class _Untrained(CheckpointReader):
    def model(self) -> nn.Module:
        return build_model(self.config.model_spec).eval().requires_grad_(False)


@dataclass(frozen=True)
class Case:
    """A model, and some requests for it. The features named in `lists` come as lists."""

    name: str
    config: Config
    requests: list[Request]
    lists: list[str]

    @cached_property
    def saved(self) -> CheckpointReader:
        columns = len(self.config.data.dense)
        is_scaled = self.config.data.dense_transform == "standard"
        scaling = Scaling([2.0] * columns, [1.0] * columns) if is_scaled else None
        signs = {name: "-" for name, x in self.config.features.items() if x.list_separator}
        known: dict[str, Any] = {"scaling": scaling, "lists": self.lists, "signs_in_ids": signs}
        return _Untrained(Folder(""), Manifest.model_construct(**known), self.config)

    @cached_property
    def batches(self) -> list[Batch]:
        """The requests as training's batches, in which the user's side is repeated."""
        encoder = for_prediction(self.saved).packing()
        collate = Collator(encoder.layout, self.saved.manifest.scaling, pinned=False)
        samples = (next(Frame.of(x, encoder, ()).samples(encoder)) for x in self.requests)
        return [collate(Records.of(x.column(0)), [len(x)], 1)[0] for x in samples]

    def read_rows(self, table: str) -> Tensor:
        """Return the rows of a table that the requests read, in rising order."""
        features = [n for n, x in enumerate(self.config.features.values()) if x.table == table]
        ids = [batch.bags(n)[1] for batch in self.batches for n in features]
        return torch.from_numpy(np.unique(np.concatenate(ids)).astype(np.int64))

    def values(self, table: str, rows: Tensor) -> Tensor:
        """Return the embeddings [rows, dim] that stand for trained ones."""
        columns = range(self.config.tables[table].dim)
        return torch.cat([initial_rows(1, table, SCALE, x, columns) for x in rows.split(4096)])

    def export(self, folder: Path, hollow: bool = False) -> Path:
        """Write an export. A large table has only some rows, as after training on a sample.

        If it is `hollow`, every table is whole, in sparse files that hold no data but their header.
        """
        (folder / "tables").mkdir(parents=True)
        tables = {}
        for name, table in self.config.tables.items():
            assert table.rows
            whole = hollow or 4 * table.rows * table.dim <= SMALL_TABLE_BYTES
            tables[name] = table.model_dump(include={"rows", "dim", "ids", "precision"}) | {
                "whole": whole,
                "files": self._write_table(folder, name, whole, hollow),
                "initial": {"key": "0x0", "scale": table.init_scale, "precision": "fp32"},
            }
        model = {"file": MODEL} | DenseProgram(self.config).write(self.saved, folder / MODEL)
        spec = input_spec(self.saved) | {"model": model, "tables": tables}
        (folder / SPEC).write_text(json.dumps(spec))
        return folder

    def _write_table(self, folder: Path, name: str, whole: bool, hollow: bool) -> list[str]:
        table = self.config.tables[name]
        assert table.rows
        rows = torch.arange(table.rows, device="meta" if hollow else "cpu")
        if not whole:
            others = np.random.default_rng(0).integers(table.rows, size=STORED_ROWS)
            rows = torch.from_numpy(np.union1d(self.read_rows(name), others))
        files: list[str] = []
        for part in rows.split(CHUNK_VALUES // table.dim):
            files.append(f"tables/{name}-{len(files):05}.safetensors")
            like = {"weights": torch.empty(len(part), table.dim, device="meta")}
            layout = FileLayout(like if whole else like | {"ids": part})
            memory = torch.empty(layout.bytes, dtype=torch.uint8)
            views = layout.place(memory)
            if not hollow:
                views["weights"].copy_(self.values(name, part))
            if not whole:
                views["ids"].copy_(part)
            with (folder / files[-1]).open("wb") as file:
                file.write(memory[: layout.bytes - hollow * views["weights"].nbytes].numpy().data)
                file.truncate(layout.bytes)
        return files


def movies(name: str, recipe: str, history: int = 20, joined: bool = False) -> Case:
    """Return a MovieTweetings recipe, with requests of Python's lists, as parsed JSON has them.

    A user has seen `history` movies. The genres are lists, or else are `joined` as text.
    """
    rng = np.random.default_rng(0)
    requests = []
    for _ in range(REQUESTS):
        genres = [rng.choice(GENRES, n).tolist() for n in rng.integers(1, 5, size=CANDIDATES)]
        requests.append(
            {
                "user_id": int(rng.integers(70_000)),
                "history": [rng.integers(10**7, size=history).tolist()],
                "n_prior": history,
                "prior_mean_rating": rng.uniform(5, 9),
                "movie_id": rng.integers(10**7, size=CANDIDATES).tolist(),
                "year": rng.integers(1950, 2020, size=CANDIDATES).tolist(),
                "genres": list(map("|".join, genres)) if joined else genres,
            }
        )
    return Case(name, load_config(recipe, []), requests, ["history"])


def dcn(small: bool, largest_rows: int | None = None) -> Case:
    """Return dcn, with requests of NumPy's arrays. Every candidate has its own 214 ids."""
    workload = Workload().small() if small else Workload()
    if largest_rows:
        workload = workload.with_settings(f"tables.{x}.rows={largest_rows}" for x in LARGEST_TABLES)
    config = workload.config()
    assert config.data.generate
    drawn = pa.Table.from_batches(drawn_groups(config.data, REQUESTS * CANDIDATES, [0]))
    columns = {name: np.array(drawn[name].to_pylist()) for name in config.features}
    columns |= {name: drawn[name].to_numpy() for name in config.data.dense}
    starts = range(0, len(drawn), CANDIDATES)
    requests = [{name: x[n : n + CANDIDATES] for name, x in columns.items()} for n in starts]
    return Case("dcn", config, requests, [name for name, x in columns.items() if x.ndim == 2])
