from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.support.retrieval import ITEMS, item_name, retrieval_config, sessions, write_sessions
from tests.support.samples import load_splits
from trainer.core.errors import UserError
from trainer.data.catalogue import Catalogue
from trainer.data.loader.negatives import drawn
from trainer.data.transforms.encoder import Encoder
from trainer.runtime.comm import Communicator

WITHOUT_FILE = {"item": {"items": []}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_sessions(tmp_path_factory.mktemp("sessions"))


def by_id(catalogue, values):
    return dict(zip(catalogue.ids.to_pylist(), values, strict=True))


def with_items(folder, tmp_path, text, model="two_tower", **changes):
    (tmp_path / "items.csv").write_text(text)
    changes |= {"tasks": {"item": {"items": str(tmp_path / "items.csv")}}}
    return load_splits(retrieval_config(folder, model, **changes)).catalogue


@pytest.mark.parametrize("rows", [None, 7])
def test_popularity_counts_what_is_trained_on(folder, rows):
    data = {"valid": [], "valid_share": 0.2, "valid_from": "end"}
    config = retrieval_config(folder, data=data, tables={"item": {"rows": rows}})
    catalogue = Catalogue.from_bytes(load_splits(config).catalogue.to_bytes())
    trained = sessions(300)[:240].to_pydict()
    labels = Counter(trained["item"])
    events = labels + Counter(item for history in trained["history"] for item in history[-5:])
    names = list(map(item_name, range(ITEMS + 2)))
    assert by_id(catalogue, catalogue.as_label) == {name: labels[name] for name in names}
    assert by_id(catalogue, catalogue.popularity) == {name: events[name] for name in names}


def test_training_files_give_the_catalogue_that_a_file_of_their_items_does(folder):
    listed = load_splits(retrieval_config(folder, "two_tower")).catalogue
    found = load_splits(retrieval_config(folder, "two_tower", tasks=WITHOUT_FILE)).catalogue
    assert found.table.equals(listed.table.filter(listed.as_label > 0))


def test_items_that_only_a_history_has_are_in_the_catalogue(tmp_path):
    rows = {"item": [1, 2], "history": ["7|a", ""], "user": [1, 2], "hour": [0.0, 1.0]}
    pq.write_table(pa.table(rows), tmp_path / "train.parquet")
    changes = {"data": {"valid": [], "test": []}, "features": {"history": {"separator": "|"}}}
    config = retrieval_config(tmp_path, tasks=WITHOUT_FILE, **changes)
    assert sorted(load_splits(config).catalogue.ids.to_pylist()) == ["1", "2", "7", "a"]


def test_ids_in_text_keep_their_spelling(folder, tmp_path):
    features = {"item": {"separator": "none"}}
    text = "item\nitem-1\n007\n7\n7\n[7]\n"
    found = with_items(folder, tmp_path, text, "sasrec", features=features)
    assert sorted(found.ids.to_pylist()) == ["007", "7", "[7]", "item-1"]


def test_items_are_read_with_the_decimal_sign_and_without_empty_rows(folder, tmp_path):
    text = "item;genres;price\nitem-1;[1];1.234\n;;\nitem-2;[];2,5\n"
    found = with_items(folder, tmp_path, text, data={"decimal": "comma"})
    assert by_id(found, map(float, found.table["price"].to_pylist())) == {
        "item-1": 1234,
        "item-2": 2.5,
    }


@pytest.mark.parametrize(("seen", "kind"), [(7, pa.int32()), (2**40, pa.int64())])
def test_ids_keep_their_type_if_it_holds_them_all(tmp_path, seen, kind):
    rows = {"item": pa.array([1], pa.int32()), "history": [[seen]], "user": [1], "hour": [0.0]}
    pq.write_table(pa.table(rows), tmp_path / "train.parquet")
    config = retrieval_config(tmp_path, tasks=WITHOUT_FILE, data={"valid": [], "test": []})
    assert load_splits(config).catalogue.ids.equals(pa.array([1, seen], kind))


def test_seen_items_that_would_not_be_split_are_refused(tmp_path):
    rows = sessions(40)
    joined = pa.array(map("|".join, rows["history"].to_pylist()))
    pq.write_table(rows.append_column("bought", joined), tmp_path / "train.parquet")
    tasks = {"item": {"items": [], "seen": "bought"}}
    config = retrieval_config(tmp_path, tasks=tasks, data={"valid": [], "test": []})
    with pytest.raises(UserError, match=r"string_split\(bought, '\|'\)"):
        load_splits(config)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("item,genres,price\nitem-1,[1],2\nitem-1,[2],2\n", "'item-1' has several rows"),
        ("item,genres,price\nitem-1,[1],2\n,[2],2\n", "row 2, column 'item': an empty value"),
        ("item,genres,price\nitem-1,[1],2\nitem-2,[1],cheap\n", "row 2, column 'price'"),
        ("item,genres,price\n1,[1],2\n", "no label of the training files is among them"),
        ("item,genres\nitem-1,[1]\n", "price"),
        ("item,genres,price\nitem-1,1|2,2\n", "'genres': it has text"),
        ("item,genres,price\n[1 2],[1],2\n", "is a list, and not an item"),
    ],
)
def test_bad_file_of_items_is_refused(folder, tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        with_items(folder, tmp_path, text)


@pytest.mark.parametrize(("items", "count"), [(7, 5), (10, 10), (50, 3)])
def test_negatives_are_distinct_and_equally_likely(items, count):
    steps = np.stack([drawn(items, count, 1, step, range(count)) for step in range(2000)])
    assert all(len(set(step)) == count for step in steps.tolist())
    expected = 2000 * count / items
    assert np.abs(np.bincount(steps.ravel()) - expected).max() <= 4 * np.sqrt(expected)


def offered(splits, workers, step):
    """Return each (key, log q) that a step's global batch offers as a negative."""
    target = Encoder.of(splits.spec).index_of("target")
    found = []
    for rank in range(workers):
        loader = splits.loader("train", Communicator(torch.device("cpu"), rank, workers))
        loader.load_state_dict({"step": step})
        batch = next(loader.batches())
        lengths, keys = batch.bags(target)
        found += zip(keys.tolist(), batch.labels[lengths > 0, 0].tolist(), strict=True)
        assert batch.labels[lengths == 0].isinf().all()
        assert batch.sample_weights.sum() == batch.real
    return sorted(pair for pair in found if pair[1] < np.inf)


def test_a_step_offers_the_same_negatives_on_any_workers(folder):
    splits = load_splits(retrieval_config(folder, "two_tower"))
    alone = offered(splits, 1, 15)
    assert len(alone) == 23 + 11
    assert alone == offered(splits, 3, 15) != offered(splits, 1, 16)
    keys, log_q = np.array([x for x, _ in alone]), np.array([x for _, x in alone])
    labels = splits.catalogue.as_label[splits.catalogue.find(keys)]
    np.testing.assert_allclose(np.exp(log_q), 11 / (ITEMS + 2) + 23 * labels / 300, rtol=1e-5)


def test_enough_negatives_offer_each_item_once(folder):
    splits = load_splits(retrieval_config(folder, tasks={"item": {"negatives": 64}}))
    assert offered(splits, 3, 2) == [(key, 0) for key in splits.catalogue.keys.tolist()]
