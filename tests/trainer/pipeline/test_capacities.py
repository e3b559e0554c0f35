import numpy as np
import torch

from trainer.pipeline.capacities import RECENT_BATCHES, Capacities


def lasting():
    return Capacities(torch.device("cpu"), lasting=True)


def test_many_noisy_counts_settle_at_once_and_constant_ones_get_no_margin():
    means = np.geomspace(0.1, 1e6, 500)
    rng, capacities, versions = np.random.default_rng(0), lasting(), []
    for _ in range(1000):
        needs = torch.tensor([8192, *rng.poisson(means)])
        sizes = capacities.fit(needs)
        assert (sizes >= needs).all()
        versions.append(capacities.version)
    assert sizes[0] == 8192
    assert sizes.sum() < 1.1 * means.sum()
    assert versions[-1] - versions[50] <= 1


def test_sizes_that_hardly_vary_get_little_room():
    capacities = lasting()
    sizes = [int(capacities.fit(torch.tensor([100_000 + n % 7 * 10]))) for n in range(50)]
    assert 100_060 <= sizes[-1] < 101_000


def test_the_room_for_one_freak_batch_is_given_back():
    capacities = lasting()
    needs = [1000] * 5 + [100_000] + [1000] * 2 * RECENT_BATCHES
    sizes = [int(capacities.fit(torch.tensor([need]))) for need in needs]
    assert sizes[4] == 1000
    assert min(sizes[5:RECENT_BATCHES]) >= 100_000
    assert sizes[-1] < 1200


def test_without_graphs_a_batch_gets_what_it_needs():
    capacities = Capacities(torch.device("cpu"), lasting=False)
    assert [capacities.fit(torch.tensor([n, 0])).tolist() for n in (9, 3)] == [[9, 1], [3, 1]]
