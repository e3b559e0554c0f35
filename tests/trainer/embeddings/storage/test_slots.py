"""Which rows a device cache evicts."""

from collections import OrderedDict

import numpy as np
import pytest
import torch

from trainer.embeddings.storage.slots import Slots

KEYS, SLOTS, BATCH, DEPTH = 20_000, 2000, 200, 3
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def power_law(steps):
    weights = 1 / np.arange(1, KEYS + 1)
    return 1 + np.random.default_rng(0).choice(KEYS, (steps, BATCH), p=weights / weights.sum())


def misses_of(slots, batches, device):
    """Return each batch's count. No row of a batch in flight may be evicted."""
    misses = []
    for step, batch in enumerate(batches):
        slots.make_room(BATCH)
        *_, moves = slots.assign(torch.from_numpy(batch).to(device))
        in_flight = batches[max(step + 1 - DEPTH, 0) : step + 1]
        assert not np.isin(moves.outgoing.cpu().numpy(), in_flight).any()
        misses.append(int(moves.incoming.count_nonzero()))
    return misses


def lru_misses(batches):
    cached, misses = OrderedDict(), []
    for batch in batches.tolist():
        misses.append(len(set(batch) - cached.keys()))
        for key in batch:
            cached[key] = cached.pop(key, None)
        while len(cached) > SLOTS:
            cached.popitem(last=False)
    return misses


@pytest.mark.parametrize("device", DEVICES)
def test_a_power_law_misses_a_tenth_less_than_under_lru(device):
    batches = power_law(300)
    found = misses_of(Slots(SLOTS, KEYS, DEPTH, torch.device(device)), batches, device)
    assert sum(found[150:]) < 0.9 * sum(lru_misses(batches)[150:])


def test_rows_that_were_hot_give_way_to_new_ones():
    old, new = np.arange(1, 1 + 2 * SLOTS).reshape(2, -1, BATCH)
    batches = np.concatenate([old] * 5 + [new[:-2]] * 30)
    assert misses_of(Slots(SLOTS, KEYS, DEPTH, torch.device("cpu")), batches, "cpu")[-8:] == [0] * 8


def test_empty_slots_are_still_taken_first_after_the_clock_wraps():
    slots = Slots(SLOTS, KEYS, DEPTH, torch.device("cpu"))
    slots._clock.fill_(-(2**30) + 1)
    batches = np.arange(1, 1 + 5 * BATCH).reshape(5, BATCH)
    assert misses_of(slots, np.concatenate([batches, batches]), "cpu") == [BATCH] * 5 + [0] * 5
