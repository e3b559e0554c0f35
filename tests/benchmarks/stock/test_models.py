from itertools import cycle

import pytest

from benchmarks.harness.batches import training_loader
from benchmarks.stock import pipelines as stock
from benchmarks.stock.models import StockBatch
from benchmarks.stock.variants import Variant
from benchmarks.workloads import Workload
from launch.config.loader import load_config
from tests.support.runs import ALONE, plan_for
from tests.support.samples import load_splits
from trainer.data.synthetic import generate
from trainer.training.trainer import Trainer


def test_stock_torchrecs_din_has_the_losses_of_shardlines(tmp_path):
    small = [f"tables.{name}={{rows: 50, dim: 8}}" for name in ("user", "shop", "category", "item")]
    small += ["data.generate.train_rows=64", "train={batch_size: 16, log_every_steps: 4}"]
    config = load_config("long_history", [*small, "optimizer.sparse.lr=0.1"])
    config = config.model_copy(update={"data": generate(config.data, 0, tmp_path)})
    splits = load_splits(config)
    reports = Trainer(config, plan_for(config, 1), splits, ALONE).train(12)
    ours = [report.loss([1]) for report in reports]

    loader = training_loader(splits)
    batches = [StockBatch.of(config, batch) for batch in loader.epoch(0)]
    variant = Variant("sparse_dist", "tf32", "eager")
    workload = Workload(steps=12, window=4)
    with stock.lone_group(ALONE.device):
        theirs = stock.measure(config, variant, cycle(batches), workload, ALONE.device).losses
    assert ours[-1] < ours[0] - 0.05
    assert theirs == pytest.approx(ours, abs=1e-3)
