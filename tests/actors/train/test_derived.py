"""A run with expressions and buckets: its resumes, its warm starts and all ways to score it."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import shardline
from tests.support import command
from tests.support.runs import committed
from tests.support.samples import merged
from tests.support.without_ray import train_here
from tests.trainer.data.test_derived import by_pandas, ratings, stored_tree, tree_for
from tests.trainer.export.test_export import WITHOUT_TRAINING
from trainer.checkpoint.whole_tensors import read_dense, read_manifest
from trainer.core.errors import UserError
from trainer.serving.export import Export

SETTINGS = {
    "model": {"bottom": [8], "top": [8]},
    "optimizer": {"sparse": {"name": "sgd", "lr": 1}, "dense": {"name": "sgd", "lr": 0.1}},
    "cluster": {"device": "cpu"},
    "wandb": {"mode": "disabled"},
}
NEW = ratings(50, seed=1)
RAW = NEW.drop_columns("rating")


def set_up(folder, **changes):
    pq.write_table(ratings(), folder / "ratings.parquet")
    command.write_config(folder, tree_for("ratings.parquet", **merged(SETTINGS, changes)))
    return folder


def newest(run):
    return committed(run / "checkpoints")[-1]


def saved_config(run):
    return read_manifest(newest(run)).config


def scores(run, rows=RAW):
    return np.array(shardline.load(run, device="cpu").predict(rows)["score"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    finished = train_here(set_up(tmp_path_factory.mktemp("derived")))
    finished.output()
    return finished.folder


@pytest.fixture(scope="module")
def expected(run, tmp_path_factory):
    """The scores of a model that has no expression, and was trained on their stored results."""
    folder = tmp_path_factory.mktemp("stored")
    command.write_config(folder, stored_tree(ratings(), folder / "stored.parquet", **SETTINGS))
    train_here(folder).output()
    frame = by_pandas(NEW)
    edges = saved_config(run)["features"]["band"]["boundaries"]
    frame["band"] = frame.price.map(lambda x: sum(x > edge for edge in edges), na_action="ignore")
    return scores(folder / "run", frame)


@pytest.fixture(scope="module")
def exported(run):
    ids = "--parquet", "t,band", "--ids", run.parent / "ratings.parquet"
    command.shardline("export", run, "--output", run.parent / "model", *ids).output()
    return run.parent / "model"


def test_raw_columns_of_any_type_score_as_the_stored_results_do(run, expected):
    assert np.ptp(expected) > 0.01
    assert read_manifest(newest(run)).format == 2
    as_text = RAW.cast(pa.schema([(name, pa.string()) for name in RAW.column_names]))
    for rows in (RAW, NEW, as_text, RAW.to_pandas().astype(float)):
        np.testing.assert_allclose(scores(run, rows), expected, atol=1e-6)
    assert len(scores(run, RAW[:0])) == 0


def test_kept_columns_are_the_stored_ones_and_evaluation_takes_the_filtered_rows(run, expected):
    model = shardline.load(run, device="cpu")
    assert model.predict(RAW, keep="price")["price"].equals(RAW["price"])
    with_struct = RAW.append_column("more", [[{"n": n} for n in range(len(RAW))]])
    for rows in (with_struct, with_struct.to_pandas().rename(index=lambda n: -n)):
        assert np.array(model.predict(rows, keep="more.n")["more.n"]).tolist() == [*range(len(RAW))]
    frame = by_pandas(NEW).assign(score=expected).dropna(subset="rating")
    logloss = -np.log(np.where(frame.liked, frame.score, 1 - frame.score)).mean()
    assert model.evaluate(NEW)["logloss"] == pytest.approx(logloss, abs=1e-5)


def test_an_export_scores_raw_columns_without_the_training_packages(exported, expected, tmp_path):
    pq.write_table(pa.table(RAW.to_pandas().astype(float)), tmp_path / "raw.parquet")
    files = exported / "score.py", exported, tmp_path / "raw.parquet"
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TRAINING, *files], text=True)
    np.testing.assert_allclose(np.loadtxt(printed.splitlines()), expected, atol=1e-5)
    spec = json.loads((exported / "spec.json").read_text())
    assert (spec["format"], set(spec["derive"])) == (2, {"hour", "user_year", "price"})
    assert pq.read_table(exported / "band.parquet")["id"].to_pylist() == [0, 1, 2, 3]
    assert {"23", "0_1990"} < set(pq.read_table(exported / "t.parquet")["id"].to_pylist())


def test_an_export_with_expressions_can_be_replaced(run, exported, tmp_path):
    shutil.copytree(exported, tmp_path / "model")
    command.shardline("export", run, "--output", tmp_path / "model", "--overwrite").output()
    assert not (tmp_path / "model" / "t.parquet").exists()


def test_a_foreign_checkpoint_or_export_cannot_read_a_file(run, exported, tmp_path):
    (secret := tmp_path / "secret.txt").write_text("7")
    sql = f"(select content from read_text('{secret}'))"
    refusal = "data.derive.hour: it has a subquery"

    shutil.copytree(run, tmp_path / "run")
    manifest = read_manifest(checkpoint := newest(tmp_path / "run"))
    manifest.config["data"]["derive"]["hour"] = sql
    (checkpoint / "manifest.json").write_bytes(manifest.encode())
    with pytest.raises(UserError, match=refusal):
        scores(tmp_path / "run")
    export = command.shardline("export", tmp_path / "run", "--output", tmp_path / "new")
    assert refusal in export.refusal()

    spec = json.loads((exported / "spec.json").read_text())
    spec["derive"]["hour"] = sql
    del spec["checksum"], spec["files"]
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    with pytest.raises(ValueError, match=refusal):
        Export.open(tmp_path)


def test_a_resumed_run_learns_the_same_and_refuses_other_expressions(run, tmp_path):
    train_here(set_up(tmp_path), "train.max_steps=5").output()
    for change in [
        "data.derive.liked=rating >= 7",
        "data.where=rating > 0",
        "data.types.year=double",
        "features.band.buckets=3",
    ]:
        key = change.partition("=")[0]
        assert f"{key}: the checkpoint has" in train_here(tmp_path, change).refusal()
    assert "from step 5" in train_here(tmp_path).output()
    resumed, whole = (read_dense(newest(x)) for x in (tmp_path / "run", run))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_a_warm_start_keeps_buckets_and_types_unless_their_meaning_changes(run, tmp_path):
    set_up(tmp_path, run={"init_from": str(run)})
    today = ratings(seed=2).to_pandas().astype(float)
    today.assign(price=today.price * 10).to_parquet(tmp_path / "ratings.parquet")
    assert "fresh" not in train_here(tmp_path, "train.max_steps=1").output()
    train_here(tmp_path, "train.max_steps=2").output()  # which resumes
    before, after = saved_config(run), saved_config(tmp_path / "run")
    assert after["features"]["band"] == before["features"]["band"]
    assert after["data"]["types"] == before["data"]["types"]

    changes = "run.dir=other", "train.max_steps=1", "data.derive.price=price / 4"
    output = " ".join(train_here(tmp_path, *changes).output().split())
    assert "band (it had other buckets)" in output
    assert "price (it was derived otherwise)" in output
    assert saved_config(tmp_path / "other")["features"]["band"] != before["features"]["band"]


def test_labels_of_any_kind_weights_and_groups_may_be_derived(tmp_path):
    derive = {
        "mood": "if(rating > 5, 'good', 'bad')",
        "half": "rating / 2",
        "weight": "1 + hour % 2",
    }
    data = {"label": ["mood", "half"], "sample_weight": "weight", "group": "user_year"}
    tasks = {"mood": {"kind": "multiclass"}, "half": {"kind": "regression"}}
    train_here(set_up(tmp_path, data=data | {"derive": derive}, tasks=tasks)).output()
    saved = saved_config(tmp_path / "run")["tasks"]
    assert saved["mood"]["classes"] == ["bad", "good"]
    assert saved["half"]["center"] == pytest.approx(ratings().to_pandas().rating.mean() / 2)
    assert set(scores(tmp_path / "run")) <= {"bad", "good"}


def test_the_guides_config_trains_and_its_expressions_are_taken(tmp_path):
    page = (command.ROOT / "docs/guides/derived-columns.md").read_text()
    (tmp_path / "config.yaml").write_text(re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)[0])
    more = {"history": [[1, 2]] * 300, "movie_id": 1, "payload": '{"device": "a"}', "zip": "x"}
    ratings().to_pandas().assign(**more).to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    examples = re.findall(r"\| `(.*)` \|\n", page.split("## Expressions")[1].split("###")[0])
    assert len(examples) == 8
    added = [f"data.derive.x{n}={sql}" for n, sql in enumerate(examples)]
    train_here(tmp_path, "data.train=a.jsonl", "wandb.mode=disabled", *added).output()


def test_generated_data_can_be_derived_from_filtered_and_planned(tmp_path):
    columns = {"user_id": {"values": 20}, "year": {"values": 5}, "timestamp": {"values": 10**6}}
    data = {"train": None, "generate": {"train_rows": 100, "columns": columns}, "where": "year > 0"}
    set_up(tmp_path, data=data | {"derive": {"liked": "price > 1"}})
    command.shardline("plan", tmp_path / "config.yaml").output()
    train_here(tmp_path).output()
    assert len(saved_config(tmp_path / "run")["features"]["band"]["boundaries"]) == 3


@pytest.mark.slow
def test_three_workers_and_a_reader_learn_the_same_and_predict_scores_every_row(expected, tmp_path):
    cluster = "cluster.workers=3", "cluster.readers=1"
    command.train(set_up(tmp_path), "config.yaml", *cluster).output()
    RAW.to_pandas().to_csv(tmp_path / "raw.csv", index=False)
    arguments = "predict", "run", "--data", "raw.csv", "--output", "scores.parquet"
    command.by_process(tmp_path, command.environment(tmp_path / "home"), *arguments).output()
    np.testing.assert_allclose(
        pq.read_table(tmp_path / "scores.parquet")["score"], expected, atol=1e-5
    )
