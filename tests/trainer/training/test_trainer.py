import pytest
import torch

from actors.train.datasets import best_auc
from launch.config.loader import load_config
from tests.support.runs import ALONE, assert_identical, plan_for, run
from tests.support.samples import click_config, load_splits
from trainer.data.synthetic import generate
from trainer.runtime.comm import Communicator
from trainer.training.trainer import Trainer


@pytest.mark.parametrize("model", ["dlrm", "dcn_v2"])
def test_the_defaults_learn_a_planted_signal(tmp_path, model):
    config = load_config("quickstart", [f"model.name={model}"])
    config = config.model_copy(update={"data": generate(config.data, 0, tmp_path)})
    trainer = Trainer(
        config, plan_for(config, 1), load_splits(config), Communicator(torch.device("cpu"))
    )
    list(trainer.train(300))
    auc = trainer.evaluate("valid").totals.metrics()["auc"]
    assert auc > best_auc(config.data.valid[0], "click") - 0.03


@pytest.mark.parametrize(("shuffle", "steps"), [(True, 17), (False, 40)])
def test_in_memory_repeats_the_first_epochs_batches(ranks, clicks_file, shuffle, steps):
    kept = click_config(clicks_file, data={"shuffle": shuffle, "in_memory": True})
    streamed = click_config(clicks_file, data={"shuffle": shuffle})
    assert_identical(run(ranks, 2, kept, steps), run(ranks, 2, streamed, steps))


def test_another_seed_gives_another_model(ranks, clicks_file):
    first, second = (run(ranks, 1, click_config(clicks_file, run={"seed": s}), 1) for s in (0, 1))
    for name in ("user/weights", "model/top.head.weight"):
        assert not torch.allclose(first.tensors()[name], second.tensors()[name], atol=0.01)


def test_huge_infinite_and_missing_dense_values_give_a_finite_loss(tmp_path):
    lines = (
        f"{n % 2},{value},{n}" for n, value in enumerate(["-3", "1e30", "inf", "", "-inf"] * 9)
    )
    (tmp_path / "wild.csv").write_text("\n".join(["label,price,user", *lines]))
    config = click_config(
        tmp_path / "wild.csv",
        tables=dict.fromkeys(["item", "tag", "flag"]),
        features=dict.fromkeys(["history", "tags", "item", "flag"]),
    )
    (report,) = Trainer(config, plan_for(config, 1), load_splits(config), ALONE).train(5)
    assert 0 < report.loss([1]) < 1
