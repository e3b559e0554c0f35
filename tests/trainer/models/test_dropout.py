"""Dropout is a function of the sample, so it keeps the promise."""

import pytest
import torch

from tests.support.runs import assert_matches_plain, run
from tests.support.samples import SEQUENCE, click_config
from trainer.models.build import build_model
from trainer.models.dropout import Dropout, SampleSeeds, number_layers, token_seeds

ROWS = 2000
WIDTH = 64


def masks(run_seed=0, step=1, layer=0, token=None, device="cpu", wrap=lambda function: function):
    layers = torch.nn.ModuleList(Dropout(0.3) for _ in range(2))
    number_layers(layers)
    rows = torch.arange(ROWS, device=device)
    source = SampleSeeds(run_seed, rows.int())

    def dropped(x, step):
        seeds = source.at(step)
        if token is not None:
            seeds = token_seeds(seeds, rows, torch.full_like(rows, token))
        return layers[layer](x, seeds)

    ones = torch.ones(ROWS, WIDTH, device=device)
    return wrap(dropped)(ones, torch.tensor(step, dtype=torch.int32, device=device))


def test_masks_have_the_rate_and_are_independent_along_every_coordinate():
    first = masks()
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert (first == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    others = masks(run_seed=1), masks(step=2), masks(layer=1), masks(token=0), masks(token=1)
    shifted = first.roll(1, 0), first.roll(1, 1)
    # The bounds are five standard deviations.
    alike = torch.stack([first, *others, *shifted]).flatten(1).corrcoef()
    assert alike.triu(1).abs().max() < 5 / (ROWS * WIDTH) ** 0.5
    assert first.T.corrcoef().triu(1).abs().max() < 5 / ROWS**0.5
    assert (first == 0).sum(1).float().var() == pytest.approx(WIDTH * 0.3 * 0.7, rel=0.16)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [lambda function: function, torch.compile])
def test_a_gpu_draws_the_same_masks(wrap):
    torch.testing.assert_close(masks(token=3, device="cuda", wrap=wrap).cpu(), masks(token=3))


def test_dropout_renames_no_weight_and_changes_no_initial_one(clicks_file):
    for name in ("mmoe", "transformer"):
        models = ({"name": name, "dropout": rate} for rate in (0, 0.5))
        configs = (click_config(clicks_file, model=x, features=SEQUENCE) for x in models)
        states = (build_model(config.model_spec).state_dict() for config in configs)
        torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["mmoe", "transformer"])
def test_any_workers_drop_what_the_plain_model_does(group, clicks_file, name):
    config = click_config(clicks_file, model={"name": name, "dropout": 0.3}, features=SEQUENCE)
    assert_matches_plain(run(*group, config, 6), config, 6)
