import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from benchmarks.harness.batches import splits_of
from benchmarks.sequences.padded_sasrec import PaddedTrainer, unsupported
from benchmarks.sequences.time_to_quality import Ours, compare, validation_stretches
from tests.support.retrieval import retrieval_config
from tests.support.samples import merged
from trainer.config import Config
from trainer.models.build import build_model
from trainer.ops.initializer import initial_rows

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


@torch.no_grad()
def copy_initial_weights(config, model):
    ours = build_model(config.model_spec)
    scale = config.tables["item"].init_scale
    model.items.weight.copy_(
        initial_rows(config.run.seed, "item", scale, torch.arange(ITEMS), range(32))
    )
    model.start.copy_(ours.start)
    model.positions.copy_(ours.encoder.positions[:-1])
    (block,) = ours.encoder.blocks
    theirs = model.layers[1]
    theirs.qkv[1].weight.copy_(torch.cat([block.query.weight, block.key_value.weight]))
    theirs.qkv[1].bias.copy_(torch.cat([block.query.bias, torch.zeros(64)]))
    # Shardline's keys and values have no bias, so the peer's stay at 0.
    theirs.qkv[1].bias.register_hook(lambda gradient: gradient * (torch.arange(96) < 32))
    theirs.out[0].load_state_dict(block.out.state_dict())
    theirs.feed_forward.load_state_dict(block.feed_forward.state_dict())


@pytest.mark.slow
def test_peer_learns_what_shardline_does_from_the_same_weights_and_batches(tmp_path):
    config = counting_config(tmp_path, train={"batch_size": 256}, model={"dropout": 0})
    ours = Ours(config, splits_of(config, tmp_path))
    peer = PaddedTrainer(config, torch.device("cpu"), is_compiled=False)
    copy_initial_weights(config, peer._model)
    for steps in (2, 20):
        ours.train(steps)
        peer.train(steps)
        assert peer.validate() == pytest.approx(ours.validate(), abs=2e-3)


@pytest.mark.slow
def test_both_sides_reach_the_target_with_sampled_negatives(tmp_path):
    config = counting_config(tmp_path, tasks={"item": {"negatives": 50}})
    assert unsupported(config) is None
    for row in compare(config, splits_of(config, tmp_path), 0.65, ["eager"]):
        assert float(row["NDCG@10"]) >= 0.65
        assert 8 < int(row["Steps"]) < 60


def test_both_sides_validate_when_training_would(tmp_path):
    config = counting_config(tmp_path, train={"epochs": 5, "eval_every_epochs": 2})
    assert validation_stretches(config, epoch_steps=4) == [8, 8, 4]


def test_recipe_that_the_peer_cannot_follow_is_refused(tmp_path):
    assert unsupported(retrieval_config(tmp_path, "hstu")) == "sasrec over one table"
    config = counting_config(tmp_path, model={"width": 8})
    assert unsupported(config) == "a model as wide as its table"
