from actors.train.triggers import Triggers
from tests.support.samples import click_config
from trainer.checkpoint.manifest import Progress


def listed(config, step=0):
    """Return (step, saves, validates) for each pause, with epochs of 10 steps."""
    triggers, found = Triggers(config, 10), []
    while step < triggers.last_step:
        step = triggers.next_pause(step)
        found.append((step, triggers.saves(step), triggers.validates(step)))
    return found


def test_without_validation_data_training_does_not_pause_between_epochs():
    config = click_config("unused", data={"valid": []}, train={"epochs": 3})
    assert listed(config) == [(30, True, False)]


def test_max_steps_ends_with_a_save_and_a_validation_from_any_step():
    config = click_config(
        "unused", train={"epochs": 3, "max_steps": 17}, checkpoint={"every_steps": 7}
    )
    expected = [(7, True, False), (10, False, True), (14, True, False), (17, True, True)]
    assert listed(config) == expected
    assert listed(config, 8) == expected[1:]


def test_max_steps_never_extends_a_run():
    assert listed(click_config("unused", train={"max_steps": 99})) == [(10, True, True)]


def test_patience_counts_the_validations_that_ran_since_the_best():
    train = {"epochs": 3, "eval_every_steps": 1, "early_stopping": {"patience": 3}}
    ends, best = (
        Triggers(click_config("unused", train=train), 10).ends,
        Progress(step=4, validations=1),
    )
    assert not ends(Progress(step=20, validations=4), best)
    assert ends(Progress(step=20, validations=4, valid={"auc": 0.5}), best)
    assert ends(Progress(step=21, validations=5), best)
    assert not ends(Progress(step=29, validations=9), None)
    assert ends(Progress(step=30), None)
