import os
import re
from collections import Counter
from itertools import pairwise
from unittest.mock import ANY, Mock, patch

import pytest
import yaml

from benchmarks import criteo_text, speed, stock
from benchmarks.comparison import Comparison
from benchmarks.limit import Rates
from benchmarks.measurement import Measurement
from benchmarks.stock_models import StockBatch
from benchmarks.workloads import WORKLOADS, Workload
from launch.config.loader import load_config
from tests.support.runs import ALONE, plan_for
from tests.support.samples import load_splits
from trainer.data.loader.loader import DataLoader
from trainer.data.loader.sampler import Sampler
from trainer.data.synthetic import generate
from trainer.data.transforms.encoder import Encoder
from trainer.training.trainer import Trainer


def test_stock_torchrec_reaches_our_loss_from_the_same_weights_and_batches(tmp_path, capfd):
    names = ["b", "a", "c"]
    recipe = {
        "data": {
            "generate": {
                "train_rows": 1,
                "columns": {name: {"values": 50, "length": 2} for name in names},
            },
            "label": "label",
            "dense": ["x"],
            "dense_transform": "none",
            "in_memory": True,
        },
        "tables": {name: {"rows": 50, "dim": 8, "ids": "direct"} for name in names},
        "features": {name: {"table": name} for name in names},
        "model": {"bottom": [8], "top": [16]},
        "train": {"batch_size": 32},
        "optimizer": {"dense": {"name": "adagrad", "lr": 0.01}},
        "cluster": {"device": "cpu"},
        "wandb": {"mode": "disabled"},
    }
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    workload = Workload(recipe=str(tmp_path / "tiny.yaml"))
    with (
        patch.dict(WORKLOADS, tiny=workload),
        patch.dict(os.environ),
        patch("sys.argv", ["speed", "--workload", "tiny", "--stock", "sparse_dist/tf32/eager"]),
        patch.multiple(speed, table=(table := Mock(wraps=speed.table)), keep_freed_memory=Mock()),
    ):
        speed.main()
    assert "| `tiny` | TorchRec sparse_dist/tf32/eager |" in capfd.readouterr().out
    found = table.call_args.args[0]["tiny"]

    ours, stale, stock = (side.losses for side in (*found.ours.values(), *found.peers))
    assert ours[-1] < ours[0] - 0.05
    assert max(abs(a - b) for a, b in zip(ours, stock, strict=True)) < 1e-3
    assert stale != ours
    assert stale[-1] < stale[0] - 0.05
    assert not [*found.astray()]


def test_the_table_gives_ratios_to_the_fastest_peer_and_to_the_limit():
    def compared(milliseconds, *peers):
        ours = Measurement("ours", milliseconds, [0.5], 29, first_step=12)
        return Comparison(1000, {"sync": ours}, [*peers], limit=1.25, notes=[])

    peers = Measurement("fast", [5], [0.5], 30, 3), Measurement("wrong", [10], [0.52], 30, 3)
    found = {"dcn": compared([1, 2, 9], *peers), "dcn-files": compared([8])}
    _, _, *lines = speed.table(found)
    assert lines == [
        "| `dcn` | ours | 2.00 (1.00 to 9.00) | 500,000 | 2.50 | 1.60 |  | 29.00 | 12.0 | 0.5000 |",
        "| `dcn` | fast | 5.00 (5.00 to 5.00) | 200,000 | 1.00 | 4.00 | 3.00 | 30.00 |  | 0.5000 |",
        ANY,
        "| `dcn-files` | ours | 8.00 (8.00 to 8.00) | 125,000 |  | 6.40 |  | 29.00 | 12.0 "
        "| 0.5000 |",
        "",
        "From Parquet, dcn trains at 25% of its rate from memory.",
    ]
    assert [fault.split()[0] for fault in found["dcn"].astray()] == ["wrong"]


def test_dcns_limit_counts_each_product_thrice_and_each_distinct_row_thrice():
    config = load_config("mlperf_dcn_v2")
    layers = [(13, 512, 256, 128), *[(3456, 512, 3456)] * 3, (3456, 1024, 1024, 512, 256, 1)]
    weights = sum(a * b for widths in layers for a, b in pairwise(widths))
    flops = 2 * 8192 * (3 * weights - 13 * 512)  # the dense values need no gradient
    limit = Rates(flops=flops, bytes=3 * 512 * 26).milliseconds(
        config, Counter(config.tables.keys())
    )
    assert limit == pytest.approx(2000)


def test_generated_criteo_text_reads_as_criteos_own(tmp_path):
    path = criteo_text.write_text(tmp_path, 100)
    assert re.fullmatch(r"([01](\t\d*){13}(\t([0-9a-f]{8})?){26}\n){100}", path.read_text())


def test_the_peers_din_computes_what_ours_does(tmp_path):
    small = [f"tables.{name}={{rows: 50, dim: 8}}" for name in ("user", "shop", "category", "item")]
    small += ["data.generate.train_rows=64", "train={batch_size: 16, log_every_steps: 4}"]
    config = load_config("long_history", [*small, "optimizer.sparse.lr=0.1"])
    config = config.model_copy(update={"data": generate(config.data, 0, tmp_path)})
    splits = load_splits(config)
    reports = Trainer(config, plan_for(config, 1), splits, ALONE).train(12)
    ours = [report.loss([1]) for report in reports]

    reader = DataLoader(
        splits.datasets["train"],
        Sampler.for_training(config.data_spec, 64),
        Encoder.of(config.data_spec),
        None,
    )
    batches = [StockBatch.of(config, batch) for batch in reader.epoch(0)]
    variant, workload = stock.Variant("sparse_dist", "tf32", "eager"), Workload(steps=12, window=4)
    with stock.lone_group(ALONE.device):
        theirs = stock.measure(config, variant, batches, workload, ALONE.device).losses
    assert ours[-1] < ours[0] - 0.05
    assert theirs == pytest.approx(ours, abs=1e-3)
