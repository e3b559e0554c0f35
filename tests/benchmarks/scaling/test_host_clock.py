import threading
import time
from unittest.mock import Mock

import torch

from benchmarks.scaling.host_clock import HostClock
from trainer.pipeline.lanes import InlineLane


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def test_the_host_clock_counts_other_threads_but_not_a_wait_that_spins():
    clock = HostClock(torch.device("cpu"))
    spun = threading.Event()
    read = threading.Event()
    thread = threading.Thread(target=lambda: (spin(0.1), spun.set(), read.wait()))
    with clock.without_waits():
        before = clock.read()
        InlineLane().wait(Mock(synchronize=lambda: spin(0.3)))
        thread.start()
        spun.wait()
        after = clock.read()
    read.set()
    assert 0.1 <= after.cpu - before.cpu < 0.3
    assert after.unwaited - before.unwaited <= after.wall - before.wall - 0.29
