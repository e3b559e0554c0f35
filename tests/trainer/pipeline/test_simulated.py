"""The production stages and the real CPU kernels, on simulated lanes."""

from functools import partial
from itertools import cycle, product

import pytest
import torch

from tests.support.faults import faulty, held_back, released_early, sound, without_waits
from tests.support.retrieval import retrieval_config, write_sessions
from tests.support.runs import ALONE, assert_matches_plain, learn, plan_for, run
from tests.support.samples import load_splits
from tests.support.simulation import Race, Simulation
from trainer.training.schedules import schedule_for
from trainer.training.trainer import Trainer

OVERLAPPED = ["sync", "semi_sync", "delayed"]
STOPS = (5, 7)
ATTEMPTS = 40


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "orders"), [(1, 200), (2, 80)])
@pytest.mark.parametrize("pipeline", OVERLAPPED)
def test_no_legal_order_changes_a_bit(ranks, cases, pipeline, workers, orders):
    """Each is held to a run in order: `serial`, or one that matches the plain stale model."""
    hostile = cases(pipeline, workers)
    in_order = cases("serial" if pipeline == "sync" else pipeline, workers)
    for config, plan, _ in in_order:
        assert_matches_plain(run(ranks, workers, config, *STOPS, plan=plan), config, *STOPS)

    def work(comm):
        # Each process has seeds of its own, and some to spare, as a few give the same order.
        seeds = range(comm.rank, orders * 23 // 20, 2)
        comm = comm if workers > 1 else ALONE
        expected = [learn(Trainer(*case, comm), *STOPS) for case in in_order]
        seen = set()
        for turn, seed in enumerate(seeds):
            simulation = Simulation(seed, workers)
            learnt = learn(Trainer(*hostile[turn % 2], comm, simulation.lane), *STOPS)
            assert torch.equal(learnt, expected[turn % 2]), f"seed {seed}"
            seen.add(tuple(simulation.order))
        return seen

    assert len(set.union(*ranks.run(2, work))) >= orders


def test_an_evaluation_scores_the_same_in_any_order(cases):
    case = cases("semi_sync")[0]
    expected = Trainer(*case, ALONE).evaluate("valid").totals.metrics()
    for seed in range(5):
        trainer = Trainer(*case, ALONE, Simulation(seed).lane)
        assert trainer.evaluate("valid").totals.metrics() == expected


def outcomes(cases, fault):
    """Yield what each order learns with the fault, or None after a Race. The cases take turns."""
    for seed, case in product(range(ATTEMPTS), cases):
        with faulty(fault):
            trainer = Trainer(*case, ALONE, Simulation(seed).lane)
        try:
            yield learn(trainer, *STOPS)
        except Race:
            yield None


def is_noticed(cases, expected, fault):
    pairs = zip(outcomes(cases, fault), cycle(expected))
    return any(x is None or not torch.equal(x, right) for x, right in pairs)


def instructions_of(case):
    return sound(schedule_for(case.config.train), STOPS[0])


@pytest.mark.parametrize("pipeline", OVERLAPPED)
def test_some_order_fails_without_any_one_wait(cases, pipeline):
    both = cases(pipeline)
    expected = [learn(Trainer(*case, ALONE), *STOPS) for case in both]
    waits = {(i.lane, i.name) for i in instructions_of(both[0])[0] if i.action == "wait"}
    assert len(waits) >= 7
    for wait in sorted(waits):
        fault = partial(without_waits, chosen=lambda i, wait=wait: (i.lane, i.name) == wait)
        assert is_noticed(both, expected, fault), wait


@pytest.mark.parametrize("pipeline", OVERLAPPED)
def test_some_order_fails_without_any_one_lifetime(cases, pipeline):
    both = cases(pipeline)
    expected = [learn(Trainer(*case, ALONE), *STOPS) for case in both]
    # These have no memory of their own on a lone worker, so it is their bases that must last.
    views = {"received_sums", "received_rows", "summed_gradient"}
    views |= {"dense", "labels", "sample_weights"}
    buffers = {i.name for i in held_back(*instructions_of(both[0]))} - views
    buffers.remove("target_ids")  # only retrieval has any
    assert len(buffers) >= 12
    for name in sorted(buffers):
        fault = partial(released_early, chosen=lambda i, name=name: i.name == name)
        assert is_noticed(both, expected, fault), name


def test_retrieval_needs_its_targets_ids_to_last_and_nothing_more(tmp_path):
    config = retrieval_config(write_sessions(tmp_path), tables={"item": {"rows": 50}})
    cases = [(config, plan_for(config, 1), load_splits(config))]
    expected = [learn(Trainer(*cases[0], ALONE), *STOPS)]
    early = partial(released_early, chosen=lambda i: i.name == "target_ids")
    assert is_noticed(cases, expected, early)
    simulated = Trainer(*cases[0], ALONE, Simulation(0).lane)
    assert torch.equal(learn(simulated, *STOPS), expected[0])


def ends_in_nans(case, buffer):
    fault = partial(released_early, chosen=lambda i: i.name == buffer)
    return any(learnt.isnan().any() for learnt in outcomes([case], fault))


@pytest.mark.parametrize("pipeline", OVERLAPPED)
def test_a_divisor_freed_early_ends_in_nans(cases, pipeline):
    assert ends_in_nans(cases(pipeline)[0], "divisor")


@pytest.mark.parametrize("pipeline", OVERLAPPED)
def test_embeddings_freed_while_the_compute_lane_reads_them_end_in_nans(cases, pipeline):
    merged, direct = cases(pipeline)
    assert ends_in_nans(merged, "embeddings")
    assert ends_in_nans(direct, "sums")  # here the model reads the kernel's own output
