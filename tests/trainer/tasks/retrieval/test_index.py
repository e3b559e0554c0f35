from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.trainer.tasks.retrieval.oracle import full_list
from trainer.core.hashing import NO_INDEX
from trainer.runtime.comm import Communicator
from trainer.tasks.retrieval import index as module
from trainer.tasks.retrieval.index import ItemIndex

ITEMS, QUERIES = 301, 40
CPU = Communicator(torch.device("cpu"))
SMALL = {
    "ROUND_QUERIES": 21,
    "TILE_SCORES": {"cpu": 300, "cuda": 300},
    "TILE_ITEMS": {"cpu": 70, "cuda": 70},
}


def problem(kind):
    """Integers tie all the time. Floats have copies, and neighbours that differ in the last bit."""
    random = np.random.default_rng(0)
    if kind == "integers":
        vectors, queries = (random.integers(-1, 2, (n, 3)) for n in (ITEMS, QUERIES))
    else:
        vectors = random.normal(size=(20, 50))[random.integers(0, 20, ITEMS)]
        vectors[::3] *= 1 + 1e-7 * random.normal(size=vectors[::3].shape)
        queries = random.normal(size=(QUERIES, 50))
    seen = [random.integers(-1, ITEMS, random.integers(0, 60)) for _ in range(QUERIES)]
    seen[1], seen[2] = np.arange(ITEMS), np.arange(3, ITEMS)
    targets = random.integers(0, ITEMS, QUERIES)
    targets[0] = NO_INDEX
    return torch.tensor(vectors).float(), torch.tensor(queries).float(), seen, targets


def search(kind, k, limits, comm, on_host=False):
    """Of three workers, the second has no queries, and the third no items."""
    vectors, queries, seen, targets = problem(kind)
    first, stop = (
        [(0, 130), (130, ITEMS), (ITEMS, ITEMS)][comm.rank] if comm.size > 1 else (0, ITEMS)
    )
    rows = [slice(0, 9), slice(0, 0), slice(9, None)][comm.rank] if comm.size > 1 else slice(None)
    index = ItemIndex(vectors[first:stop].to("cpu" if on_host else comm.device), first, ITEMS, comm)
    bags = np.cumsum([0, *map(len, seen[rows])]), np.concatenate([[], *seen[rows]])
    with patch.multiple(module, **limits) if limits else nullcontext():
        _, scores, indices, _ = zip(*index.search(queries[rows], bags, k), strict=True)
        ranks = [found.ranks for found in index.search(queries[rows], bags, 2, targets[rows])]
    return torch.cat(scores), torch.cat(indices), torch.cat(ranks)


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.parametrize("limits", [{}, SMALL])
@pytest.mark.parametrize("k", [1, 7, ITEMS + 5])
def test_lists_and_ranks_equal_a_stable_sort_of_the_unseen_items(k, limits):
    vectors, queries, seen, targets = problem("integers")
    scores, indices, ranks = search("integers", k, limits, CPU)
    for row, own in enumerate(queries @ vectors.T):
        expected = full_list(own, set(seen[row]))
        assert indices[row].tolist() == (expected + [NO_INDEX] * k)[:k]
        assert scores[row].tolist() == (own[expected].tolist() + [-np.inf] * k)[:k]
        assert ranks[row] == (
            expected.index(targets[row]) if targets[row] in expected else NO_INDEX
        )


def test_ranks_agree_with_the_lists_where_scores_differ_only_by_rounding():
    vectors, queries, _, targets = problem("floats")
    scores, indices, ranks = search("floats", ITEMS, SMALL, CPU)
    pairs = zip(indices.tolist(), targets, strict=True)
    assert ranks.tolist() == [
        x.index(t) if t in x and t != NO_INDEX else NO_INDEX for x, t in pairs
    ]
    plain = (queries.double() @ vectors.double().T).gather(1, indices.clamp(min=0)).float()
    torch.testing.assert_close(
        scores[indices != NO_INDEX], plain[indices != NO_INDEX], rtol=0, atol=1e-5
    )
    assert_same(search("floats", 10, {}, CPU), (scores[:, :10], indices[:, :10], ranks))


@pytest.mark.parametrize("kind", ["integers", "floats"])
def test_answers_are_the_same_to_the_bit_on_three_workers(ranks, kind):
    each = ranks.run(3, partial(search, kind, 10, SMALL))
    assert_same(map(torch.cat, zip(*each, strict=True)), search(kind, 10, {}, CPU))


@pytest.mark.gpu
@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("limits", [{}, SMALL])
@pytest.mark.parametrize("kind", ["integers", "floats"])
def test_gpu_gives_the_cpus_answers_to_the_bit(kind, limits, on_host):
    found = search(kind, 10, limits, Communicator(torch.device("cuda")), on_host)
    assert_same(found, search(kind, 10, {}, CPU))


@pytest.mark.gpu
def test_three_gpu_workers_give_the_cpus_answers_to_the_bit(gpu_ranks):
    each = gpu_ranks.run(3, partial(search, "floats", 10, SMALL))
    assert_same(map(torch.cat, zip(*each, strict=True)), search("floats", 10, {}, CPU))
