import os
from collections import Counter
from itertools import pairwise
from unittest.mock import ANY, Mock, patch

import pytest
import yaml

from benchmarks.harness.measurement import Measurement
from benchmarks.speed import __main__ as speed
from benchmarks.speed.comparison import Comparison
from benchmarks.speed.limit import PeakRates
from benchmarks.workloads import WORKLOADS, Workload
from launch.config.loader import load_config


@pytest.mark.slow
def test_stock_torchrec_reaches_shardlines_loss_from_the_same_weights_and_batches(tmp_path, capfd):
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
    assert not [*found.loss_mismatches()]


def test_the_speed_table_gives_ratios_to_the_fastest_peer_and_to_the_limit():
    def compared(step_ms, *peers):
        ours = Measurement("ours", step_ms, [0.5], reserved_gb=29, first_step_seconds=12)
        return Comparison(1000, {"sync": ours}, [*peers], limit_ms=1.25, notes=[])

    fast = Measurement("fast", [5], [0.5], reserved_gb=30, gpu_busy_ms=3)
    wrong = Measurement("wrong", [10], [0.52], reserved_gb=30, gpu_busy_ms=3)
    found = {"dcn": compared([1, 2, 9], fast, wrong), "alone": compared([8])}
    assert [" | ".join(row.values()) for row in speed.table(found)] == [
        "`dcn` | ours | 2.00 (1.00 to 9.00) | 500,000 | 2.50 | 1.60 |  | 29.00 | 12.0 | 0.5000",
        "`dcn` | fast | 5.00 (5.00 to 5.00) | 200,000 | 1.00 | 4.00 | 3.00 | 30.00 |  | 0.5000",
        ANY,
        "`alone` | ours | 8.00 (8.00 to 8.00) | 125,000 |  | 6.40 |  | 29.00 | 12.0 | 0.5000",
    ]
    assert [text.split()[0] for text in found["dcn"].loss_mismatches()] == ["wrong"]


def test_dcns_limit_counts_each_product_thrice_and_each_distinct_row_thrice():
    config = load_config("mlperf_dcn_v2")
    layers = [(13, 512, 256, 128), *[(3456, 512, 3456)] * 3, (3456, 1024, 1024, 512, 256, 1)]
    weights = sum(a * b for widths in layers for a, b in pairwise(widths))
    flops = 2 * 8192 * (3 * weights - 13 * 512)  # the dense values need no gradient
    one_second_each = PeakRates(flops=flops, bytes=3 * 512 * 26)
    one_row_each = Counter(config.tables.keys())
    assert one_second_each.limit_ms(config, one_row_each) == pytest.approx(2000)
