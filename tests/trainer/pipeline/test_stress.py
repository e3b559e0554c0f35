"""Real streams that stall at random, on a nearly full GPU whose allocator never rests."""

import random
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import pytest
import torch

from tests.support.faults import faulty, released_early
from tests.support.runs import small_segments, state_of
from tests.support.simulation import tensors_in
from trainer.pipeline.lanes import StreamLane, make_lane
from trainer.pipeline.schedule import LaneKind
from trainer.training.stages import TRAINING
from trainer.training.trainer import Trainer

pytestmark = pytest.mark.gpu

LONGEST_STALL = 20_000_000  # clock cycles: about 10 ms, which outlasts the issuing of a step
# Ids and offsets keep their protection, as bad ones would crash the process.
FLOATS = {"dense", "labels", "sample_weights", "divisor", "sums", "embeddings", "gradient"}
assert {name for stage in TRAINING for name in stage.writes} >= FLOATS
# At the other tests' brisk rates, plain SGD itself may diverge after some hundreds of steps.
STEADY = {"sparse": {"lr": 0.5}, "dense": {"lr": 0.1}}


class StressedLane(StreamLane):
    def __init__(self, device, seed):
        super().__init__(device)
        self._device, self._random = device, random.Random(seed)

    def run(self, work):
        super().run(self._disturb)
        super().run(work)

    def release(self, buffer):
        sizes = [tensor.untyped_storage().nbytes() for tensor in tensors_in(buffer.value)]
        super().release(buffer)
        self._reuse(2 * sizes)

    def _reuse(self, sizes):
        super().run(partial(self._churn, sizes))

    def _disturb(self):
        self._churn([self._random.randrange(2**21, 2**23)])
        if self._random.random() < 0.05:
            torch.cuda._sleep(self._random.randrange(LONGEST_STALL))

    def _churn(self, sizes):
        """Take blocks all at once, and set every bit, which makes a float NaN."""
        return [torch.full((size,), 255, dtype=torch.uint8, device=self._device) for size in sizes]


class StressedLaneOfGraphs(StressedLane):
    """Such a lane has no work between segments, so it takes what it has freed only in the next."""

    _freed = ()

    def run(self, work):
        super()._reuse(self._freed)
        self._freed = ()
        super().run(work)

    def _reuse(self, sizes):
        self._freed = [*self._freed, *sizes][-50:]


class Ending(NamedTuple):
    state: torch.Tensor
    losses: list[float]
    reserved: list[int]
    share_in_use: float


def train(case, steps, comm, lanes=make_lane):
    with small_segments():
        trainer = Trainer(*case, comm, lanes)
    reports = list(trainer.train(steps))
    free, total = torch.cuda.mem_get_info()
    losses, reserved = [r.totals.loss for r in reports], [r.memory.reserved for r in reports]
    return Ending(state_of(trainer), losses, reserved, 1 - free / total)


def train_under_stress(case, steps, protected, comm):
    def lanes(spec, device):
        if spec.kind is not LaneKind.STREAM:
            return make_lane(spec, device)
        stressed = StressedLaneOfGraphs if case.config.train.compile else StressedLane
        return stressed(device, f"{spec.name} {comm.rank}")

    unprotect = partial(released_early, chosen=lambda release: release.name in FLOATS)
    with ballast(comm), nullcontext() if protected else faulty(unprotect):
        return train(case, steps, comm, lanes)


@contextmanager
def ballast(comm):
    """The first worker leaves a twelfth of the GPU free, until all workers are done."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    size = max(free - total // 12, 0) if comm.rank == 0 else 0
    held = torch.empty(size, dtype=torch.uint8, device=comm.device)
    yield
    comm.all_reduce(torch.zeros(1, device=comm.device))
    torch.cuda.synchronize()
    del held
    torch.cuda.empty_cache()


def assert_stress_changes_nothing(ranks, case, steps, protected=True):
    workers = len(case.plan.machines)
    calm = ranks.run(workers, partial(train, case, steps))
    assert all(ending.state.isfinite().all() for ending in calm), "it diverges even undisturbed"
    stressed = ranks.run(workers, partial(train_under_stress, case, steps, protected))
    for expected, ending in zip(calm, stressed, strict=True):
        assert ending.share_in_use > 0.9
        assert not ending.state.isnan().any(), "the weights hold NaNs"
        assert torch.equal(ending.state, expected.state)
        assert ending.losses == expected.losses
        if not case.config.train.compile:  # graphs take their memory anew with each capture
            assert max(ending.reserved) == ending.reserved[0]


@pytest.mark.parametrize(
    ("pipeline", "workers", "steps"),
    [("semi_sync", 1, 1000), ("sync", 1, 1000), ("semi_sync", 2, 100), ("delayed", 2, 100)],
)
def test_stress_changes_no_bit_and_reserves_no_more(gpu_ranks, cases, pipeline, workers, steps):
    case = cases(pipeline, workers, "cuda", STEADY, unpooled=False)[0]
    assert_stress_changes_nothing(gpu_ranks, case, steps)


@pytest.mark.parametrize("pipeline", ["sync", "delayed"])
def test_stress_changes_no_bit_under_graphs(gpu_ranks, cases, pipeline):
    case = cases(pipeline, 1, "cuda", STEADY, unpooled=False, compile=True)[0]
    assert_stress_changes_nothing(gpu_ranks, case, 300)


@pytest.mark.parametrize("pipeline", ["sync", "semi_sync"])
def test_stress_changes_no_bit_with_host_and_disk_tiers(gpu_ranks, tiered_case, pipeline):
    assert_stress_changes_nothing(gpu_ranks, tiered_case(pipeline, 1, "cuda", STEADY), 300)


@pytest.mark.parametrize(("pipeline", "workers"), [("sync", 1), ("semi_sync", 2)])
def test_stress_changes_unpooled_features_only_by_rounding(gpu_ranks, cases, pipeline, workers):
    """The gradients of repeated ids are added in no fixed order."""
    case = cases(pipeline, workers, "cuda", STEADY)[0]
    calm = gpu_ranks.run(workers, partial(train, case, 60))
    stressed = gpu_ranks.run(workers, partial(train_under_stress, case, 60, True))
    for expected, ending in zip(calm, stressed, strict=True):
        torch.testing.assert_close(ending.state, expected.state, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("pipeline", "workers"), [("semi_sync", 1), ("sync", 1), ("semi_sync", 2)])
def test_stress_soon_fails_without_the_lifetimes(gpu_ranks, cases, pipeline, workers):
    case = cases(pipeline, workers, "cuda", STEADY, unpooled=False)[0]
    with pytest.raises(AssertionError, match="the weights hold NaNs"):
        assert_stress_changes_nothing(gpu_ranks, case, 100, protected=False)
