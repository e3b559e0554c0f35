"""Keyed tables after training: in scorers, in exports, and as another run's first vectors."""

import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import shardline
from tests.support import command
from tests.support.runs import ALONE, plan_for, run
from tests.support.samples import SMOOTH, click_config, clicks, keyed, load_splits
from tests.support.scoring import PLACEMENTS, Trained, assert_scores, rich_config
from trainer.checkpoint.whole_tensors import read_table
from trainer.core.hashing import text_keys
from trainer.embeddings.keyed.vocabulary import Entries
from trainer.serving.export import Export
from trainer.training.trainer import Trainer

TABLES = {
    "user": {"rows": None, "min_count": 3},
    "item": {"rows": None, "max_rows": 25},
    "tag": {"rows": None, "ids": "hash", "min_count": 20},
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, ranks):
    """Three workers have saved it, as a full save and a delta."""
    tables = {name: table | {"sharding": "row_wise"} for name, table in TABLES.items()}
    config = rich_config(tmp_path_factory.mktemp("keyed"), tables=tables, checkpoint={"keep": 1})
    outcome = run(ranks, 3, config, 3, 4, scored=True)
    return Trained(outcome.checkpoint, outcome.valid.evaluated(config.data.label))


def exported(trained, folder, *flags):
    command.shardline("export", trained.checkpoint, "--output", folder, *flags).output()
    return folder


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_scorer_gives_the_plain_models_scores(trained, placement):
    placed = PLACEMENTS[placement]
    scorer = trained.scorer(placed, [torch.device("cpu")] * len(placed.devices))
    assert_scores(trained.predict(scorer), trained.expected)


def test_every_unseen_id_gets_the_same_learnt_score(trained):
    request = {name: values[:1] * 500 for name, values in trained.rows.to_pydict().items()}
    model = shardline.load(trained.checkpoint, device="cpu")
    scores = model.predict(request | {"user": list(range(10**6, 10**6 + 500))})["score"]
    assert np.ptp(scores.to_numpy()) < 1e-7
    assert read_table(trained.checkpoint, "user")["weights"][0].abs().min() > 0


def test_predict_and_evaluate_print_each_features_share_of_unknown_ids(trained, tmp_path):
    users = np.array(trained.rows["user"].drop_null())
    share = 1 - np.isin(users, read_table(trained.checkpoint, "user")["ids"]).mean()
    data = "--data", *trained.saved.config.data.valid, "--device", "cpu"
    output = "--output", tmp_path / "scores.parquet"
    for arguments in (["predict", *output], ["evaluate"]):
        said = command.shardline(*arguments, trained.checkpoint, *data).output()
        assert f"user {share:.1%}" in said.partition("Unknown ids: ")[2]
    metrics = command.shardline("evaluate", trained.checkpoint, *data, "--json").output()
    assert json.loads(metrics)["unknown_share"] == trained.valid["unknown_share"]
    assert trained.valid["unknown_share"]["user"] == pytest.approx(share)
    assert "flag" not in trained.valid["unknown_share"]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("int8", 5e-3)])
def test_an_export_scores_as_the_model_does(trained, tmp_path, precision, tolerance):
    export = Export.open(exported(trained, tmp_path / "model", "--precision", precision))
    assert json.loads((tmp_path / "model/spec.json").read_text())["format"] == 2
    assert_scores(torch.from_numpy(export.score(trained.rows)), trained.expected, tolerance)


def test_an_exports_parquet_lists_the_real_ids(trained, tmp_path):
    folder = exported(trained, tmp_path / "model", "--parquet", "item,user")
    items = pq.read_table(folder / "item.parquet")
    assert set(items["id"].to_pylist()) < {f"item-{n}" for n in range(40)}
    order = text_keys(items["id"].combine_chunks()).argsort()
    for name, listed in (
        ("item", items.take(order)),
        ("user", pq.read_table(folder / "user.parquet")),
    ):
        table = read_table(trained.checkpoint, name)
        assert listed["embedding"].to_pylist() == table["weights"][1:].tolist()
    assert listed["id"].to_pylist() == table["ids"].tolist()


def test_listed_ids_without_a_row_get_the_unknown_one(trained, tmp_path):
    table = read_table(trained.checkpoint, "user")
    known = int(table["ids"][2])
    pq.write_table(pa.table({"user": [known, 10**9]}), tmp_path / "ids.parquet")
    flags = "--parquet", "user", "--ids", tmp_path / "ids.parquet"
    listed = pq.read_table(exported(trained, tmp_path / "model", *flags) / "user.parquet")
    assert listed.to_pydict() == {
        "id": [known, 10**9],
        "trained": [True, False],
        "embedding": table["weights"][[3, 0]].tolist(),
    }


@pytest.mark.parametrize("tier", ["device", "disk"])
def test_a_frozen_table_has_just_the_vectors_that_it_was_given(ranks, tmp_path, tier):
    pq.write_table(clicks(70), tmp_path / "clicks.parquet")
    given = pa.table({"id": ["item-1", "item-2", "7", "é"], "embedding": np.eye(4, 10).tolist()})
    pq.write_table(given, tmp_path / "vectors.parquet")
    item = {"max_rows": None, "frozen": True}
    item |= {"init_from": str(tmp_path / "vectors.parquet")}
    changes = keyed(tier, sharding=["row_wise"], tables={"item": item}, model=SMOOTH)
    outcome = run(ranks, 2, click_config(tmp_path / "clicks.parquet", **changes), 5)
    folder = exported(Trained(outcome.checkpoint), tmp_path / "model", "--parquet", "item")
    listed = pq.read_table(folder / "item.parquet", columns=["id", "embedding"])
    assert listed.to_pydict() == given.sort_by("id").to_pydict()
    assert not read_table(outcome.checkpoint, "item")["weights"][0].any()


def test_texts_last_through_evictions_resumes_and_other_plans(ranks, spread_file, tmp_path):
    changes = keyed("device", sharding=["row_wise"], model=SMOOTH, checkpoint={"keep": 1})
    config = click_config(spread_file, **changes)
    first = run(ranks, 2, config, 20, 21)
    outcome = run(ranks, 3, config, 22, 23, start=first.start())
    folder = exported(Trained(outcome.checkpoint), tmp_path / "model", "--parquet", "item")
    ids = pq.read_table(Path(folder, "item.parquet"))["id"].combine_chunks()
    assert sorted(text_keys(ids)) == read_table(outcome.checkpoint, "item")["ids"].tolist()


def test_texts_that_are_delivered_while_batches_are_in_flight_reach_their_rows(spread_file):
    config = click_config(spread_file, **keyed("device"))
    trainer = Trainer(config, plan_for(config, 1), load_splits(config), ALONE)
    store, shard = trainer.tables.admission.held["item"]
    with patch("trainer.training.trainer.TEXT_STEPS", 3):
        list(trainer.train(25))
    entries = torch.cat([*store.vocabularies[shard].with_rows()])
    keys, rows, _ = Entries.of(entries)
    assert text_keys(store.texts.get(rows.numpy())).tolist() == keys.tolist() != []
