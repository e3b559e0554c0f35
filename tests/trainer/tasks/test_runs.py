"""Whole runs of each kind of task: what they learn, keep, resume from and warm-start from."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import shardline
from tests.support.runs import ALONE, committed, plan_for
from tests.support.samples import load_splits
from tests.support.tasks import outcomes, task_config, task_tree
from tests.support.without_ray import train_here
from trainer.checkpoint.whole_tensors import read_manifest
from trainer.monitoring.divergence import DivergenceWatch
from trainer.training.trainer import Trainer

ADAGRAD = {
    "sparse": {"name": "rowwise_adagrad", "lr": 0.1},
    "dense": {"name": "adagrad", "lr": 0.05},
}
ONLY_ITEMS = {
    "features": dict.fromkeys(["history", "user", "tags", "flag"]),
    "tables": dict.fromkeys(["user", "tag", "flag"]) | {"item": {"rows": 10_000}},
    "optimizer": ADAGRAD,
    "model": {"bottom": [], "top": [], "cross_layers": 1},
}
STILL = ["train.max_steps=1", "optimizer.sparse.lr=1e-12", "optimizer.dense.lr=1e-12"]


def write_label(folder, values_of, rows=1500):
    """Write both splits with a label `y`, given whether each row's item is odd and a generator."""
    for seed, split in enumerate(["train", "valid"]):
        table = outcomes(rows, seed)
        odd = np.array([int(name[5:]) % 2 for name in table["item"].to_pylist()])
        values = pa.array(values_of(odd, np.random.default_rng(seed)))
        pq.write_table(table.append_column("y", values), folder / f"{split}.parquet")


def trained(folder, task, **changes):
    """Return the metrics after an epoch, in which the loss must never count as blown up."""
    config = task_config(folder, ["y"], tasks={"y": task}, **ONLY_ITEMS | changes)
    splits, watch = load_splits(config), DivergenceWatch()
    trainer = Trainer(config, plan_for(config, 1), splits, ALONE)
    for report in trainer.train(splits.epoch_steps * config.train.epochs):
        watch.observe(report.step, report.step_losses, report.diverged_at)
        assert not watch.awaits_validation
    return trainer.evaluate("valid").totals.metrics()


def configure(folder, labels, **changes):
    (folder / "config.yaml").write_text(yaml.safe_dump(task_tree(folder, labels, **changes)))


@pytest.mark.parametrize("loss", ["squared", "huber", "poisson", "tweedie"])
@pytest.mark.parametrize(("unit", "base"), [(1e-9, 4), (1e12, 1000)])
def test_regression_learns_a_label_of_any_scale(tmp_path, loss, unit, base):
    write_label(tmp_path, lambda odd, rng: unit * (base + 4 * odd + rng.uniform(-1, 1, len(odd))))
    rmse = trained(tmp_path, {"kind": "regression", "loss": loss})["rmse"]
    assert rmse / unit < 0.75  # the noise is 0.58, and the mean's error 2.08


def test_one_huge_outlier_does_not_set_the_huber_losss_scale(tmp_path):
    write_label(tmp_path, lambda odd, rng: np.r_[1e9, 10 + 4 * odd[1:]])
    config = task_config(tmp_path, ["y"], tasks={"y": {"kind": "regression", "loss": "huber"}})
    assert config.tasks["y"].scale == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize("task", [{"kind": "regression"}, {"kind": "multiclass"}])
@pytest.mark.slow
def test_a_rate_that_is_far_too_high_ends_the_run_as_diverged(tmp_path, task):
    configure(tmp_path, ["stars"], tasks={"stars": task}, optimizer=ADAGRAD)
    finished = train_here(tmp_path, "optimizer.dense.lr=30")
    assert finished.code == 1
    assert "Training has diverged" in finished.stderr
    assert not list(tmp_path.glob("run/checkpoints/*/manifest.json"))


@pytest.mark.slow
def test_scores_are_calibrated_after_negatives_were_downsampled(tmp_path):
    write_label(tmp_path, lambda odd, rng: rng.random(len(odd)) < 0.02 + 0.1 * odd, rows=12_000)
    rows = pq.read_table(tmp_path / "train.parquet")
    is_kept = rows["y"].to_numpy() | (np.random.default_rng(9).random(len(rows)) < 0.1)
    pq.write_table(rows.filter(is_kept), tmp_path / "train.parquet")
    assert trained(tmp_path, {})["calibration"] > 4
    assert trained(tmp_path, {"negative_rate": 0.1})["calibration"] == pytest.approx(1, abs=0.2)
    # Rows that are held out of the training files are downsampled too.
    held_out = trained(tmp_path, {"negative_rate": 0.1}, data={"valid": [], "valid_share": 0.3})
    assert held_out["calibration"] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("best", "key", "pick"),
    [
        ("auto", "rmse", min),
        ("reaction/accuracy", "reaction/accuracy", max),
        ("ndcg@3",) * 2 + (max,),
    ],
)
@pytest.mark.slow
def test_any_metric_chooses_the_best_checkpoint(tmp_path, best, key, pick):
    configure(tmp_path, ["stars", "reaction"], data={"group": "user"}, checkpoint={"best": best})
    stopping = "train.early_stopping.patience=9", "train.eval_every_steps=2"
    stopping += ("optimizer.dense={name: adagrad, lr: 0.05}",)
    finished = train_here(tmp_path, *stopping)
    lines = [line for line in finished.metrics() if "valid/rows" in line]
    assert finished.summary()["best_step"] == pick(lines, key=lambda x: x[f"valid/{key}"])["step"]
    assert len({line[f"valid/{key}"] for line in lines}) > 1
    assert finished.summary()["samples"] == 400
    assert "RMSE" in finished.output()


@pytest.mark.slow
def test_a_resume_keeps_what_was_fitted_and_refuses_another_task(tmp_path):
    configure(tmp_path, ["stars", "reaction", "liked"])
    assert "has 3 classes: like, none, wow" in train_here(tmp_path, "train.max_steps=2").output()
    resumed = train_here(tmp_path, "train.max_steps=4")
    assert "Resumed from step 2" in resumed.output()
    assert "has 3 classes" not in resumed.output()
    for key, value in {"stars.loss": "huber", "stars.scale": 7, "liked.kind": "regression"}.items():
        assert (
            f"tasks.{key}: the checkpoint has"
            in train_here(tmp_path, f"tasks.{key}={value}").refusal()
        )


@pytest.mark.parametrize("model", ["deepfm", "mmoe"])
@pytest.mark.slow
def test_a_warm_start_keeps_the_heads_that_still_fit_and_their_scores(tmp_path, model):
    configure(tmp_path, ["stars", "reaction", "views", "minutes"], model={"name": model})
    train_here(tmp_path, "run.dir=first", "train.max_steps=3").output()
    rows = outcomes(300, seed=5).to_pandas()
    rows["reaction"] = rows["reaction"].replace({"like": "angry"})
    rows["minutes"] *= 60
    rows.to_parquet(tmp_path / "train.parquet")
    tasks = {"views": {"kind": "regression", "loss": "squared"}}
    labels = ["liked", "reaction", "views", "minutes", "stars"]
    configure(tmp_path, labels, model={"name": model}, tasks=tasks)
    second = train_here(tmp_path, "run.init_from=first", *STILL)
    assert (
        "kept reaction, minutes, stars; fresh liked (new), views (its loss was" in second.output()
    )
    assert "tasks.reaction has new classes, which start fresh: angry" in second.output()
    assert "tasks.minutes had the center" in second.output()

    before, after = (
        shardline.load(tmp_path / x, device="cpu").predict(rows) for x in ("first", "run")
    )
    np.testing.assert_allclose(after["score_stars"], before["score_stars"], rtol=1e-5)
    odds = [x["score_reaction_like"] / x["score_reaction_wow"] for x in (before, after)]
    np.testing.assert_allclose(*odds, rtol=1e-4)
    np.testing.assert_allclose(after["score_minutes"], 60 * before["score_minutes"], rtol=0.1)


def test_a_config_with_only_binary_labels_is_saved_as_before(tmp_path):
    configure(tmp_path, ["liked"])
    train_here(tmp_path, "train.max_steps=1").output()
    manifest = read_manifest(committed(tmp_path / "run" / "checkpoints")[-1])
    assert (manifest.format, manifest.config["checkpoint"]["best"]) == (1, "auc")
    assert "tasks" not in manifest.config
