"""Stage times, waits and the trace, on a clock that only the stages move."""

import json
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from tests.support.runs import ALONE, run
from tests.support.samples import click_config
from trainer.pipeline import timer
from trainer.pipeline.executor import Executor
from trainer.pipeline.lanes import InlineLane
from trainer.pipeline.schedule import HOST, Row
from trainer.pipeline.stage import stage
from trainer.pipeline.trace import time_metrics, trace
from trainer.training.schedules import COMPUTE, DISK
from trainer.training.stages import TRAINING


# The timer knows this stage by its declaration, whatever its name.
@stage(writes=["batch"], loads_data=True)
def load(functions):
    functions["load"]()


@stage(writes=["loss"])
def dense(functions, batch):
    functions["dense"]()


@stage(writes=["total"], collective=True)
def all_reduce(functions, loss):
    functions["all_reduce"]()


STAGES = (load, dense, all_reduce)


@pytest.fixture
def times_of(monkeypatch):
    clock = SimpleNamespace(now=0.0, time=lambda: 100 + clock.now, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timer, "time", clock)

    def taking(seconds):
        def work(*_):
            clock.now += seconds

        return work

    def times_of(reader, dense, every=1, profiled=range(0), late=0.0):
        """The host waits `late` seconds for each batch."""
        watch = timer.Stopwatch(ALONE.device, every, profiled)
        schedule = (
            Row("load", 0, reader),
            Row("dense", 0, COMPUTE),
            Row("all_reduce", 0, COMPUTE),
        )
        functions = {"load": taking(1), "dense": taking(dense), "all_reduce": taking(9 - dense)}
        lane = InlineLane()
        lane.mark, lane.wait = lambda: None, lambda _: None
        slow = SimpleNamespace(wait=taking(late), release=lane.release)
        lanes = defaultdict(lambda: lane, {HOST: slow})
        list(Executor(schedule, STAGES, ("total",), functions, lanes.__getitem__, watch).run(12))
        return watch.take()

    return times_of


def test_stages_are_means_and_the_imbalance_leaves_out_waiting_for_others(times_of):
    workers = [times_of(DISK, 2, every=5, late=0.5), times_of(DISK, 6, every=5)]
    assert [times.timed_steps for times in workers] == [2, 2]
    assert time_metrics(workers, seconds=120) == {
        "time/step_ms": 10_000,
        "time/data_wait_ms": 1000,
        "time/disk_wait_ms": 500,
        "time/device_wait_ms": 0,
        "time/imbalance": 0.5,
        "stages/load_ms": 1000,
        "stages/dense_ms": 4000,
        "stages/all_reduce_ms": 5000,
    }


def test_a_report_with_no_timed_step_has_only_the_waits(times_of):
    metrics = time_metrics([times_of(COMPUTE, 2, every=50)], 120)
    assert all(key.endswith(("step_ms", "wait_ms")) for key in metrics)


def lanes_of(events):
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    found = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        found[names[event["pid"], None], names[event["pid"], event["tid"]]].append(event)
    return found


def test_the_trace_has_the_profiled_steps_on_named_lanes(times_of):
    spans = times_of(DISK, 2, every=50, profiled=range(4, 6)).spans
    lanes = lanes_of(trace([spans])["traceEvents"])
    found = [
        (e["name"], e["args"]["step"], e["ts"], e["dur"]) for e in lanes["worker 0", "compute"]
    ]
    assert found == [
        ("dense", 4, 1e6, 2e6),
        ("all_reduce", 4, 3e6, 7e6),
        ("dense", 5, 11e6, 2e6),
        ("all_reduce", 5, 13e6, 7e6),
    ]
    assert "wait for load" in {event["name"] for event in lanes["worker 0", "host"]}


@pytest.mark.parametrize(
    ("profile", "done", "expected"),
    [
        ("true", 0, range(21, 41)),
        ({"after_steps": 0, "steps": 2}, 7, range(8, 10)),
        ("true", 30, range(32, 52)),
        ("true", 45, range(46, 52)),
        ("false", 0, range(0)),
    ],
)
def test_a_profile_follows_the_start_and_keeps_within_the_run(profile, done, expected):
    train = click_config("x", train={"profile": profile, "epochs": 3}).train
    assert train.profiled(done, epoch_steps=17) == expected


def test_a_real_run_times_every_stage_and_no_lane_does_two_things_at_once(one_or_two, clicks_file):
    ranks, workers = one_or_two
    config = click_config(clicks_file, train={"profile": {"after_steps": 3, "steps": 6}})
    reports = run(ranks, workers, config, 5, 17).training
    metrics = time_metrics(reports[-1].times, reports[-1].seconds)
    assert all(metrics[f"stages/{each.name}_ms"] >= 0 for each in TRAINING)
    assert metrics["stages/dense_ms"] > 0

    spans = [[x for report in reports for x in report.times[n].spans] for n in range(workers)]
    lanes = lanes_of(json.loads(json.dumps(trace(spans)))["traceEvents"])
    names = "host", "copy", "ids", "embedding", "compute"
    assert lanes.keys() == {(f"worker {n}", name) for n in range(workers) for name in names}
    for events in lanes.values():
        ends = torch.tensor([[e["ts"], e["ts"] + e["dur"]] for e in events], dtype=torch.float64)
        assert (ends[1:, 0] > ends[:-1, 1] - 5).all()  # microseconds, for the clocks' rounding
    dense = [e["args"]["step"] for e in lanes["worker 0", "compute"] if e["name"] == "dense"]
    assert dense == [4, 5, 6, 7, 8, 9]
