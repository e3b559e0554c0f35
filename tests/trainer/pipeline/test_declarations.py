"""A name that refers to nothing is refused, when its stage is declared or its program built."""

from dataclasses import replace

import pytest

from trainer.pipeline.executor import checked_program
from trainer.pipeline.schedule import LaneKind, LaneSpec, Row
from trainer.pipeline.stage import Pool, ScheduleError, stage
from trainer.training import stages
from trainer.training.schedules import COMPUTE, SYNC, rows_for
from trainer.training.stages import EVALUATION, RESULTS, TRAINING


def changed(name, **fields):
    return tuple(replace(each, **fields) if each.name == name else each for each in TRAINING)


def on_lane(lane):
    return tuple(row._replace(lane=lane) if row.stage == "dense" else row for row in SYNC)


def refusal(schedule=SYNC, declared=TRAINING, results=RESULTS):
    with pytest.raises(ScheduleError) as error:
        checked_program(schedule, declared, results)
    return str(error.value)


def test_exchange_ids_with_misspelt_sizes_is_refused_as_the_host_would_not_wait_for_them():
    with pytest.raises(ScheduleError) as error:
        stage(writes=["bags"], on_host=["size"])(stages.exchange_ids.function)
    assert str(error.value) == (
        "exchange_ids has `size` in on_host, which is not a buffer that it reads."
    )


def test_a_misspelt_key_is_refused():
    with pytest.raises(TypeError, match="on_hots"):
        stage(writes=["bags"], on_hots=["sizes"])


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ({"on_host": ["result"]}, "`result` in on_host"),
        ({"on_host": "argument"}, "`a` in on_host"),
        ({"uses": ["shards"]}, "`shards` in uses, which is not a State"),
        ({"uses": [Pool("slots")]}, "`slots` in uses"),
        ({"changes": ["argumemt"]}, "`argumemt` in changes"),
        ({"changes": ["shards"]}, "`shards` in changes"),
        ({"views": {"reslut": "argument"}}, "`reslut` in views"),
        ({"views": {"result": "argumemt"}}, "`argumemt` in views"),
        ({"views": {"result": "result"}}, "`result` in views"),
        ({"parts": {"reslut": "argument"}}, "`reslut` in parts"),
        ({"parts": {"result": "argumemt"}}, "`argumemt` in parts"),
        ({"takes": {"slots": 2}}, "`slots` in takes, which is not a Pool"),
        ({"holds": [stages.SHARDS]}, "`shards` in holds, which is not a Pool"),
        ({"reads": ["one", "two"]}, "its function takes"),
    ],
)
def test_a_stage_with_an_unknown_name_cannot_be_declared(declaration, message):
    with pytest.raises(ScheduleError, match=message):

        @stage(writes=["result"], **declaration)
        def example(context, argument):
            return argument


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (
            changed("update_dense", reads=("sumed_gradient",)),
            "`sumed_gradient` is read by update_dense, but no stage writes it.",
        ),
        (
            changed("copy_out", writes=("host_logit",)),
            "`host_logits` is a result, but no stage writes it.",
        ),
        (
            changed("look_up", holds=(Pool("slot"),)),
            "`slot` is held by look_up, but no stage takes it.",
        ),
        (
            changed("update_dense", writes=("logits",)),
            "`logits` is written by dense and update_dense.",
        ),
        (
            tuple(replace(each, takes=((Pool("slots"), 1),)) for each in TRAINING),
            "`slots` is taken by read and fit_counts.",
        ),
        ((*TRAINING, stages.score), "Two stages are called dense."),
    ],
    ids=["read", "result", "held", "written twice", "taken twice", "stage twice"],
)
def test_stages_whose_names_do_not_match_make_no_program(declared, message):
    assert refusal(declared=declared) == message


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ((*SYNC, Row("sort_id", 0, COMPUTE)), "has a row for sort_id, which is not a stage"),
        (SYNC[1:], "has no row for read"),
        (on_lane("compute"), "dense is on 'compute', which is not a LaneSpec"),
        (on_lane(LaneSpec("other", "tread")), "which is not a LaneSpec with a LaneKind"),
        (on_lane(LaneSpec("copy", LaneKind.THREAD)), "Two different lanes are called copy"),
        (on_lane(LaneSpec("hots", LaneKind.HOST)), "there is only one host lane"),
    ],
    ids=["row", "no row", "lane", "kind", "two kinds", "host"],
)
def test_a_schedule_with_an_unknown_name_makes_no_program(schedule, message):
    assert message in refusal(schedule)


def test_an_evaluation_drops_the_rows_of_training_but_not_a_misspelt_one():
    schedule = rows_for((*SYNC, Row("update_shard", 0, COMPUTE)), EVALUATION)
    assert refusal(schedule, EVALUATION) == (
        "The schedule has a row for update_shard, which is not a stage."
    )
