"""A user's model with its own loss and metrics."""

import re

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F

import shardline
from tests.support.command import ROOT, write_config
from tests.support.runs import ALONE, assert_matches_plain, run
from tests.support.samples import load_splits
from tests.support.tasks import PlainTasks, dense_of, task_config, task_tree
from tests.support.without_ray import train_here
from trainer.core.errors import UserError
from trainer.models.trial import check_own_objective
from trainer.tasks.build import build_task

STEPS = 9
ROWS = 6 * 61 + 2  # of three workers, one gets only padding in the epoch's last batch


def own(name, **arguments):
    return {"name": f"tests.support.own_losses:{name}", "bottom": None, "top": None} | arguments


def auxiliary(folder, rows=ROWS, **train):
    changes = {"data": {"sample_weight": "importance"}, "train": {"log_every_steps": 1} | train}
    return task_config(folder, ["stars", "bought"], rows, model=own("Auxiliary"), **changes)


class PlainAuxiliary(PlainTasks):
    """`Auxiliary.loss` over a whole global batch, without the methods under test."""

    logged = ()

    def logits(self, dense, bags):
        return self.model(self.inputs(dense, bags))["logits"]

    def loss(self, dense, bags, labels, weights):
        outputs, stars = self.model(self.inputs(dense, bags)), self.config.tasks["stars"]
        values = stars.center + stars.scale * outputs["logits"][:, 0]
        each = F.smooth_l1_loss(values, labels[:, 0], reduction="none")
        each = each + 0.1 * (outputs["decoded"] - dense).square().sum(dim=1)
        each = each + 0.01 * self.model.head.weight.square().sum()
        total = super().loss(dense, bags, labels, weights) + weights @ each
        self.logged += (total.item() / weights.sum().item(),)
        return total


@pytest.mark.parametrize("workers", [1, 3])
def test_an_own_loss_is_optimised_and_logged_and_own_metrics_are_means(ranks, tmp_path, workers):
    config = auxiliary(tmp_path)
    plain = PlainAuxiliary(config, load_splits(config)).train(STEPS)
    outcome = run(ranks, workers, config, STEPS, scored=True)
    assert_matches_plain(outcome, config, plain=plain)
    logged = [report.loss(config.loss_weights) for report in outcome.training]
    assert logged == pytest.approx(plain.logged, rel=1e-5)

    rows, scores = pq.read_table(config.data.valid[0]).to_pandas(), plain.predictions("valid")
    positive = rows["bought"].eq(True)
    recall = np.average(scores["bought"][positive] > 0.5, weights=rows["importance"][positive])
    loaded = shardline.load(outcome.checkpoint, device="cpu")
    for metrics in (outcome.valid.metrics(config.data.label), loaded.evaluate(rows)):
        assert (metrics["error"], metrics["recall"]) == pytest.approx((metrics["mae"], recall))
    np.testing.assert_allclose(loaded.predict(rows)["score"], scores["stars"], rtol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [1, 3])
def test_an_own_loss_stays_in_the_graph_and_matches_the_plain_model(gpu_ranks, tmp_path, workers):
    steps = 80
    config = auxiliary(tmp_path, 24 * steps - 22, compile=True, batch_size=24)
    assert gpu_ranks.run(1, lambda comm: dense_of(config, comm).warning) == [None]
    plain = PlainAuxiliary(config, load_splits(config)).train(steps)
    outcome = run(gpu_ranks, workers, config, steps)
    assert_matches_plain(outcome, config, plain=plain, tolerance=1e-4)
    logged = [report.loss(config.loss_weights) for report in outcome.training]
    assert logged == pytest.approx(plain.logged, rel=1e-3)


def test_an_own_loss_compiles_as_one_graph_that_reads_no_value(tmp_path):
    config = auxiliary(tmp_path)
    dense = dense_of(config, ALONE)
    batch = dense._blank_batch()
    batch.sample_weights.fill_(1)
    traced = torch.compile(dense._eager_pass, fullgraph=True, backend="eager")
    torch.testing.assert_close(traced(batch), dense._eager_pass(batch), equal_nan=True)


@pytest.mark.slow
def test_a_run_logs_each_term_and_an_own_metric_chooses_the_best_checkpoint(tmp_path):
    tree = task_tree(tmp_path, ["stars", "bought"], model=own("Auxiliary"))
    write_config(tmp_path, tree | {"checkpoint": {"best": "min:error"}})
    assert "Did you mean 'error'" in train_here(tmp_path, "checkpoint.best=min:eror").refusal()
    finished = train_here(tmp_path, "train.early_stopping=true", "train.eval_every_steps=2")
    first, *_ = lines = finished.metrics()
    terms = [first[f"loss/{name}"] for name in ("task", "stars", "decoding", "decay")]
    assert first["loss"] == pytest.approx(sum(terms))
    assert first["train/error"] == pytest.approx(first["train/mae"])
    errors = {line["step"]: line["valid/error"] for line in lines if "valid/rows" in line}
    assert (
        finished.summary()["best_step"]
        == min(errors, key=errors.get)
        != max(errors, key=errors.get)
    )
    assert "  recall 0." in finished.output()


@pytest.mark.slow
def test_the_guides_example_trains(tmp_path):
    guide = (ROOT / "docs/guides/models.md").read_text()
    (code,) = (x for x in re.findall(r"```python\n(.*?)```", guide, re.DOTALL) if "def loss" in x)
    (tmp_path / "denoising.py").write_text(code)
    model = own("Linear") | {"name": "denoising:Denoising"}
    write_config(tmp_path, task_tree(tmp_path, ["liked"], model=model))
    assert {"loss/denoising", "train/recall"} < train_here(tmp_path).metrics()[0].keys()


@pytest.mark.slow
def test_logits_that_are_no_log_odds_are_no_divergence_under_an_own_loss(tmp_path):
    write_config(tmp_path, task_tree(tmp_path, ["liked"], model=own("Uncalibrated")))
    assert train_here(tmp_path).summary()["valid"]["logloss"] > 100


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("shape", r"loss returned shape \[3, 3\]"),
        ("float", "loss returned <class 'float'>"),
        ("detached", "a loss that has no gradient"),
        ("empty", "Clamp a count"),
        ("name", "cannot call a metric 'auc'"),
    ],
)
def test_a_mistake_in_an_own_loss_is_found_before_the_run(tmp_path, mistake, message):
    config = task_config(tmp_path, ["bought"], model=own("Mistaken", mistake=mistake))
    with pytest.raises(UserError, match=message):
        check_own_objective(config.model_spec, build_task(config), "auc")
