"""`recommend`, and the other commands on a retrieval run."""

import json

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from tests.support.command import by_process, environment, shardline
from tests.support.recommending import CATALOGUE, assert_lists, assert_same_metrics

COMMON = "--output", "top.parquet", "--device", "cpu"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sasrec(retrievers, tmp_path):
    """Its queries are in `parts`, as files of 1, 0 and 89 rows."""
    trained = retrievers("sasrec")
    (tmp_path / "parts").mkdir()
    for n, rows in enumerate([slice(1), slice(0), slice(1, None)]):
        pq.write_table(trained.queries[rows], f"parts/{n}.parquet", row_group_size=40)
    return trained


def recommend(trained, *flags, data="parts"):
    return shardline("recommend", trained.checkpoint.parent, "--data", data, *COMMON, *flags)


def lists(trained, *flags, data="parts"):
    recommend(trained, "--overwrite", *flags, data=data).output()
    return pq.read_table("top.parquet")


def test_lists_are_in_the_inputs_order_from_parquet_or_text(sasrec):
    seen = sasrec.rows["history"].to_pylist()
    found = lists(sasrec, "--keep", "hour,user")
    assert found.column_names == ["hour", "user", "items", "scores"]
    assert found["hour"] == sasrec.rows["hour"]
    assert_lists(found, sasrec.expected, seen)
    assert_lists(lists(sasrec, "--top", 3, "--include-seen"), sasrec.expected, None, top=3)
    assert lists(sasrec, data="parts/1.parquet").shape == (0, 2)

    joined = pc.binary_join(sasrec.rows["history"], "|")
    csv.write_csv(sasrec.rows.select(["user", "hour"]).append_column("history", joined), "a.csv")
    assert_lists(lists(sasrec, "--separator", "|", data="a.csv"), sasrec.expected, seen)


def test_the_items_side_may_hold_nonsense_which_is_kept_as_it_is(retrievers):
    trained = retrievers("two_tower")
    rows = trained.rows.select(["user", "hour"])
    rows = rows.append_column("history", pc.binary_join(trained.rows["history"], "|"))
    for name, value in {"item": 0.5, "genres": -1, "price": "1,5 or 2.5"}.items():
        rows = rows.append_column(name, [[value] * len(rows)])
    csv.write_csv(rows, "a.csv", csv.WriteOptions(delimiter=";"))
    pq.write_table(rows, "a.parquet")
    for name in ("a.csv", "a.parquet"):
        found = lists(trained, "--separator", "|", "--keep", "price,genres", data=name)
        assert found["price"] == rows["price"]
        assert_lists(found, trained.expected, trained.rows["history"].to_pylist())


def test_items_in_stock_take_the_catalogues_place_also_in_an_export(sasrec):
    stock = CATALOGUE.select(["item"])[5:20]
    csv.write_csv(stock, "stock.csv")
    found = lists(sasrec, "--items", "stock.csv")
    seen = sasrec.rows["history"].to_pylist()
    assert_lists(found, sasrec.expected[:, 5:20], seen, ids=stock["item"])
    shardline("export", sasrec.checkpoint, "--output", "model", "--items", "stock.csv").output()
    exported = pq.read_table("model/item_vectors.parquet")["id"]
    assert sorted(exported.to_pylist()) == sorted(stock["item"].to_pylist())


def test_items_that_the_run_lacks_are_named_and_the_reading_flags_hold_for_them(sasrec, tmp_path):
    (tmp_path / "stock.csv").write_text("item\nitem-41\nSumme für alle\n", "latin-1")
    done = recommend(sasrec, "--items", "stock.csv", "--encoding", "latin-1")
    assert "lacks 1 of these 2 items, such as 'Summe für alle'" in done.output()
    assert sorted(pq.read_table("top.parquet")["items"][0].as_py()) == ["Summe für alle", "item-41"]


def test_evaluate_prints_the_runs_metrics_and_their_slices(sasrec):
    command = "evaluate", sasrec.checkpoint, "--device", "cpu"
    command += "--data", *sasrec.saved.config.data.valid
    printed = json.loads(shardline(*command, "--json").output())
    assert_same_metrics(printed, sasrec.valid | {"step": 6})
    text = shardline(*command, "--by", "genres").output()
    assert f"NDCG@10 {sasrec.valid['ndcg@10']:.4f}" in text
    heading = text.partition("By genres:\n")[2].splitlines()[0]
    assert heading.split() == ["value", "rows", "HR@10", "NDCG@10", "HR@100", "NDCG@100", "MRR"]
    assert "--importance: it goes by the loss" in shardline(*command, "--importance").refusal()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--top", 10_001], "--top"),
        (["--items", "absent.csv"], "--items: there is no data file at"),
        (["--items", "parts/0.parquet"], "has no column 'item'"),
        (["--items", "a.csv", "b.csv"], "whether 'b.csv' belongs to --items"),
        (["--output", "top.csv"], "one Parquet file"),
    ],
)
def test_a_mistake_gives_exit_code_2_and_no_file(sasrec, tmp_path, flags, message):
    assert message in recommend(sasrec, *flags).refusal()
    assert [path.name for path in tmp_path.iterdir()] == ["parts"]


def test_the_output_never_replaces_the_items(sasrec):
    pq.write_table(CATALOGUE, "top.parquet")
    refused = recommend(sasrec, "--items", "top.parquet", "--overwrite")
    assert "is among the input" in refused.refusal()


def test_a_ranking_run_has_no_items(trained):
    message = recommend(trained, data=trained.saved.config.data.valid[0]).refusal()
    assert "ranks given candidates, and cannot find any" in message
    refused = shardline("export", trained.checkpoint, "--output", "model", "--items", "a.csv")
    assert "only a retrieval model has items" in refused.refusal()


@pytest.mark.slow
def test_two_scorers_on_ray_keep_the_inputs_order(sasrec, tmp_path):
    flags = "--data", "parts", *COMMON, "--keep", "hour", "--scorers", 2
    env = environment(tmp_path / "home")
    done = by_process(tmp_path, env, "recommend", sasrec.checkpoint, *flags)
    assert "Plan: 2 scorers" in done.output()
    found = pq.read_table("top.parquet")
    assert found["hour"] == sasrec.rows["hour"]
    assert_lists(found, sasrec.expected, sasrec.rows["history"].to_pylist())
