import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.harness.batches import splits_of
from benchmarks.sequences.padded_sasrec import unsupported
from benchmarks.sequences.time_to_quality import compare, validation_stretches
from tests.support.retrieval import retrieval_config
from tests.support.samples import merged
from trainer.config import Config

ITEMS = 200


def counting_config(folder, **changes):
    """Each item is followed by the next one."""
    random = np.random.default_rng(0)
    for split in ("train", "valid"):
        walks = [
            (random.integers(ITEMS) + np.arange(n)) % ITEMS for n in random.integers(2, 9, 256)
        ]
        columns = {"history": [x[:-1] for x in walks], "item": [x[-1] for x in walks]}
        pq.write_table(pa.table(columns), folder / f"{split}.parquet")
    pq.write_table(pa.table({"item": np.arange(ITEMS)}), folder / "items.parquet")
    tree = {
        "data": {x: str(folder / f"{x}.parquet") for x in ("train", "valid")} | {"label": "item"},
        "tasks": {"item": {"kind": "retrieval", "items": str(folder / "items.parquet")}},
        "tables": {"item": {"dim": 32}},
        "features": {
            "item": {"table": "item"},
            "history": {"table": "item", "pooling": "sequence", "padding": "none", "max_length": 5},
        },
        "model": {"name": "sasrec", "layers": 1},
        "train": {"batch_size": 64, "epochs": 30},
        "optimizer": {"sparse": {"lr": 0.005}},
        "cluster": {"device": "cpu"},
    }
    return Config.model_validate(merged(tree, changes))


@pytest.mark.slow
@pytest.mark.parametrize("negatives", [50, ITEMS])
def test_both_sides_need_about_as_many_steps_to_reach_the_target(tmp_path, negatives):
    config = counting_config(tmp_path, tasks={"item": {"negatives": negatives}})
    assert unsupported(config) is None
    ours, peer = compare(config, splits_of(config, tmp_path), 0.8, ["eager"])
    assert float(peer["Over Shardline's time"]) > 0
    assert int(ours["Steps"]) > 8
    assert int(peer["Steps"]) == pytest.approx(int(ours["Steps"]), rel=0.25)


def test_both_sides_validate_when_training_would(tmp_path):
    config = counting_config(tmp_path, train={"epochs": 5, "eval_every_epochs": 2})
    assert validation_stretches(config, epoch_steps=4) == [8, 8, 4]


def test_recipe_that_the_peer_cannot_follow_is_refused(tmp_path):
    assert unsupported(retrieval_config(tmp_path, "hstu")) == "sasrec over one table"
    config = counting_config(tmp_path, model={"width": 8})
    assert unsupported(config) == "a model as wide as its table"
