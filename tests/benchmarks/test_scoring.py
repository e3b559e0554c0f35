"""The scoring benchmark, at a size that only shows that its sides agree."""

import pytest
import torch

from benchmarks import scoring
from benchmarks.stock.variants import Variant
from tests.support.samples import click_config, write_clicks
from tests.support.scoring import Trained


def test_stock_torchrec_gives_shardlines_scores_from_the_same_checkpoint(tmp_path, capsys):
    path = write_clicks(tmp_path / "clicks.parquet", 200)
    config = click_config(
        path,
        tables={name: {"dim": 8} for name in ("user", "item", "tag")},
        features={"history": {"pooling": "sum"}, "flag": {"pooling": "sum"}},
        optimizer={"sparse": {"name": "rowwise_adagrad"}, "dense": {"name": "adagrad"}},
    )
    variants = [Variant(pipeline, "tf32", "eager") for pipeline in ("eval", "base")]
    precision = torch.get_float32_matmul_precision()
    scoring.compare(Trained.alone(config).saved, [path], variants)
    torch.set_float32_matmul_precision(precision)

    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if "TorchRec" in line]
    tolerance = scoring.SCORE_TOLERANCE if torch.cuda.is_available() else 1e-6
    assert [float(row[-2]) for row in rows] == pytest.approx([0, 0], abs=tolerance)
