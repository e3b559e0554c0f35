import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks.quality.export import exported_scores, read_as_typed
from launch.config.loader import load_config
from tests.support.command import real_data, shardline, train


def predicted(run, data, output):
    shardline("predict", run, "--data", data, "--output", output, "--device", "cpu").output()
    return pq.read_table(output)["score"].to_numpy()


def on_real_data(folder, recipe, name, suffix, *overrides):
    folder.mkdir(exist_ok=True)
    files = [f"data.{s}={real_data(name) / s}{suffix}" for s in ("train", "valid", "test")]
    return train(folder, recipe, *files, "wandb.mode=disabled", *overrides).summary()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "name", "suffix", "target"),
    [
        ("movietweetings", "movietweetings", ".parquet", 0.770),
        ("movietweetings_din", "movietweetings", ".parquet", 0.775),
        ("criteo_kaggle", "criteo", ".tsv.gz", 0.760),
    ],
)
def test_a_recipe_reaches_its_auc_on_two_cpu_workers(tmp_path, recipe, name, suffix, target):
    cluster = ["cluster.workers=2", "cluster.device=cpu"]
    test = on_real_data(tmp_path, recipe, name, suffix, *cluster)["test"]
    assert test["auc"] >= target

    run, data = tmp_path / "run", real_data(name) / f"test{suffix}"
    rows, scores = read_as_typed(data), predicted(run, data, tmp_path / "scores.parquet")
    assert roc_auc_score(rows["label"], scores) == pytest.approx(test["auc"], abs=1e-6)
    assert log_loss(rows["label"], scores) == pytest.approx(test["logloss"], abs=1e-6)
    assert exported_scores(run, rows, "fp32") == pytest.approx(scores, abs=1e-5)
    assert roc_auc_score(rows["label"], exported_scores(run, rows, "int8")) > test["auc"] - 0.001
    if name == "criteo":
        assert len(predicted(run, data.with_name("unlabelled.tsv"), tmp_path / "u.parquet")) == 200


@pytest.mark.gpu
def test_movietweetings_reaches_the_same_auc_on_cpu_one_gpu_and_two_nccl_ranks(tmp_path):
    clusters = ["{device: cpu, workers: 2}", "{workers: 1}", "{workers: 2, gpus_per_worker: 0.5}"]
    data = ("movietweetings", "movietweetings", ".parquet")
    aucs = [
        on_real_data(tmp_path / str(i), *data, f"cluster={cluster}")["test"]["auc"]
        for i, cluster in enumerate(clusters)
    ]
    assert max(aucs) - min(aucs) <= 0.003


def test_the_mlperf_recipe_has_the_shape_of_the_dcn_workload():
    config = load_config("mlperf_dcn_v2")
    columns = config.data.generate.columns
    assert sum(column.length for column in columns.values()) == 214
    assert [c.values for c in columns.values()] == [t.rows for t in config.tables.values()]
    assert sum(4 * t.rows * t.dim for t in config.tables.values()) // 10**8 == 277
    assert (config.data.dense_width, len(config.features)) == (13, 26)
