import subprocess
import sys

import yaml


def test_stock_torchrec_reaches_our_loss_from_the_same_weights_and_batches(tmp_path):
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
    options = ["--recipe", tmp_path / "tiny.yaml", "--stock", "sparse_dist/tf32/eager"]
    output = subprocess.check_output([sys.executable, "-m", "benchmarks.dcn", *options], text=True)

    ours, stale, stock = (
        [float(x) for x in row.split("|")[-2].split()] for row in output.splitlines()[4:7]
    )
    assert ours[-1] < ours[0] - 0.05
    assert max(abs(a - b) for a, b in zip(ours, stock, strict=True)) < 1e-3
    assert stale != ours
    assert stale[-1] < stale[0] - 0.05
