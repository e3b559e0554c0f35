"""The graphed form of the production schedules, and what the checker refuses of it."""

import pytest

from trainer.pipeline.checker import check_run
from trainer.pipeline.compiler import RUN_AHEAD, Instruction, Segment
from trainer.pipeline.executor import checked_program
from trainer.pipeline.schedule import GRAPHS, HOST
from trainer.pipeline.stage import ScheduleError
from trainer.training.keyed_stages import keyed_results, with_keyed_stages
from trainer.training.schedules import (
    COMPUTE,
    COPY,
    SEMI_SYNC_DELAYED,
    SYNC,
    batches_held,
    rows_for,
    with_keyed_tables,
    with_peers,
    with_tiers,
)
from trainer.training.stages import RESULTS, TRAINING, made_eager, with_peer_stages
from trainer.training.tier_stages import tier_results, with_tier_stages

BATCHES = 25


def graphed(schedule, tier=None, keyed=False, eager=(), lookahead=2):
    stages, results = with_peer_stages(made_eager(TRAINING, *eager)), RESULTS
    rows = with_peers(schedule)
    if keyed:
        stages = with_keyed_stages(stages, training=True, peers=True)
    if tier:
        stages = with_tier_stages(stages, batches_held(schedule), tier == "disk")
        rows, results = with_tiers(rows, lookahead), tier_results(tier == "disk")
    if keyed:
        rows, results = with_keyed_tables(rows), results + keyed_results(True)
    return checked_program(rows_for(rows, stages), stages, results, graphed=True)


def steady_tick(program):
    """Return a tick's number and items, from its read to its delivery."""
    items = list(program.instructions(BATCHES))
    index, first = next((n, x) for n, x in enumerate(items) if isinstance(x, Segment) and x.repeats)
    deliveries = [n for n, x in enumerate(items) if x[0] == "deliver"]
    start = max(n for n in deliveries if n < index)
    return first.tick, items[start + 1 : min(n for n in deliveries if n > index)]


@pytest.mark.parametrize(
    ("schedule", "tier", "keyed"), [(SYNC, None, False), (SEMI_SYNC_DELAYED, "host", True)]
)
def test_a_tick_is_one_graph_and_the_host_waits_for_no_recent_one(schedule, tier, keyed):
    program = graphed(schedule, tier, keyed)
    tick, items = steady_tick(program)
    (segment,) = (item for item in items if isinstance(item, Segment))
    captured = {x.name: x.batch for x in segment.body if x.action == "run"}
    assert {"agree_on_sizes", "exchange_ids", "dense", "all_reduce", "update_dense"} <= {*captured}
    assert tier is None or {"assign", "swap"} <= {*captured}
    assert not keyed or {"route_keys", "admit", "reset_rows"} <= {*captured}
    for _, _, stage, batch in (x for x in items if x[:2] == ("wait", HOST)):
        assert batch - captured[stage] <= tick - RUN_AHEAD


def test_an_eager_stage_runs_between_two_graphs():
    _, items = steady_tick(graphed(SYNC, eager=["dense"]))
    runs = [x for x in items if isinstance(x, Segment) or x[:2] == ("run", GRAPHS)]
    assert [x.number if isinstance(x, Segment) else x.name for x in runs] == [0, "dense", 1]


def test_the_disks_stages_stay_out_of_the_graph():
    _, items = steady_tick(graphed(SYNC, "disk", keyed=True, lookahead=4))
    assert sum(isinstance(x, Segment) for x in items) == 1
    outside = {x.name for x in items if x[0] == "run"}
    assert {"assign", "fetch", "swap"} <= outside
    assert "dense" not in outside


def complaint(change):
    program = graphed(SYNC)
    items = list(program.instructions(BATCHES))
    index = next(n for n, x in enumerate(items) if isinstance(x, Segment) and x.repeats)
    items[index : index + 1] = change(items[index])
    with pytest.raises(ScheduleError) as error:
        check_run(items, program.declarations, BATCHES)
    return str(error.value)


@pytest.mark.parametrize(
    ("added", "message"),
    [
        (Instruction("wait", HOST, "dense", 0), "A graph cannot hold the host lane's wait"),
        (Instruction("wait", COMPUTE, "dense", -1), "which is outside it"),
        (Instruction("run", COMPUTE, "copy_in", 5), "needs the host, but is in a graph"),
        (Instruction("run", COPY, "route", 5), "A graph cannot hold the copy lane's run"),
    ],
)
def test_the_checker_refuses_what_a_replay_would_not_repeat(added, message):
    assert message in complaint(lambda segment: [segment._replace(body=(*segment.body, added))])


def test_the_checker_refuses_a_stream_that_works_in_graphs_and_beside_them():
    assert "both in graphs and outside them" in complaint(lambda segment: segment.instructions())


def test_every_wait_within_a_graph_is_needed():
    (segment,) = (x for x in steady_tick(graphed(SYNC))[1] if isinstance(x, Segment))
    waits = [x for x in segment.body if x.action == "wait"]
    assert len(waits) >= 2
    for wait in waits:
        body = tuple(x for x in segment.body if x != wait)
        assert complaint(lambda segment, body=body: [segment._replace(body=body)])
