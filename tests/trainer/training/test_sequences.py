"""Sequences on their way to a model: jagged, with their times and actions."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.runs import ALONE, assert_matches_plain, run, start_at
from tests.support.samples import click_config, clicks, files_at, keyed, merged, sharded
from tests.support.scoring import PLACEMENTS, Trained, assert_scores
from tests.support.tasks import dense_of
from trainer.checkpoint import compatibility
from trainer.core.errors import UserError
from trainer.data.transforms.encoder import Encoder
from trainer.export.export import write_export
from trainer.inference import importance
from trainer.ops.sequences import SequenceIds
from trainer.serving.export import Export
from trainer.training.dense import with_any_tokens


class Timely(nn.Module):
    """Weighs each item by its age and its action. It reads the padded history too."""

    def __init__(self, shapes):
        super().__init__()
        assert (shapes.times, shapes.actions) == (("history",), {"history": "rating"})
        self.head = nn.Linear(shapes.pooled + 20, 1)

    def forward(self, inputs):
        history, ratings = inputs.jagged["history"], inputs.jagged["rating"]
        ages = history.spread(history.last(history.times)) - history.times
        weights = ratings.values[:, :1] + 1 / (1 + ages.abs()[:, None])
        parts = inputs.pooled, history.sums(weights * history.values)
        return self.head(torch.cat([*parts, inputs.features["history"][:, 1]], dim=1))


@pytest.fixture(scope="module")
def events_file(tmp_path_factory):
    table, rng = clicks(300), np.random.default_rng(0)
    lengths = [len(ids) for ids in table["history"].to_pylist()]
    when = [(1_700_000_000 + rng.integers(4, size=n).cumsum()).tolist() for n in lengths]
    table = table.append_column("when", pa.array(when, pa.list_(pa.timestamp("s"))))
    table = table.append_column("rating", [[rng.integers(5, size=n) for n in lengths]])
    pq.write_table(table, path := tmp_path_factory.mktemp("events") / "events.parquet")
    return path


def timed(path, **changes):
    sequence = {"pooling": "sequence", "max_length": 4}
    usual = {
        "features": {
            "history": sequence | {"times": "when", "actions": "rating"},
            "rating": sequence | {"table": "tag"},
        },
        "model": {"name": f"{__name__}:Timely", "bottom": None, "top": None},
    }
    return click_config(path, **merged(usual, changes))


@pytest.mark.parametrize(
    "changes",
    [{"tables": sharded("row_wise", "column_wise", "data_parallel")}, keyed()],
    ids=["hashed", "keyed"],
)
def test_times_and_actions_reach_the_model_in_training(one_or_two, events_file, changes):
    config = timed(events_file, **changes)
    assert_matches_plain(run(*one_or_two, config, 7, scored=True), config, 7)


@pytest.fixture(scope="module")
def trained(events_file):
    return Trained.alone(timed(events_file))


def test_times_reach_the_model_in_a_scorer_and_in_an_export(trained, tmp_path):
    assert_scores(trained.predict(trained.scorer(PLACEMENTS["device"])), trained.expected)
    write_export(trained.saved, tmp_path, None, {}, 2**30)
    spec = json.loads((tmp_path / "spec.json").read_text())
    assert spec["format"] == 2
    times = {"name": "times:history", "shape": [None, 4], "dtype": "int64"}
    assert spec["model"]["inputs"][-1] == times
    found = Export.open(tmp_path).score(trained.rows)
    assert_scores(torch.from_numpy(found), trained.expected, 1e-5)


def test_importance_shuffles_a_history_with_its_times_and_actions(trained):
    config, rows = trained.saved.config, trained.rows
    assert importance.Input("rating", "feature") not in importance.trials(config)
    scorer = trained.scorer(PLACEMENTS["device"])
    encoder = importance.sampling(Encoder.of(config.data_spec))

    def loss(path, shuffled):
        (file,) = files_at([str(path)], encoder)
        sample = pa.concat_batches(list(file.read(encoder)))
        return importance.evaluate(scorer, shuffled, config.data, encoder, sample).totals.loss

    for name in ("history", "when", "rating"):
        moved = rows[name].take(np.roll(np.arange(len(rows)), -1))
        rows = rows.set_column(rows.column_names.index(name), name, moved)
    pq.write_table(rows, path := trained.checkpoint.parent / "moved.parquet")
    shuffled = loss(config.data.valid[0], importance.Input("history", "feature"))
    assert shuffled == pytest.approx(loss(path, None), rel=1e-7)


def test_a_resume_refuses_other_times(trained, events_file):
    for key, value in [("times", None), ("time_unit", "ms"), ("actions", None)]:
        config = timed(events_file, features={"history": {key: value}})
        with pytest.raises(UserError, match=f"features.history.{key}"):
            compatibility.check_config(config, start_at(trained.checkpoint))


def with_tokens(batch, tokens):
    """Return a batch whose sequences have so many tokens each, of which one is spare."""
    device, rows = batch.dense.device, len(batch.dense)
    offsets = torch.arange(rows + 1, device=device) * (tokens - 1) // rows
    zeros = torch.zeros(tokens, dtype=torch.int64, device=device)
    ids = [
        SequenceIds(offsets.clone(), zeros.clone(), None if x.times is None else zeros.clone())
        for x in batch.sequence_ids
    ]
    values = [x.new_empty(tokens, x.shape[1]).normal_() for x in batch.sequences]
    weights = torch.ones_like(batch.sample_weights)
    return batch._replace(sequences=values, sequence_ids=ids, sample_weights=weights)


@pytest.mark.slow
def test_the_loss_is_traced_once_for_any_number_of_tokens(events_file):
    model = {"name": "din", "softmax": True, "dropout": 0.1, "candidates": {"rating": "tags"}}
    dense = dense_of(timed(events_file, model=model), ALONE)
    counter = CompileCounterWithBackend("eager")
    traced = torch.compile(dense._eager_pass, fullgraph=True, dynamic=False, backend=counter)
    for tokens in (100, 2, 61, 245):
        batch = with_tokens(dense._blank_batch(), tokens)
        torch.testing.assert_close(traced(with_any_tokens(batch)), dense._eager_pass(batch))
    assert counter.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dlrm", "din", "transformer", f"{__name__}:Timely"])
def test_a_gpu_compiles_once_for_any_number_of_tokens(gpu_ranks, events_file, name):
    model = {"name": name} | {"din": {"candidates": {"rating": "tags"}}}.get(name, {})
    config = timed(events_file, model=model, train={"compile": True, "batch_size": 4096})

    def work(comm):
        dense = dense_of(config, comm)
        assert dense.warning is None
        with comm.device:
            blank = dense._blank_batch()
        for tokens in (2, 100, 4096, 16_001):
            batch = with_tokens(blank, tokens)
            with torch.compiler.set_stance("fail_on_recompile"):
                compiled = dense._differentiate(batch)
            with torch.compiler.set_stance("force_eager"):
                torch.testing.assert_close(compiled, dense._differentiate(batch), atol=1e-4, rtol=0)

    gpu_ranks.run(1, work)
