"""Trained checkpoints, and what the plain model makes of them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from tests.support.plain import Plain
from tests.support.runs import ALONE, plan_for, save, saves_in
from tests.support.samples import click_config, clicks, files_at, load_splits, merged
from trainer.checkpoint.reader import CheckpointReader
from trainer.checkpoint.whole_tensors import read_dense, read_table
from trainer.data.transforms.encoder import Encoder
from trainer.inference import feed
from trainer.inference.options import Options
from trainer.inference.scorer import Scorer
from trainer.pipeline.lanes import make_lane
from trainer.planner.inference import Placement, ScoringShard
from trainer.training.trainer import Trainer

CPU = torch.device("cpu")

# Every kind of feature, two labels, a table that is mostly untouched and one in fp16.
RICH = {
    "data": {"label": ["label", "liked"], "sample_weight": "importance", "group": "user"},
    "tables": {"user": {"rows": 200_000}, "tag": {"rows": 150, "precision": "fp16"}},
    "features": {
        "history": {"pooling": "sequence", "max_length": 4, "weights": "dwell"},
        "tags": {"pooling": "mean", "max_length": 3},
        "recent": {"table": "item", "pooling": "mean", "weights": "recency"},
        "seen": {"table": "tag", "pooling": "sequence", "max_length": 2},
    },
    "model": {"name": "din", "candidates": {"history": "item", "seen": "tags"}},
}


def rich_clicks(rows, seed=0, spread=1):
    table = clicks(rows, seed, spread)
    for name, like in {"recent": "history", "recency": "dwell", "seen": "tags"}.items():
        table = table.append_column(name, table[like])
    return table


def rich_config(folder, **changes):
    """Its validation rows have many ids that training never sees."""
    pq.write_table(rich_clicks(300), folder / "train.parquet")
    pq.write_table(rich_clicks(200, seed=1, spread=3), folder / "valid.parquet")
    changes = merged(merged(RICH, {"data": {"valid": str(folder / "valid.parquet")}}), changes)
    return click_config(folder / "train.parquet", **changes)


@dataclass
class Trained:
    checkpoint: Path
    valid: dict | None = None  # the metrics, by the trainer's own evaluation

    @classmethod
    def alone(cls, config, steps=3):
        trainer = Trainer(config, plan_for(config, 1), load_splits(config), ALONE)
        list(trainer.train(steps))
        return cls(save(trainer, saves_in(Path(config.data.train[0]).parent / "saved", config)))

    @cached_property
    def saved(self):
        return CheckpointReader.open(str(self.checkpoint))

    @cached_property
    def rows(self):
        return pq.read_table(self.saved.config.data.valid[0])

    @cached_property
    def expected(self):
        """The plain model's scores of the validation rows, [rows, labels]."""
        plain = self.loaded(Plain(self.saved.config, load_splits(self.saved.config)))
        return plain.score("valid")[0].view(len(self.rows), -1).double().sigmoid()

    def loaded(self, plain):
        """Give a plain model the checkpoint's weights."""
        dense = read_dense(self.checkpoint)
        plain.tables = {n: read_table(self.checkpoint, n)["weights"].float() for n in plain.tables}
        for name, vocabulary in plain.vocabularies.items():
            keys = read_table(self.checkpoint, name)["ids"].tolist()
            vocabulary.rows = {key: row for row, key in enumerate(keys, 1)}
        plain.model.load_state_dict({n: dense[f"model/{n}"] for n in plain.model.state_dict()})
        return plain

    def scorer(self, placement, devices=(CPU,), lanes=make_lane, **options):
        return Scorer(self.saved, Options(**options), devices, placement, lanes)

    def predict(self, scorer):
        encoder = Encoder.of(self.saved.config.data_spec).only_inputs()
        (file,) = files_at(self.saved.config.data.valid, encoder)
        return as_tensor(
            pa.Table.from_batches(feed.predict(scorer, encoder, file.read(encoder.packing())))
        )


def as_tensor(scores):
    """[rows, labels]. With several labels, `score` only repeats the first."""
    names = [name for name in scores.column_names if name.startswith("score_")] or ["score"]
    return torch.tensor([scores[name].to_pylist() for name in names], dtype=torch.float64).T


def assert_scores(found, expected, tolerance=1e-6):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def _all(whole):
    dims = {"user": 24, "item": 10, "tag": 5, "flag": 8}
    return [ScoringShard(name, range(dim), whole) for name, dim in dims.items()]


def _cut(name, start, stop):
    return ScoringShard(name, range(start, stop), whole=True)


# For the click config's tables.
PLACEMENTS = {
    "device": Placement([_all(True)]),
    "host, whole": Placement([[]], host=_all(True)),
    "host, trained rows": Placement([[]], host=_all(False)),
    "disk": Placement([[]], disk=_all(False)),
    "four devices": Placement(
        [
            [_cut("user", 16, 24), _cut("flag", 0, 8)],
            [_cut("item", 0, 4), _cut("tag", 4, 5)],
            [_cut("item", 4, 10), _cut("user", 0, 4)],
            [_cut("tag", 0, 4), _cut("user", 4, 16)],
        ]
    ),
    "four devices, host and disk": Placement(
        [[_cut("item", 8, 10)], [_cut("item", 0, 8)], [_cut("flag", 4, 8)], [_cut("flag", 0, 4)]],
        host=[_cut("tag", 0, 5)],
        disk=[ScoringShard("user", range(24), whole=False)],
    ),
}
