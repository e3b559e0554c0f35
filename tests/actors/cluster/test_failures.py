"""Workers and scorers that raise, abort, die or get stuck, on an embedded cluster."""

import ctypes
import operator
import os
import signal
import sys
import time
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from functools import partial, reduce
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from actors.score.scorer import OUTPUT_ROWS
from actors.score.scorer_group import ScorerGroup
from tests.support.errands import SECRET, driver_process, embedded, joined_workers
from tests.support.samples import click_config, clicks, files_at, write_clicks
from tests.support.scoring import Trained
from trainer.core import stalls
from trainer.core.errors import RunError, WorkerLostError
from trainer.core.sections.cluster import ClusterConfig
from trainer.data.sources.conversion import convert
from trainer.data.transforms.encoder import Encoder
from trainer.inference.inputs.shares import shares
from trainer.inference.options import Options

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

TIMEOUT = 5
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def in_driver():
    with driver_process() as run:
        yield run


def failure_of(calls, wait):
    with pytest.raises(RunError) as caught:
        wait()
    is_lost = isinstance(caught.value, WorkerLostError)
    return SimpleNamespace(is_lost=is_lost, text=str(caught.value), logs=calls.failure_logs())


def failure_in(calls, function):
    return failure_of(calls, lambda: calls.each("run", function))


def all_reduce(comm, size=100):
    values = torch.ones(size, device=comm.device)
    comm.all_reduce(values)
    return values.sum().item()


@pytest.mark.parametrize("device", DEVICES)
def test_program_error_in_a_collective_is_not_a_lost_worker_and_keeps_its_traceback(
    in_driver, device
):
    def wrong_splits(comm):
        comm.all_to_all(torch.ones(4, device=comm.device), [2, 3], [2, 2])

    def out_of_memory(comm):
        if comm.rank == 1:
            torch.empty(2**46, device=comm.device)
        all_reduce(comm)

    def story():
        with joined_workers(device=device) as calls:
            return failure_in(calls(), wrong_splits), failure_in(calls(), out_of_memory)

    splits, memory = in_driver(story)
    assert not splits.is_lost
    assert "in wrong_splits" in splits.text
    assert splits.text.endswith("Split sizes doesn't match total dim 0 size")
    assert not memory.is_lost
    assert memory.text.startswith("Worker 1 failed")
    assert "can't allocate memory" in memory.text or "CUDA out of memory" in memory.text
    assert list(memory.logs) == [1]
    assert "in out_of_memory" in memory.logs[1]


def test_program_error_is_the_root_cause_of_a_peers_earlier_broken_collective(in_driver):
    def second_raises(comm):
        yield "a report, behind which the second worker's error waits"
        if comm.rank == 1:
            raise KeyError("a planted fault")
        torch.distributed.group.WORLD.set_timeout(timedelta(seconds=1))
        all_reduce(comm)

    def story():
        with joined_workers() as make_calls:
            calls = make_calls()
            first, _ = calls.send("stream", second_raises)
            calls.next_item(*calls.ready([first]), 0)
            return failure_of(calls, lambda: calls.next_item(*calls.ready([first]), 0))

    failure = in_driver(story)
    assert not failure.is_lost
    assert failure.text.startswith("Worker 1 failed")
    assert failure.text.endswith("KeyError: 'a planted fault'")
    assert "An exchange between workers failed" in failure.logs[0]


def test_abort_by_a_mismatched_collective_is_explained_from_the_log(in_driver):
    def story():
        with joined_workers() as calls:
            return failure_in(calls(), lambda comm: all_reduce(comm, 100 + 100 * comm.rank))

    failure = in_driver(story)
    assert not failure.is_lost
    assert failure.text.startswith("Worker 0 aborted: [enforce fail")
    assert failure.text.endswith("Is there a distributed collective mismatch in your code?")


@pytest.mark.parametrize("device", DEVICES)
def test_killed_worker_is_named_and_its_log_tail_is_kept_without_secrets(in_driver, device):
    def second_dies(comm):
        all_reduce(comm)
        if comm.rank == 1:
            print("filler\n" * 100_000, f"signing with {SECRET}", flush=True)
            print("last words", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        all_reduce(comm)

    def story():
        with joined_workers(device=device) as calls:
            return failure_in(calls(), second_dies)

    failure = in_driver(story)
    assert failure.is_lost
    assert failure.text.startswith("Worker 1 was lost: ")
    assert "signing with <AWS_SECRET_ACCESS_KEY>\n--- stderr ---" in failure.logs[1]
    assert "last words" in failure.logs[1]
    assert len(failure.logs[1]) < 140_000


def test_crash_on_another_node_is_a_lost_worker_that_names_the_signal(in_driver):
    def story():
        with (
            joined_workers(1) as calls,
            patch("ray.runtime_context.RuntimeContext.get_node_id", return_value="the head"),
            patch("actors.cluster.logs.FETCH_SECONDS", 200),
        ):
            return failure_in(calls(), lambda _: ctypes.string_at(0))

    failure = in_driver(story)
    assert (failure.is_lost, failure.text) == (True, "Worker 0 was lost: Segmentation fault")
    assert "in string_at" in failure.logs[0]


@pytest.mark.gpu
def test_nccl_watchdog_abort_is_a_lost_worker_that_names_the_timeout(in_driver):
    def second_stays_away(comm):
        all_reduce(comm)
        if comm.rank == 0:
            all_reduce(comm)
        time.sleep(300)

    def story():
        with joined_workers(device="cuda", timeout_seconds=15) as calls:
            patient = calls(timeout_seconds=280, heartbeat_seconds=280)
            return failure_in(patient, second_stays_away)

    failure = in_driver(story)
    assert failure.is_lost, failure.text
    assert "timeout" in failure.text, failure.logs
    assert "frame #" not in failure.text


@pytest.mark.gpu
def test_bad_index_in_a_kernel_is_not_a_lost_worker(in_driver):
    def bad_index(comm):
        if comm.rank == 1:
            values = torch.ones(4, device=comm.device)
            values[torch.tensor([9], device=comm.device)].item()
        all_reduce(comm)

    def story():
        with joined_workers(device="cuda") as calls:
            return failure_in(calls(), bad_index)

    failure = in_driver(story)
    assert not failure.is_lost, failure.text
    assert "device-side assert" in failure.text


def test_busy_call_outlasts_the_timeout_but_a_stuck_conversion_times_out(in_driver, tmp_path):
    config = click_config(write_clicks(tmp_path / "clicks.parquet", 10))
    encoder = Encoder.of(config.data_spec)
    clicks(10).to_pandas().to_json(path := tmp_path / "day.jsonl", orient="records", lines=True)
    files = [replace(file, version=None) for file in files_at([str(path)], encoder)]
    path.unlink()
    os.mkfifo(path)  # to open it blocks, as on a dead mount

    job = partial(convert, files[0], encoder, str(tmp_path))

    def compute(_):
        deadline = time.monotonic() + TIMEOUT + 2
        while time.monotonic() < deadline:
            torch.ones(1000).sum()
        return "done"

    def story():
        with joined_workers(1) as make_calls:
            calls = make_calls(timeout_seconds=TIMEOUT)
            long = calls.each("run", compute)
            return long, failure_of(calls, lambda: calls.each("prepare_data", [job]))

    long, stuck = in_driver(story)
    assert long == ["done"]
    assert stuck.is_lost
    assert stuck.text.startswith("Worker 0 has made no progress in prepare_data for ")
    assert "trainer/data/sources/conversion.py" in stuck.logs[0]


def test_spinning_batch_and_undelivered_call_time_out(in_driver, tmp_path):
    def spin(_):
        stalls.next_batch()
        while not (tmp_path / "enough").exists():
            sum(range(10_000))

    class NeverArrives:
        def __reduce__(self):
            return time.sleep, (600,)

    def story():
        with joined_workers(1) as calls:
            spinning = failure_in(calls(timeout_seconds=TIMEOUT), spin)
            (tmp_path / "enough").touch()
            calls().each("run", bool)  # once the spinning has ended
            return spinning, failure_in(calls(timeout_seconds=TIMEOUT), NeverArrives())

    spinning, unanswered = in_driver(story)
    assert spinning.is_lost
    assert "no progress in run" in spinning.text
    assert unanswered.is_lost
    assert "with a call unanswered" in unanswered.text


def test_lost_scorers_shares_are_redone_and_a_share_that_keeps_killing_ends_the_job(
    in_driver, tmp_path
):
    model = {"name": "tests.support.own_models:Deadly", "folder": str(tmp_path)}
    config = click_config(
        write_clicks(tmp_path / "clicks.parquet", 80),
        data={"dense_transform": "none"},
        model=model | {"bottom": None, "top": None},
    )
    saved = Trained.alone(config).saved
    # Four shares of two results each. The first is deadly after its first result.
    size = OUTPUT_ROWS + 30_000
    rows = clicks(1000).take(np.random.default_rng(0).integers(1000, size=4 * size))
    prices = np.where(np.arange(len(rows)) == size - 1, -1.0, 1.0)
    pq.write_table(rows.set_column(1, "price", [prices]), path := tmp_path / "day.parquet")
    encoder = Encoder.of(config.data_spec)
    dealt = shares(files_at([str(path)], encoder), 4)
    said = []
    terminal = SimpleNamespace(warn=said.append, scorers=lambda *plan: None)

    def predict(group, after_first=lambda: None):
        results = group.in_order(dealt, "predict", encoder.only_inputs())
        first = next(results)
        after_first()
        return pa.Table.from_batches([first, *results])

    def evaluate(group):
        reports = group.in_order(dealt, "evaluate", encoder, config.data, None)
        return reduce(operator.add, reports).metrics(config.data)

    def story():
        cluster = ClusterConfig(workers=2, max_restarts=2)
        options = Options(device="cpu", batch_size=1024)
        with closing(ScorerGroup(cluster, embedded(), saved, options, terminal)) as group:
            group.start()
            calm = predict(group), evaluate(group)
            (tmp_path / "1.trap").touch()
            scores = predict(group, (tmp_path / "spring").touch)
            (tmp_path / "2.trap").touch()
            metrics = evaluate(group)
            for number in range(10):
                (tmp_path / f"{number}.trap").touch()
            with pytest.raises(RunError) as ended:
                evaluate(group)
        return calm, (scores, metrics), said, ended.value

    calm, disturbed, said, ended = in_driver(story)
    assert (len(calm[0]), calm[1]["rows"]) == (4 * size, 4 * size)
    assert disturbed == calm
    sequels = ["Scoring goes on with 1.", "Starting new scorers."]
    assert [warning.splitlines()[-1] for warning in said] == 2 * sequels
    assert "lost 3 times with no result in between" in str(ended)
    assert len(list(tmp_path.glob("*.trap"))) == 10 - 3
