"""From a folder of public data to an export, with no edit to what `init` writes."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv
from sklearn.metrics import roc_auc_score

from tests.support.command import real_data, shardline, train
from trainer.data.sources.text.csv_dialect import CRITEO_COLUMNS
from trainer.serving.export import Export

pytestmark = pytest.mark.slow


def read_rows(path):
    if path.suffix == ".parquet":
        return pq.read_table(path)
    types = {name: pa.string() for name in CRITEO_COLUMNS if name.startswith("C")}
    options = csv.ReadOptions(column_names=CRITEO_COLUMNS), csv.ParseOptions(delimiter="\t")
    return csv.read_csv(path, *options, csv.ConvertOptions(column_types=types))


@pytest.mark.parametrize(
    ("name", "test_file", "target"),
    [("movietweetings", "test.parquet", 0.775), ("criteo", "test.tsv.gz", 0.76)],
)
def test_all_commands_run_on_real_data_and_agree_on_the_auc(tmp_path, name, test_file, target):
    folder, config, run = real_data(name), tmp_path / "config.yaml", tmp_path / "run"
    shardline("init", folder, "--label", "label", "--output", config).output()
    auc = train(tmp_path, config, "wandb.mode=disabled", "cluster.device=cpu").summary()["test"][
        "auc"
    ]
    assert auc >= target

    data = "--data", folder / test_file, "--device", "cpu"
    assert json.loads(shardline("evaluate", run, *data, "--json").output())["auc"] == pytest.approx(
        auc, abs=1e-6
    )
    shardline("predict", run, *data, "--output", tmp_path / "scores.parquet").output()
    rows, scores = (
        read_rows(folder / test_file),
        pq.read_table(tmp_path / "scores.parquet")["score"],
    )
    assert roc_auc_score(rows["label"], scores) == pytest.approx(auc, abs=1e-6)
    shardline("export", run, "--output", tmp_path / "model").output()
    np.testing.assert_allclose(Export.open(tmp_path / "model").score(rows)[:, 0], scores, atol=1e-5)
