"""The benchmarks of scoring, at a size that only shows that their sides agree."""

import pytest
import torch

from benchmarks import merge, scoring, stock
from tests.support.samples import click_config, write_clicks
from tests.support.scoring import Trained
from trainer.inference.memory_model import devices_here
from trainer.inference.options import Options


def test_stock_torchrec_gives_our_scores_from_the_same_checkpoint(tmp_path, capsys):
    path = write_clicks(tmp_path / "clicks.parquet", 200)
    config = click_config(
        path,
        tables={name: {"dim": 8} for name in ("user", "item", "tag")},
        features={"history": {"pooling": "sum"}, "flag": {"pooling": "sum"}},
        optimizer={"sparse": {"name": "rowwise_adagrad"}, "dense": {"name": "adagrad"}},
    )
    variants = [stock.Variant(pipeline, "tf32", "eager") for pipeline in ("eval", "base")]
    precision = torch.get_float32_matmul_precision()
    scoring.compare(Trained.alone(config).saved, [path], variants)
    torch.set_float32_matmul_precision(precision)

    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if "TorchRec" in line]
    tolerance = scoring.SCORE_TOLERANCE if torch.cuda.is_available() else 1e-6
    assert [float(row[-2]) for row in rows] == pytest.approx([0, 0], abs=tolerance)


def test_every_merge_puts_the_columns_in_their_places(capsys):
    merge.compare(devices_here(Options()) * 2, batch=4, merges=3)
    assert capsys.readouterr().out.count(" to ") == 3
