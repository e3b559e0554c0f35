from actors.pauses import pauses
from tests.support.samples import click_config


def test_without_validation_data_epochs_run_into_each_other():
    config = click_config("unused", data={"valid": []}, train={"epochs": 3})
    assert list(pauses(config, 10)) == [(30, True, False)]


def test_max_steps_ends_with_a_save_and_a_validation():
    config = click_config(
        "unused", train={"epochs": 3, "max_steps": 17}, checkpoint={"every_steps": 7}
    )
    expected = [(7, True, False), (10, False, True), (14, True, False), (17, True, True)]
    assert list(pauses(config, 10)) == expected


def test_max_steps_never_extends_a_run():
    assert list(pauses(click_config("unused", train={"max_steps": 99}), 10)) == [(10, True, True)]
