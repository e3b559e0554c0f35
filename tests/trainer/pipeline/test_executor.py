import itertools
import threading
import weakref
from functools import cache

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tests.support.runs import learn
from trainer.pipeline.executor import Executor
from trainer.pipeline.lanes import make_lane
from trainer.pipeline.schedule import LaneKind, LaneSpec, Row
from trainer.pipeline.stage import stage
from trainer.training.schedules import COMPUTE, DISK, EMBEDDING
from trainer.training.trainer import Trainer

OTHER = LaneSpec("other", LaneKind.STREAM)
SCHEDULE = (Row("read", 2, DISK), Row("double", 0, COMPUTE), Row("finish", 0, OTHER))


def executor(read, double=lambda x: 2 * x, finish=lambda y: y + 1, device="cpu", schedule=SCHEDULE):
    stages = (
        stage(name="read", writes=["x"])(lambda _: read()),
        stage(name="double", writes=["y"])(lambda _, x: double(x)),
        stage(name="finish", writes=["z"])(lambda _, y: finish(y)),
    )
    lanes = cache(lambda spec: make_lane(spec, torch.device(device)))
    return Executor(schedule, stages, ("z",), None, lanes)


def counter():
    numbers = itertools.count()
    return lambda: torch.tensor(next(numbers))


def test_a_drain_reads_nothing_beyond_its_batches():
    pipeline = executor(counter())
    results = [[int(z) for (z,) in pipeline.run(count)] for count in (1, 0, 5)]
    assert results == [[1], [], [3, 5, 7, 9, 11]]


def test_later_batches_are_read_on_another_thread_while_this_one_computes():
    count, third_read, threads = counter(), threading.Event(), set()

    def read():
        threads.add(threading.current_thread())
        if (number := count()) == 2:
            third_read.set()
        return number

    def double(x):
        assert third_read.wait(60)
        return 2 * x

    assert len(list(executor(read, double).run(3))) == 3
    assert threading.current_thread() not in threads


def test_a_tensor_is_released_at_its_last_use():
    inputs = []

    def double(x):
        inputs.append(weakref.ref(x))
        return 2 * x

    def finish(y):
        return torch.tensor(inputs[-1]() is None)

    one_lane = tuple(row._replace(lane=COMPUTE) for row in SCHEDULE)
    pipeline = executor(counter(), double, finish, schedule=one_lane)
    assert [bool(z) for (z,) in pipeline.run(4)] == [True] * 4


def test_looked_up_embeddings_are_freed_before_the_backward_pass(group, cases):
    ranks, workers = group
    case = cases("sync", workers, ranks.device)[0]

    def work(comm):
        sums, freed = [], []

        def watched(spec, device):
            lane = make_lane(spec, device)
            run = lane.run

            def watch(work):
                run(work)
                if work.stage.name == "look_up":
                    tensors = [x for of_sharding in work.results[0].value for x in of_sharding]
                    sums.append([StorageWeakRef(x.untyped_storage()) for x in tensors])
                elif work.stage.name == "exchange_gradients":
                    freed.append({storage.expired() for storage in sums[-1]})

            lane.run = watch if spec == EMBEDDING else run
            return lane

        learn(Trainer(*case, comm, watched), 3)
        return freed

    assert ranks.run(workers, work)[0] == [{True}] * 3


def test_an_error_on_a_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(executor(lambda: 1 / 0).run(3))


def test_a_buffer_cannot_hold_a_closure():
    with pytest.raises(AssertionError, match="only tensors"):
        list(executor(counter(), lambda x: lambda: x).run(1))


@pytest.mark.gpu
@pytest.mark.parametrize("slow", ["double", "finish"])
def test_a_slow_stream_neither_runs_early_nor_loses_its_input(slow):
    def double(x):
        torch.cuda._sleep(20_000_000 * (slow == "double"))
        return torch.full((2**20,), 2 * int(x), device="cuda")

    def finish(y):
        torch.cuda._sleep(20_000_000 * (slow == "finish"))
        return y.max() + 1

    results = list(executor(counter(), double, finish, "cuda").run(20))
    assert [int(z) for (z,) in results] == list(range(1, 41, 2))
