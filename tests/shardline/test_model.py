"""The Python interface."""

import gc
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import shardline
from tests.support.scoring import Trained, as_tensor, assert_scores, rich_config
from trainer.data.discovery.opening import checked_files
from trainer.data.sources.options import ReadOptions
from trainer.inference.inputs.reading import for_prediction, read_options

TARGETS = ["label", "liked", "importance"]


@pytest.fixture(scope="module")
def model(trained):
    return shardline.load(trained.checkpoint.parent, device="cpu", storage={"item": "disk"})


def test_predict_on_an_arrow_table_needs_no_labels(model, trained):
    scores = model.predict(trained.rows.drop_columns(TARGETS), keep=["item", "tags"])
    assert (model.step, model.labels) == (5, ("label", "liked"))
    assert scores.column_names == ["item", "tags", "score", "score_label", "score_liked"]
    assert scores.select(["item", "tags"]) == trained.rows.select(["item", "tags"])
    assert scores["score"] == scores["score_label"]
    assert_scores(as_tensor(scores), trained.expected)


def test_predict_on_a_data_frame_returns_one_with_its_index_and_its_types(model, trained):
    frame = trained.rows.to_pandas()  # in which the users' gaps make them floats
    frame = frame.set_axis([n // 2 for n in range(200)][::-1]).rename(columns={"item": " Item"})
    frame = frame.astype({" Item": "category", "flag": "Int8"}).assign(unrelated=object())
    scores = model.predict(frame, keep=pd.Index(["flag", "unrelated"]))
    pd.testing.assert_frame_equal(scores.iloc[:, :2], frame[["flag", "unrelated"]])
    assert_scores(as_tensor(pa.Table.from_pandas(scores.iloc[:, 2:])), trained.expected)


def test_predict_takes_chunked_tables_streams_dicts_and_no_rows(model, trained):
    chunked = pa.Table.from_batches(trained.rows.to_batches(7)).slice(3)
    for data in (chunked, chunked.to_reader(), chunked.to_pydict()):
        assert_scores(as_tensor(model.predict(data)), trained.expected[3:])
    assert model.predict(trained.rows.slice(0, 0)).shape == (0, 3)
    assert model.predict(trained.rows.to_pandas()[:0], keep="user").shape == (0, 4)


def test_a_table_or_a_file_may_lack_the_runs_optional_columns(tmp_path):
    optional = ["price", "recent", "recency"]
    trained = Trained.alone(rich_config(tmp_path, data={"optional": optional}), steps=1)
    model = shardline.load(trained.checkpoint.parent, device="cpu")
    lacking = empty = trained.rows.drop_columns(optional)
    for name in optional:
        empty = empty.append_column(name, pa.nulls(len(empty), trained.rows[name].type))
    assert model.predict(lacking) == model.predict(empty) != model.predict(trained.rows)
    assert model.evaluate(lacking) == model.evaluate(empty)

    pq.write_table(lacking, path := tmp_path / "old.parquet")
    options = read_options(trained.saved, ReadOptions())
    encoder = for_prediction(trained.saved)
    (file,) = checked_files([str(path)], options, encoder, "data", print)
    assert not next(file.read(encoder))["dense0"].is_nan().false_count


def test_threads_get_their_own_scores(model, trained):
    with ThreadPoolExecutor(4) as threads:
        parts = list(threads.map(model.predict, trained.rows.to_batches(50)))
    assert_scores(as_tensor(pa.concat_tables(parts)), trained.expected)


def test_a_model_scores_in_inference_mode(model, trained):
    with torch.inference_mode():
        assert_scores(as_tensor(model.predict(trained.rows)), trained.expected)


def assert_a_fork_scores(trained, get_model):
    def child():
        model = get_model()
        assert_scores(as_tensor(model.predict(trained.rows)), trained.expected)
        assert model.evaluate(trained.rows)["auc"] == pytest.approx(trained.valid["auc"], abs=1e-6)

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


@pytest.mark.parametrize("inherited", [True, False])
def test_a_forks_threads_may_all_start_at_once(model, trained, monkeypatch, inherited):
    if not inherited:
        monkeypatch.setattr("shardline.loading._LOADED", set())
    together, ids = threading.Barrier(4), torch.arange(300)

    def first_use(_):
        together.wait()
        return ids.unique(return_inverse=True)

    def get_model():
        own = model if inherited else shardline.load(trained.checkpoint, device="cpu")
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(first_use, range(4)))
        return own

    for _ in range(10):  # a race does not show every time
        assert_a_fork_scores(trained, get_model)


def test_a_fork_scores_after_its_parent_did_on_several_threads(model, trained):
    torch.set_num_threads(2)
    try:
        model.predict(trained.rows)
        assert_a_fork_scores(trained, lambda: model)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_a_fork_scores_while_another_thread_holds_the_models_lock(model, trained, monkeypatch):
    scoring, forked, logits = threading.Event(), threading.Event(), model._scorer.dense.logits

    def held_back_once(*inputs):
        if not scoring.is_set():
            scoring.set()
            forked.wait()
        return logits(*inputs)

    monkeypatch.setattr(model._scorer.dense, "logits", held_back_once)
    with ThreadPoolExecutor(1) as thread:
        scores = thread.submit(model.predict, trained.rows)
        try:
            assert scoring.wait(120)
            assert_a_fork_scores(trained, lambda: model)
        finally:
            forked.set()
    assert_scores(as_tensor(scores.result()), trained.expected)


def test_a_model_that_is_dropped_is_freed_at_once(trained):
    model = shardline.load(trained.checkpoint, device="cpu", storage={"item": "host"})
    model.predict(trained.rows)
    source = weakref.ref(model._scorer._sources["device0"])
    gc.disable()
    try:
        del model
        assert source() is None
    finally:
        gc.enable()


def test_evaluate_gives_the_runs_metrics_or_does_without_its_columns(model, trained):
    metrics = model.evaluate(trained.rows)["labels"]["liked"]
    assert metrics == pytest.approx(trained.valid["labels"]["liked"], abs=1e-6)
    bare = model.evaluate(trained.rows.drop_columns("importance"), sample_weight="", group="")
    assert "gauc" not in bare
    assert bare["auc"] != trained.valid["auc"]


def test_a_mistake_is_named_and_leaves_the_model_usable(model, trained):
    columns = trained.rows.to_pydict()
    mistakes = {
        "has no column 'tags'": trained.rows.drop_columns("tags"),
        "row 200, column 'flag': 2 is out of range": columns | {"flag": [0] * 199 + [2]},
        "column 'user': its values are not of one type": columns | {"user": [1, "a"] * 100},
        "different lengths": columns | {"user": [1]},
    }
    for message, data in mistakes.items():
        with pytest.raises(shardline.UserError, match=message):
            model.predict(data)
    with pytest.raises(shardline.UserError, match="'Score' cannot be kept"):
        model.predict(columns | {"Score": [0] * 200}, keep="Score")
    with pytest.raises(TypeError, match="not str"):
        model.predict("clicks.parquet")
    assert_scores(as_tensor(model.predict(columns)), trained.expected)


def test_load_names_a_bad_option_and_a_folder_with_no_checkpoint(tmp_path):
    with pytest.raises(shardline.UserError, match="batch_size: it should be greater than 0, not 0"):
        shardline.load(tmp_path, batch_size=0)
    with pytest.raises(shardline.UserError, match=f"there is no checkpoint in {tmp_path}"):
        shardline.load(tmp_path)


@pytest.fixture(scope="module")
def notated_model(notated):
    return shardline.load(notated.checkpoint, device="cpu")


@pytest.mark.parametrize(
    "user", ["123", 123, 123.0, np.int64(123), np.array(123), pa.scalar(123), None]
)
def test_a_single_value_in_a_dict_stands_for_every_row(model, trained, user):
    candidates = trained.rows[:3].to_pydict() | {"price": 2.5, "item": "abc"}
    repeated = {
        "user": [None if user is None else 123] * 3,
        "price": [2.5] * 3,
        "item": ["abc"] * 3,
    }
    found = model.predict(candidates | {"user": user}, keep="item")
    assert found == model.predict(candidates | repeated, keep="item")


def test_a_dict_of_single_values_is_one_row_and_lists_must_be_of_one_length(notated_model):
    row = {"user": "123", "item": "a", "flag": 1, "price": 2, "tags": "[1, 2]", "genres": "War"}
    row |= {"history": "a:1|b:2", "taste": "1|2|3|4|5"}
    assert notated_model.predict(row) == notated_model.predict({k: [v] for k, v in row.items()})
    with pytest.raises(shardline.UserError, match="'user' has 2, 'item' has 3"):
        notated_model.predict(row | {"user": [1, 2], "item": [1, 2, 3]})


def test_vectors_may_be_a_matrix(notated_model, notated):
    rows = notated.rows[1:9].to_pydict()
    found = notated_model.predict(rows | {"taste": np.array(rows["taste"])})
    assert_scores(as_tensor(found), notated.expected[1:9])


def test_one_request_with_another_separator_is_refused(notated_model, notated):
    row = notated.rows[:1].to_pydict()
    expected = notated_model.predict(row | {"genres": "Sci Fi|War"})
    with pytest.raises(shardline.UserError, match=r"'genres'.*joined by ','.*`separator`"):
        notated_model.predict(row | {"genres": "Sci Fi,War"})
    assert notated_model.predict(row | {"genres": "Sci Fi,War"}, separator=",") == expected
    for title in ("Sci Fi", "[Rec, the movie]"):
        assert notated_model.predict(row | {"genres": title}) != expected
    assert len(notated_model.predict(row | {"genres": "Sci Fi,War"}, separator="|")) == 1


def test_signed_labels_give_the_metrics_of_0_and_1(model, trained):
    frame = trained.rows.to_pandas()
    assert model.evaluate(frame.assign(label=2 * frame["label"] - 1)) == model.evaluate(frame)
