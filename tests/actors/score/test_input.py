"""`predict` and `evaluate` read files as training does, by its options or by their own flags."""

import json
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

from tests.support.command import shardline
from tests.support.scoring import Trained, as_tensor, assert_scores
from trainer.config import Config

ROWS = pd.DataFrame(
    {
        "user": [f"é{n % 7}" for n in range(40)],
        "price": [n / 4 for n in range(40)],
        "label": [n % 3 % 2 for n in range(40)],
    }
)
ODD = {"sep": ";", "decimal": ",", "encoding": "latin-1", "header": False, "index": False}
KEYS = {"format": "csv", "decimal": "comma", "encoding": "latin-1", "columns": list(ROWS)}
FLAGS = ["--format=csv", "--decimal=comma", "--encoding=latin-1", "--columns=user,price,label"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS.to_parquet("clean.parquet")
    ROWS.to_csv("odd", **ODD)


def trained_on(path, **data):
    tree = {
        "data": {"train": str(Path(path).absolute()), "label": "label", "dense": "price"} | data,
        "tables": {"t": {"rows": 100, "dim": 4, "init_scale": 0.5}},
        "features": {"user": {"table": "t"}},
        "train": {"batch_size": 8},
    }
    return Trained.alone(Config.model_validate(tree))


def predict(trained, *arguments):
    common = "--output", "scores.parquet", "--overwrite", "--device", "cpu"
    return shardline("predict", trained.checkpoint, *common, "--data", *arguments)


def scores(trained, *arguments):
    predict(trained, *arguments).output()
    return as_tensor(pq.read_table("scores.parquet"))


def metrics(trained, *arguments):
    flags = "--json", "--device", "cpu", "--data"
    return json.loads(shardline("evaluate", trained.checkpoint, *flags, *arguments).output())


def test_every_reading_option_can_be_given():
    trained = trained_on("clean.parquet")
    assert_scores(scores(trained, "odd", *FLAGS), scores(trained, "clean.parquet"))
    assert metrics(trained, "odd", *FLAGS) == metrics(trained, "clean.parquet")
    for flag in FLAGS:  # each is needed, and its absence names it
        refusal = predict(trained, "odd", *(x for x in FLAGS if x != flag)).refusal()
        assert flag.partition("=")[0] in refusal


def test_every_reading_option_is_inherited_from_the_run():
    trained = trained_on("odd", **KEYS)
    expected = scores(trained, "clean.parquet")
    assert_scores(scores(trained, "odd"), expected)
    assert metrics(trained, "odd") == metrics(trained, "clean.parquet")

    ROWS.drop(columns="label").to_csv("unlabelled", **ODD)
    assert "--columns" in predict(trained, "unlabelled").refusal()
    assert_scores(scores(trained, "unlabelled", "--columns", "user,price"), expected)
    ROWS.to_csv("other.csv")
    assert "--encoding, to utf-8" in predict(trained, "other.csv").refusal()
    assert_scores(scores(trained, "other.csv", "--encoding", "utf-8"), expected)


def test_predict_skips_bad_rows_only_when_it_is_asked_itself():
    Path("torn.csv").write_text(ROWS.to_csv(index=False) + "7\n")
    trained = trained_on("torn.csv", bad_rows="skip")
    assert metrics(trained, "torn.csv")["rows"] == 40
    assert "--skip-bad-rows" in predict(trained, "torn.csv").refusal()
    assert_scores(scores(trained, "torn.csv", "--skip-bad-rows"), scores(trained, "clean.parquet"))


def test_a_folder_of_several_formats_is_scored_in_order_with_its_kept_column():
    trained, numbered = trained_on("clean.parquet"), ROWS.assign(n=range(40))
    Path("day").mkdir()
    numbered[:10].to_parquet("day/a.parquet")
    numbered[10:20].to_csv("day/b.csv")
    numbered[20:30].to_json("day/c.jsonl", orient="records", lines=True)
    numbered[30:].reset_index(drop=True).to_orc("day/d.orc")
    Path("day/schema.pbtxt").write_text("feature {}")
    expected = scores(trained, "clean.parquet")
    assert_scores(scores(trained, "day", "--keep", "n"), expected)
    assert pq.read_table("scores.parquet")["n"].to_pylist() == list(map(str, range(40)))


@pytest.mark.parametrize("sign", [",", "^", "\x1d"])
@pytest.mark.parametrize("column", ["history", "genres"])
def test_another_separator_than_in_training_is_refused_until_it_is_given(notated, column, sign):
    frame = notated.rows.to_pandas()
    frame[column] = frame[column].str.replace("|", sign)
    frame.to_parquet("other.parquet")
    refusal = predict(notated, "other.parquet").refusal()
    assert f"column {column!r}" in refusal
    assert f"--separator {sign!r}" in refusal
    assert_scores(scores(notated, "other.parquet", "--separator", sign), notated.expected)


def test_lists_and_vectors_that_pandas_printed_are_scored_as_lists(notated):
    frame = notated.rows.to_pandas()
    frame["taste"] = notated.rows["taste"].to_pylist()
    frame.to_csv("printed.csv")
    assert_scores(scores(notated, "printed.csv"), notated.expected)
