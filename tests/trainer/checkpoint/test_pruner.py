"""Pruning runs while later saves are being written."""

from tests.support.runs import ALONE, catalog_of, plan_for, saves_in
from tests.support.samples import click_config, load_splits
from trainer.checkpoint.manifest import Progress
from trainer.training.trainer import Trainer


def test_a_commit_spares_a_pending_save_of_the_same_step(tmp_path, clicks_file):
    config = click_config(clicks_file, checkpoint={"max_deltas": 0})
    trainer = Trainer(config, plan_for(config, 1), load_splits(config), ALONE)
    saves = saves_in(tmp_path, config)
    list(trainer.train(3))
    orders = [saves.begin(Progress(step=3), [trainer.save_sizes()]) for _ in range(2)]
    for written in [trainer.snapshot(order).written() for order in orders]:
        saves.commit([written])
    (manifest,) = catalog_of(tmp_path).intact
    assert manifest.dense.file.startswith(orders[1].prefix)
