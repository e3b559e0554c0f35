"""Each kind of task against the plain model and scikit-learn, from training to the export."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn import metrics as sk

import shardline
from tests.support.runs import ALONE, assert_matches_plain, plan_for, run
from tests.support.samples import MIXED, RANKERS, SEQUENCE, SMOOTH, load_splits, sharded
from tests.support.tasks import TASKS, PlainTasks, task_config
from trainer.checkpoint.reader import CheckpointReader
from trainer.export.export import write_export
from trainer.serving.export import Export
from trainer.training.trainer import Trainer

STEPS = 12  # into the second epoch, past a short batch
MIX = {
    "data": {"sample_weight": "importance", "group": "user"},
    "tables": sharded(*MIXED),
    "optimizer": {"dense": {"lr": 0.03}},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tasks")


@pytest.fixture(scope="module")
def config(folder):
    return task_config(folder, **MIX)


@pytest.fixture(scope="module")
def plain(config):
    return PlainTasks(config, load_splits(config)).train(STEPS)


@pytest.fixture(scope="module")
def outcomes(ranks, config):
    return {workers: run(ranks, workers, config, STEPS, scored=True) for workers in (1, 3)}


@pytest.fixture(scope="module")
def valid(config):
    return pq.read_table(config.data.valid[0])


def expected_metrics(task, scores, rows, label):
    """What scikit-learn makes of one label's scores."""
    has = rows[label].notna().to_numpy()
    scores, rows = scores[has], rows[has]
    weights = {"sample_weight": rows["importance"]}
    if task.kind == "multiclass":
        indices = [task.classes.index(str(value)) for value in rows[label]]
        return {
            "accuracy": sk.accuracy_score(indices, scores.argmax(axis=1), **weights),
            "logloss": sk.log_loss(indices, scores, **weights),
            "rows": len(rows),
        }
    truth = rows[label].to_numpy(float)
    masks = [(rows["user"] == user) & (rows["importance"] > 0) for user in rows["user"].unique()]
    masks = [at for at in masks if at.sum() > 1]
    ndcgs = [sk.ndcg_score([truth[at]], [scores[at]], k=10) for at in masks]
    ndcg = np.average(ndcgs, weights=[rows["importance"][at].mean() for at in masks])
    found = {"rows": len(rows), "ndcg@10": ndcg}
    if task.kind == "regression":
        found["rmse"] = sk.root_mean_squared_error(truth, scores, **weights)
        found["mae"] = sk.mean_absolute_error(truth, scores, **weights)
        if task.has_log_link:
            power = task.power or 1
            found["deviance"] = sk.mean_tweedie_deviance(truth, scores, power=power, **weights)
        return found
    # Each row is a positive and a negative, of which a hard label leaves one with no weight.
    both = np.repeat([1, 0], len(rows)), np.tile(scores, 2)
    weights = {"sample_weight": np.r_[truth, 1 - truth] * np.tile(rows["importance"], 2)}
    return found | {
        "auc": sk.roc_auc_score(*both, **weights),
        "pr_auc": sk.average_precision_score(*both, **weights),
        "logloss": sk.log_loss(*both, **weights),
        "accuracy": sk.accuracy_score(both[0], both[1] > 0.5, **weights),
    }


@pytest.mark.parametrize("workers", [1, 3])
def test_a_mix_of_all_kinds_matches_the_plain_model(outcomes, config, plain, workers):
    assert_matches_plain(outcomes[workers], config, plain=plain)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("label", ["minutes", "bought", "share", "spend", "reaction"])
@pytest.mark.slow
def test_a_lone_label_of_each_kind_matches_the_plain_model(ranks, folder, label, workers):
    config = task_config(folder, [label])
    plain = PlainTasks(config, load_splits(config)).train(4)
    assert_matches_plain(run(ranks, workers, config, 4), config, plain=plain)


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [1, 3])
def test_a_mix_of_all_kinds_matches_the_plain_model_under_graphs(gpu_ranks, tmp_path, workers):
    steps = 80  # the graphs are captured after the first cycles
    changes = MIX | {"model": SMOOTH, "train": {"compile": True, "batch_size": 24}}
    changes["optimizer"] = {"sparse": {"lr": 0.1}, "dense": {"lr": 0.01}}
    config = task_config(tmp_path, rows=24 * steps - 5, **changes)
    plain = PlainTasks(config, load_splits(config)).train(steps)
    outcome = run(gpu_ranks, workers, config, steps, scored=True)
    assert_matches_plain(outcome, config, plain=plain, tolerance=1e-4)
    rows = pq.read_table(config.data.valid[0]).to_pandas()
    expected = expected_metrics(
        config.tasks["stars"], plain.predictions("valid")["stars"], rows, "stars"
    )
    found = outcome.valid.metrics(config.data.label)["labels"]["stars"]
    assert found["rmse"] == pytest.approx(expected["rmse"], rel=1e-3)


@pytest.mark.parametrize("name", sorted({*RANKERS} - {"dcn_v2"}))
def test_every_built_in_model_has_a_logit_for_each_class(folder, name):
    config = task_config(folder, ["reaction", "stars"], model={"name": name}, features=SEQUENCE)
    scores = PlainTasks(config, load_splits(config)).predictions("valid")
    assert (scores["reaction"].shape, scores["stars"].shape) == ((150, 3), (150,))


@pytest.mark.parametrize("workers", [1, 3])
def test_metrics_equal_scikit_learns(outcomes, config, plain, valid, workers):
    found = outcomes[workers].valid.metrics(config.data.label)["labels"]
    for label, scores in plain.predictions("valid").items():
        expected = expected_metrics(config.tasks[label], scores, valid.to_pandas(), label)
        assert {key: found[label][key] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_the_logged_loss_is_the_optimised_one_over_all_samples(folder):
    labels = [label for label in TASKS if label not in ("views", "spend")]  # these have constants
    config = task_config(folder, labels, data={"sample_weight": "importance"})
    splits = load_splits(config)
    (report,) = Trainer(config, plan_for(config, 1), splits, ALONE).train(1)
    plain = PlainTasks(config, splits)
    batch = next(plain.batches("train"))
    expected = plain.loss(*batch).item() / batch[-1].sum().item()
    assert report.loss(config.loss_weights) == pytest.approx(expected, rel=1e-5)
    assert report.totals.rows < report.samples.rows == 61


def test_a_loaded_model_gives_each_kinds_score_and_the_runs_metrics(outcomes, config, plain, valid):
    model = shardline.load(outcomes[3].checkpoint, device="cpu")
    scores = model.predict(valid.drop_columns(list(TASKS)))
    assert scores["score"] == scores["score_minutes"]
    classes = {"reaction": ["like", "none", "wow"], "level": [-1, 2, 10]}
    for label, expected in plain.predictions("valid").items():
        if label not in classes:
            np.testing.assert_allclose(scores[f"score_{label}"], expected, rtol=1e-4)
            continue
        assert scores[f"score_{label}"].to_pylist() == [
            classes[label][n] for n in expected.argmax(1)
        ]
        found = [scores[f"score_{label}_{name}"] for name in classes[label]]
        np.testing.assert_allclose(np.transpose(found), expected, rtol=1e-4)
    trained = outcomes[3].valid.metrics(config.data.label)["labels"]
    for label, metrics in model.evaluate(valid)["labels"].items():
        assert metrics == pytest.approx(trained[label], rel=1e-5)


def test_an_export_gives_the_same_scores(outcomes, plain, valid, tmp_path):
    saved = CheckpointReader.open(str(outcomes[1].checkpoint))
    write_export(saved, tmp_path, None, {}, 2**30)
    export, expected = Export.open(tmp_path), plain.predictions("valid")
    np.testing.assert_allclose(export.score(valid), np.column_stack([*expected.values()]), 1e-4)
    scores = export.predict(valid)
    assert scores["score_level"].to_pylist() == [
        [-1, 2, 10][n] for n in expected["level"].argmax(axis=1)
    ]
    np.testing.assert_allclose(scores["score_spend"], expected["spend"], rtol=1e-4)
    assert saved.manifest.format == json.loads((tmp_path / "spec.json").read_text())["format"] == 2
