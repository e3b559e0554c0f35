"""What counts as a sign of progress."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from trainer.core import stalls
from trainer.training.stop_barrier import StopBarrier


def compute():
    began = time.thread_time()
    while time.thread_time() - began < 2 * stalls.LEAST_CPU_SECONDS:
        pass


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function).result()


def upload():
    on_another_thread(lambda: Path("/dev/null").write_bytes(bytes(stalls.LEAST_BYTES)))


def finish_a_file():
    with stalls.timed():
        pass


def wake_briefly():
    for _ in range(5):
        time.sleep(0.001)


def is_progress(action):
    stalls.longest_wait()
    time.sleep(0.05)
    began = time.monotonic()
    action()
    return stalls.longest_wait() <= time.monotonic() - began


@pytest.mark.parametrize("action", [compute, upload, finish_a_file])
def test_any_work_is_progress_until_the_batches_begin(action):
    barrier = StopBarrier()
    with stalls.watched("train"):
        assert is_progress(action)
        barrier.allows(1)
        assert not is_progress(action)
        assert is_progress(lambda: barrier.allows(2))
    assert (stalls.longest_wait(), stalls.slowest()) == (0, ("", ""))


def test_retrying_or_another_threads_computing_is_no_progress():
    with stalls.watched("convert"):
        assert not is_progress(wake_briefly)
        assert not is_progress(lambda: on_another_thread(compute))


def test_stuck_file_shows_while_other_work_goes_on():
    with stalls.timed(), stalls.watched("train"):
        assert not is_progress(compute)
        name, stack = stalls.slowest()
    assert name == "a checkpoint file"
    assert "in test_stuck_file_shows_while_other_work_goes_on" in stack
