"""A retrieval model from Python, against the plain model's score of every pair."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import shardline
from tests.support.recommending import (
    CATALOGUE,
    MODELS,
    Retriever,
    assert_lists,
    assert_same_metrics,
)
from tests.support.retrieval import item_columns, retrieval_config, sessions, write_sessions
from trainer.inference import items


def histories(rows):
    return rows["history"].to_pylist()


def with_column(rows, name, values):
    return rows.set_column(rows.column_names.index(name), name, [values])


@pytest.mark.parametrize("name", MODELS)
def test_lists_are_the_best_unseen_items(retrievers, name):
    trained = retrievers(name)
    assert max(map(len, histories(trained.rows))) > 5  # which is the feature's max_length
    found = trained.model.recommend(trained.queries, keep="user")
    lists = {"items": pa.list_(pa.string()), "scores": pa.list_(pa.float32())}
    assert found.schema == pa.schema({"user": pa.int64()} | lists)
    assert found["user"] == trained.rows["user"]
    assert_lists(found, trained.expected, histories(trained.rows))


@pytest.mark.parametrize("name", MODELS)
def test_evaluate_gives_the_metrics_of_training(retrievers, name):
    trained = retrievers(name)
    assert_same_metrics(trained.model.evaluate(trained.rows), trained.valid)


@pytest.mark.parametrize("name", MODELS)
def test_predict_scores_each_rows_own_item(retrievers, name):
    trained = retrievers(name)
    own = pc.index_in(trained.rows["item"], CATALOGUE["item"].combine_chunks()).to_numpy()
    expected = trained.expected[np.arange(len(own)), own]
    np.testing.assert_allclose(trained.model.predict(trained.rows)["score"], expected, atol=1e-5)


def test_seen_items_are_listed_only_if_asked_and_a_list_ends_with_the_catalogue(retrievers):
    trained = retrievers("hstu")
    found = trained.model.recommend(trained.queries, top=3, include_seen=True)
    assert_lists(found, trained.expected, None, top=3)
    found = trained.model.recommend(trained.queries, top=10_000)
    assert_lists(found, trained.expected, histories(trained.rows), top=10_000)


def test_the_items_side_of_the_input_is_never_read(retrievers):
    trained = retrievers("two_tower")
    nonsense = {"item": object(), "genres": "[a, b", "price": "free"}
    frame = trained.queries.to_pandas().assign(**nonsense).set_axis(range(180, 0, -2))
    found = trained.model.recommend(frame, keep=["price"], separator="|")
    pd.testing.assert_frame_equal(found[["price"]], frame[["price"]])
    lists = pa.Table.from_pandas(found, preserve_index=False)
    assert_lists(lists, trained.expected, histories(trained.rows))
    assert trained.model.recommend(frame[:0], keep="user").shape == (0, 3)


@pytest.mark.parametrize("name", ["two_tower", "sasrec", "hstu"])
def test_unknown_ids_and_empty_histories_get_a_list_with_no_ties(retrievers, name):
    past = [[], None, ["new"], ["new", "item-3"]]
    counts = [x and [1] * len(x) for x in past]
    cold = {"user": [10**9, None, 10**9, 3], "hour": None, "history": past}
    found = retrievers(name).model.recommend(cold | {"when": counts, "rating": counts})
    assert [len(set(scores)) for scores in found["scores"].to_pylist()] == [10] * 4
    assert "item-3" not in found["items"][3].as_py()


def test_rounds_of_any_size_give_the_same_lists_and_metrics(retrievers):
    trained = retrievers("two_tower")
    model = shardline.load(trained.checkpoint, device="cpu", batch_size=7, storage={"item": "disk"})
    with (
        patch("trainer.inference.retrieval.ROUND_QUERIES", 20),
        patch("trainer.tasks.retrieval.index.ROUND_QUERIES", 8),
        patch.object(items, "PIECE_ROWS", 10),
    ):
        found = model.recommend(trained.queries[:85], keep="hour")  # the last batch is padded
        metrics = model.evaluate(trained.rows, by="genres")
    assert found["hour"] == trained.rows["hour"][:85]
    assert_lists(found, trained.expected[:85], histories(trained.rows)[:85])
    for genre, own in metrics.pop("slices")["genres"].items():
        lists = trained.rows["genres"].to_pylist()
        mask = [int(genre) in genres if genre else not genres for genres in lists]
        alone = trained.model.evaluate(trained.rows.filter(mask))
        assert {"hr@10", "ndcg@10", "mrr", "rows"} < own.keys()
        baseline = own.pop("popularity")
        assert baseline == pytest.approx({key: alone["popularity"][key] for key in baseline})
        assert own == pytest.approx({key: alone[key] for key in own})
    assert metrics.pop("ids")["history"]["missing"]["rows"] == histories(trained.rows).count([])
    assert_same_metrics(metrics, trained.valid)


def test_other_items_may_be_new_and_vectors_are_computed_once(retrievers):
    trained = retrievers("two_tower")
    model = shardline.load(trained.checkpoint, device="cpu")
    queries, stock = trained.queries[:9], pa.table(item_columns([3, 77, 5, 8, 61, 20]))
    with patch.object(items, "item_vectors", wraps=items.item_vectors) as computed:
        for _ in range(2):
            found = model.recommend(queries, top=4, items=stock.to_pydict())
            model.recommend(queries)
        model.evaluate(trained.rows)
        assert computed.call_count == 2
        fewer = model.recommend(queries, include_seen=True, items=stock[:1])
    assert_lists(found, trained.scores(queries, stock), histories(queries), 4, stock["item"])
    assert fewer["items"].to_pylist() == [["item-3"]] * 9


def test_seen_items_in_text_are_split_as_the_history_is(retrievers):
    trained = retrievers("sasrec")
    rows = with_column(trained.queries, "history", pc.binary_join(trained.rows["history"], ";"))
    with pytest.raises(shardline.UserError, match="trained on lists"):
        trained.model.recommend(rows)
    found = trained.model.recommend(rows, separator=";")
    assert_lists(found, trained.expected, histories(trained.rows))


def test_integer_ids_stay_integers_and_a_column_of_seen_items_is_read_only_for_them(tmp_path):
    for seed, split in enumerate(["train", "valid", "test"]):
        rows = sessions(90, seed)
        past = [[int(x[5:]) for x in history] for history in histories(rows)]
        rows = with_column(rows, "item", [int(x[5:]) for x in rows["item"].to_pylist()])
        rows = rows.drop_columns("history").append_column("past", [past])
        pq.write_table(rows, tmp_path / f"{split}.parquet")
    changes = {"tasks": {"item": {"items": [], "seen": "past"}}, "features": {"history": None}}
    model = Retriever.of(retrieval_config(tmp_path, "two_tower", **changes), steps=1).model

    whole = model.recommend(rows.drop_columns("past"), top=100, include_seen=True)["items"]
    assert whole.type == pa.list_(pa.int64())
    unseen = [[x for x in ids if x not in past[n]] for n, ids in enumerate(whole.to_pylist())]
    assert model.recommend(rows, top=100)["items"].to_pylist() == unseen
    assert len(model.predict(rows.drop_columns("past"))) == 90

    joined = with_column(rows, "past", ["|".join(map(str, ids)) for ids in past])
    with pytest.raises(shardline.UserError, match=r"'past': it seems to hold lists joined by '\|'"):
        model.recommend(joined)
    assert model.recommend(joined, top=100, separator="|")["items"].to_pylist() == unseen


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"top": 0}, "top: give a whole number from 1 to 10,000, not 0"),
        ({"top": 2.5}, "top: give a whole number"),
        ({"keep": "Items"}, "'Items' cannot be kept"),
        ({"items": CATALOGUE[:0]}, "the table has no rows"),
        ({"items": CATALOGUE.drop_columns("price")}, "table of items has no column 'price'"),
        ({"items": CATALOGUE.take([1, 2, 1])}, "'item-1' has several rows"),
        ({"items": with_column(CATALOGUE[:1], "genres", ["1"])}, "trained on lists"),
    ],
)
def test_a_mistake_is_named(retrievers, arguments, message):
    trained = retrievers("two_tower")
    with pytest.raises(shardline.UserError, match=message):
        trained.model.recommend(trained.queries, **arguments)


def test_vectors_that_are_not_finite_are_refused(tmp_path):
    raw = {"dense_transform": "none"}
    trained = Retriever.of(retrieval_config(write_sessions(tmp_path), "two_tower", data=raw), 1)
    with pytest.raises(shardline.UserError, match="a query vector that is not finite"):
        trained.model.recommend(with_column(trained.queries[:2], "hour", [0, np.inf]))
    stock = with_column(CATALOGUE[:2], "price", [0, np.inf])
    with pytest.raises(shardline.UserError, match="'item-1' has a vector that is not finite"):
        trained.model.recommend(trained.queries, items=stock)


def test_what_a_kind_of_model_cannot_do_is_refused(retrievers, trained):
    with pytest.raises(shardline.UserError, match="ranks given candidates"):
        shardline.load(trained.checkpoint, device="cpu").recommend(trained.rows)
    with pytest.raises(shardline.UserError, match="importance: it goes by the loss"):
        retrievers("own").model.evaluate(retrievers("own").rows, importance=True)


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("name", ["two_tower", "sasrec", "hstu"])
def test_a_gpu_gives_the_same_lists_and_scores(retrievers, name, compile):
    trained = retrievers(name)
    model = shardline.load(trained.checkpoint, device="cuda", compile=compile)
    found = model.recommend(trained.queries)
    assert_lists(found, trained.expected, histories(trained.rows), tolerance=1e-4)
    scores = (x.predict(trained.rows)["score"] for x in (model, trained.model))
    np.testing.assert_allclose(*scores, atol=1e-4)
    assert model.evaluate(trained.rows)["mrr"] == pytest.approx(trained.valid["mrr"], abs=0.01)
    with patch("trainer.inference.lists.GPU_SHARE", 0):  # the vectors then stay in RAM
        from_host = model.recommend(trained.queries, items=CATALOGUE)
    assert from_host == found
