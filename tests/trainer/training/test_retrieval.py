"""Retrieval keeps the promise: its negatives, dropout and metrics depend on no worker."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter

from tests.support.plain_retrieval import PlainRetrieval
from tests.support.retrieval import ITEMS, retrieval_config, write_sessions
from tests.support.runs import ALONE, assert_matches_plain, assert_resumes_exactly, run
from tests.support.samples import load_splits, merged
from tests.trainer.training.test_graphs import graphed, with_lasting_sizes
from trainer.core.errors import UserError
from trainer.models.build import blank_batch, build_model, flat_inputs, shapes_of
from trainer.models.towers import query_vectors, training_vectors
from trainer.models.trial import check_own_model
from trainer.ops import sampled_softmax
from trainer.ops.sampled_softmax import Candidates, Queries
from trainer.tasks.build import build_task
from trainer.training.dense import Dense, with_any_tokens
from trainer.training.retrieval_loss import Predictions, RetrievalLoss

STEPS = 16  # an epoch has 14, of which the last is short
OWN = "tests.support.own_towers:"


def task(**keys):
    return {"tasks": {"item": keys}}


def items(**keys):
    return {"tables": {"item": keys}}


CASES = {
    "two_tower": ("two_tower", 3, items(sharding="row_wise")),
    "sasrec_on_disk": ("sasrec", 2, items(rows=500, storage="disk", sharding="row_wise")),
    "hstu_cosine": ("hstu", 3, task(temperature=0.5, in_batch=False) | items(min_count=2)),
    "full_softmax": ("sasrec", 2, task(negatives=50) | items(rows=64, sharding="data_parallel")),
    "only_in_batch": (
        "two_tower",
        1,
        task(negatives=0, logq=False)
        | items(storage="host")
        | {"data": {"sample_weight": "importance"}},
    ),
    "own": (OWN + "Towers", 2, items(rows=64, sharding="column_wise")),
    "own_history": (
        OWN + "Markov",
        2,
        task(history="history") | {"train": {"pipeline": "semi_sync"}},
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_sessions(tmp_path_factory.mktemp("sessions"))


def plain_model(config, *stops):
    return PlainRetrieval(config, load_splits(config)).train(*stops)


@pytest.mark.parametrize("case", CASES)
def test_retrieval_matches_the_plain_model(ranks, folder, case):
    model, workers, changes = CASES[case]
    config = retrieval_config(folder, model, **changes)
    outcome = run(ranks, workers, config, STEPS)
    assert_matches_plain(outcome, config, plain=plain_model(config, STEPS))


@pytest.mark.parametrize("case", ["two_tower", "hstu_cosine", "full_softmax", "own_history"])
def test_step_is_traced_whole_and_once_for_any_tokens(folder, case):
    """What a GPU compiles, without the kernels."""
    model, _, changes = CASES[case]
    config = retrieval_config(folder, model, **changes)
    dense = Dense(config, build_task(config), ALONE, config.optimizer.dense.rates(0, 1))
    counter = CompileCounter()
    traced = torch.compile(dense._predictions, backend=counter, fullgraph=True, dynamic=False)
    for tokens in (70, 90):
        with patch("trainer.training.dense.BLANK_TOKENS", tokens):
            traced(with_any_tokens(dense._blank_batch()))
    assert counter.frame_count == 1


def test_spare_tokens_reach_no_weight(ranks, folder):
    config = retrieval_config(folder, "hstu")
    with with_lasting_sizes(ranks, 2):
        outcome = run(ranks, 2, config, STEPS)
    assert_matches_plain(outcome, config, plain=plain_model(config, STEPS))


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_graphed_retrieval_matches_the_plain_model(gpu_ranks, folder, case):
    model, workers, changes = CASES[case]
    smooth = {"model": {"query": []}} if model == "two_tower" else {}  # rounding would flip a ReLU
    rates = {"sparse": {"lr": 0.003}, "dense": {"lr": 0.002}}
    long = {"train": {"compile": True, "epochs": 15}, "optimizer": rates}
    config = retrieval_config(folder, model, **merged(merged(changes, smooth), long))
    outcome = graphed(gpu_ranks, min(workers, 2), config, 100, 130, 200, least_pools=1, scored=True)
    assert_matches_plain(outcome, config, plain=plain_model(config, 100, 130, 200))
    assert outcome.valid.metrics(["item"])["rows"] == 90


def test_metrics_are_the_same_on_any_workers_and_after_a_resume(ranks, folder):
    config = retrieval_config(folder, "hstu", **items(sharding="row_wise"))
    several = assert_resumes_exactly(ranks, 3, config, 5, 9, scored=True).valid.metrics(["item"])
    alone = run(ranks, 1, config, 9, scored=True).valid.metrics(["item"])
    assert several.pop("popularity") == pytest.approx(alone.pop("popularity"))
    assert several == pytest.approx(alone)
    assert alone["rows"] == 90


@pytest.mark.parametrize("model", ["two_tower", "sasrec", "hstu"])
def test_model_learns_what_follows_an_item(ranks, folder, model):
    changes = {
        "optimizer": {
            "sparse": {"name": "adagrad", "lr": 0.3},
            "dense": {"name": "adam", "lr": 0.02},
        },
        "train": {"batch_size": 100, "epochs": 15},
        "tasks": {"item": {"negatives": ITEMS + 2, "top": [3]}},
    }
    found = run(ranks, 1, retrieval_config(folder, model, **changes), 45, scored=True).valid
    metrics = found.metrics(["item"])
    assert metrics["hr@3"] > metrics["popularity"]["hr@3"] + 0.1


@pytest.mark.parametrize("model", ["sasrec", "hstu"])
def test_query_before_a_token_is_that_of_the_history_up_to_there(folder, model):
    spec = retrieval_config(folder, model).model_spec
    shapes, network = shapes_of(spec), build_model(spec).eval()
    generator = torch.Generator().manual_seed(0)
    batch = [
        torch.randn(x.shape, generator=generator) if x.is_floating_point() else x
        for x in blank_batch(shapes, 1)
    ]
    if shapes.times:
        batch[-1] = torch.tensor([[0, 5, 90, 4000, 10**6]])
    earlier = training_vectors(network, flat_inputs(shapes, torch.float32, *batch), spec, 1).earlier
    count = len(shapes.sequences)
    for length in range(5):
        batch[2 + count : 2 + 2 * count] = [torch.tensor([length])] * count
        (query,) = query_vectors(network, flat_inputs(shapes, torch.float32, *batch), spec)
        torch.testing.assert_close(query, earlier[length])


def test_all_items_as_negatives_give_the_full_softmax(monkeypatch):
    monkeypatch.setattr(sampled_softmax, "CPU_SCORES", 1)  # so that there are several blocks
    generator = torch.Generator().manual_seed(0)
    queries, table = (torch.randn(n, 4, generator=generator).requires_grad_() for n in (300, 9))
    ids = torch.randint(9, (300,), generator=generator)
    weights = torch.rand(300, generator=generator)
    predictions = Predictions(
        Queries(queries, table[ids], ids, weights),
        torch.arange(300),
        Candidates(table, torch.arange(9), torch.zeros(9)),
    )
    loss, columns = RetrievalLoss(ALONE, 300, compiles=False)(predictions)
    expected = F.cross_entropy(queries @ table.T, ids, reduction="none")
    torch.testing.assert_close(columns, torch.stack([expected, torch.ones(300)], dim=1))
    gradients = (torch.autograd.grad(x, [queries, table]) for x in (loss, expected @ weights))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        (OWN + "Unequal", {}, "queries of width 8 and items of width 7"),
        (OWN + "Towers", task(history="history"), "must return two tensors"),
        (OWN + "Halved", {}, "has no method or module item_tower"),
    ],
)
def test_own_model_that_cannot_retrieve_is_refused(folder, model, changes, message):
    with pytest.raises(UserError, match=message):
        check_own_model(retrieval_config(folder, model, **changes).model_spec)
