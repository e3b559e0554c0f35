"""Expressions, fields and buckets give the samples of a file that has their results stored."""

import json
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pyarrow import feather, orc
from pydantic import ValidationError

from tests.support.command import environment
from tests.support.samples import found, load_splits, merged, read_all
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data.loader import windows
from trainer.data.sources import conversion, parquet
from trainer.runtime.comm import Communicator

ROWS = 300
DERIVE = {
    "liked": "rating >= 8",
    "hour": "hour(to_timestamp(timestamp))",
    "user_year": "concat(user_id, '_', year)",
    "price": "price / 2",
}


def ratings(rows=ROWS, seed=0):
    rng = np.random.default_rng(seed)
    return pa.table(
        {
            "rating": pa.array(rng.integers(11, size=rows), mask=rng.random(rows) < 0.3),
            "timestamp": rng.integers(1_300_000_000, 1_400_000_000, rows),
            "user_id": rng.integers(20, size=rows),
            "year": rng.integers(1990, 1995, rows),
            "price": pa.array(rng.integers(400, size=rows) / 4, mask=rng.random(rows) < 0.1),
        }
    )


def by_pandas(table):
    """The rows and columns that `DERIVE` and the filter stand for."""
    frame = table.to_pandas()
    frame["liked"] = frame.rating >= 8
    frame["hour"] = pd.to_datetime(frame.timestamp, unit="s").dt.hour
    frame["user_year"] = frame.user_id.astype(str) + "_" + frame.year.astype(str)
    frame["price"] /= 2
    return frame


def tree_for(path, **changes):
    tree = {
        "data": {
            "train": str(path),
            "derive": DERIVE,
            "where": "rating is not null",
            "label": "liked",
            "dense": ["price"],
        },
        "tables": {"t": {"rows": 1000, "dim": 4}, "band": {"rows": 4, "dim": 4}},
        "features": {
            "user_id": {"table": "t"},
            "hour": {"table": "t"},
            "user_year": {"table": "t"},
            "band": {"column": "price", "buckets": 4, "table": "band"},
        },
        "train": {"batch_size": 16},
    }
    return merged(tree, changes)


def config_for(path, **changes):
    return Config.model_validate(tree_for(path, **changes))


def stored_tree(table, path, **changes):
    """The same run on a file with the results, whose buckets are pandas' quartiles."""
    frame = by_pandas(table).dropna(subset="rating")
    edges = np.nanquantile(frame.price, [0.25, 0.5, 0.75], method="inverted_cdf")
    frame["band"] = pd.cut(frame.price, [-np.inf, *edges, np.inf], labels=False)
    frame.to_parquet(path)
    plain = {
        "data": {"derive": None, "where": None},
        "tables": {"band": {"ids": "direct"}},
        "features": {"band": {"column": None, "buckets": None}},
    }
    return tree_for(path, **merged(plain, changes))


def samples(config):
    return str(read_all(config).to_pydict())  # in which NaN equals NaN


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    path = tmp_path_factory.mktemp("stored") / "stored.parquet"
    return samples(Config.model_validate(stored_tree(ratings(), path)))


@pytest.fixture
def path(tmp_path):
    pq.write_table(ratings(), tmp_path / "ratings.parquet")
    return tmp_path / "ratings.parquet"


def write_json(table, path):
    rows = ({k: v for k, v in row.items() if v is not None} for row in table.to_pylist())
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_spreadsheet(table, path):
    text = table.to_pandas().to_csv(sep=";", decimal=",", index=False, na_rep="NA")
    path.write_text(text.upper().replace("\n", "\n;;;;\n", 3))


WRITERS = {
    "a.parquet": pq.write_table,
    "a.csv": lambda table, path: table.to_pandas().to_csv(path, index=False),
    "spreadsheet.csv": write_spreadsheet,
    "a.jsonl": write_json,
    "a.orc": lambda table, path: orc.write_table(table, str(path)),
    "a.feather": feather.write_feather,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_samples_of_the_stored_results(name, expected, tmp_path):
    WRITERS[name](ratings(), tmp_path / name)
    decimal = "comma" if name == "spreadsheet.csv" else None
    assert samples(config_for(tmp_path / name, data={"decimal": decimal})) == expected


def test_files_of_other_types_and_partition_folders_give_the_same_samples(expected, tmp_path):
    table = ratings()
    pq.write_table(table[:100], tmp_path / "0.parquet")
    table[100:299].to_pandas().astype(float).to_csv(tmp_path / "1.csv", index=False)
    (folder := tmp_path / f"year={table['year'][299]}").mkdir()
    pq.write_table(table[299:].drop_columns("year"), folder / "2.parquet")
    assert samples(config_for(tmp_path)) == expected


def global_batches(splits, workers, step=0):
    """The dense values of each global batch from `step` to the end of the second epoch."""
    ranks = []
    for rank in range(workers):
        loader = splits.loader("train", Communicator(torch.device("cpu"), rank, workers))
        loader.load_state_dict({"step": step})
        batches = zip(range(step, 2 * splits.epoch_steps), loader.batches(), strict=False)
        ranks.append([batch.dense[: batch.real, 0].tolist() for _, batch in batches])
    return [[x for part in parts for x in part] for parts in zip(*ranks, strict=True)]


def test_filtered_batches_are_full_and_the_same_on_any_workers_and_after_a_resume(tmp_path):
    table = ratings().append_column("row", [np.arange(ROWS)])
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=20)
    data = {"where": "rating is not null and row not between 40 and 130", "dense": ["row"]}
    config = config_for(tmp_path / "a.parquet", data=data | {"dense_transform": "none"})
    with (
        patch.object(parquet, "MIN_BLOCK_ROWS", 1),
        patch.object(conversion, "PART_ROWS", 40),
        patch.object(windows, "WINDOW_ROWS", 32),
        patch("trainer.data.preparation.prepare.ordered_by", lambda _: None),
    ):
        splits = load_splits(config)
        assert splits.sampler("train").streams > 1 < splits.sampler("train").windows
        alone = global_batches(splits, 1)
        assert global_batches(splits, 3) == alone
        assert global_batches(load_splits(config), 2, step=5) == alone[5:]
    kept = table.to_pandas().query("rating == rating and not 40 <= row <= 130").row.tolist()
    epoch = alone[: splits.epoch_steps]
    assert sorted(row for batch in epoch for row in batch) == kept
    assert {len(batch) for batch in epoch[:-1]} == {16}


def test_rows_that_are_left_out_raise_nothing_and_messages_count_them(tmp_path):
    lines = ["rating,timestamp,user_id,year,price", ",x,x,x,x", "9,1,1,1,1", "1,2,2,2,2"]
    (path := tmp_path / "a.csv").write_text("\n".join(lines))
    types = {"types": {"timestamp": "bigint", "price": "double"}}
    assert read_all(config_for(path, data=types))["label0"].to_pylist() == [1, 0]
    path.write_text("\n".join([*lines, "2,3,3,3,cheap"]))
    with pytest.raises(
        UserError, match=r"a.csv, row 4: 'cheap' in the column 'price' is not a dou"
    ):
        read_all(config_for(path, data=types))
    path.write_text("\n".join([*lines, "2,3,1.2E+15,3,3"]))
    with pytest.raises(UserError, match=r"a.csv, row 4, column 'user_id'"):
        read_all(config_for(path, data=types))


def test_a_filter_may_leave_out_the_beginning_of_a_file_but_not_all_of_it(tmp_path):
    pq.write_table(ratings(9000).append_column("row", [np.arange(9000)]), tmp_path / "a.parquet")
    late = config_for(tmp_path / "a.parquet", data={"where": "row >= 8900 and rating > 0"})
    assert 0 < len(read_all(late)) < 100
    nothing = {"data": {"where": "row < 0"}, "features": {"band": {"buckets": None}}}
    with pytest.raises(UserError, match=r"data.train is empty.*for which data.where is true"):
        found(config_for(tmp_path / "a.parquet", **nothing))
    (tmp_path / "empty.csv").touch()
    with pytest.raises(UserError, match=r"data.train is empty"):
        found(config_for(tmp_path / "empty.csv"))


@pytest.mark.parametrize(
    "change",
    [
        {"data": {"derive": {"liked": "rating >= 5"}}},
        {"data": {"where": "rating > 0"}},
        {"data": {"types": {"year": "double"}}},
        {"features": {"band": {"boundaries": [1, 2, 3]}}},
        {"features": {"hour": {"column": "year"}}},
    ],
)
def test_the_cache_does_not_serve_the_samples_of_other_expressions(path, expected, change):
    assert samples(config_for(path)) == expected
    assert samples(config_for(path, **change)) != expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"derive": {"unused": "random()"}}, "data.derive.unused: random"),
        ({"derive": {"unused": "lower(year)"}}, "data.derive.unused: .*year as bigint"),
        ({"derive": {"unused": "yaer"}}, "'yaer', which data.derive.unused names. Did.*'year'"),
        ({"derive": {"hour": "[[1]]"}}, "column 'hour': a value of type"),
        ({"where": "rating"}, "data.where: it gives int64"),
        ({"where": "ratin > 1"}, "'ratin', which data.where names"),
        ({"where": None}, "row \\d+, column 'liked': an empty value"),
        ({"label": "likd"}, "'likd', which data.label names. Did you mean 'liked'"),
        ({"types": {"yaer": "double"}}, "data.types: no expression reads 'yaer'"),
        ({"optional": ["hour"]}, "data.optional: 'hour' is not among"),
    ],
)
def test_a_mistake_is_refused_at_the_start_by_its_key(path, data, message):
    with pytest.raises(UserError, match=message):
        found(config_for(path, data=data))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": {"band": {"buckets": 5}}}, "tables.band.rows: it serves 5 buckets"),
        ({"features": {"band": {"boundaries": [1, 2]}}}, "make 3 buckets, and not 4"),
        ({"features": {"band": {"boundaries": [3, 2, 1]}}}, "must rise"),
        ({"features": {"band": {"column": "liked"}}}, "gives the answer away"),
        ({"data": {"derive": {"HOUR": "1"}}}, "twice"),
        ({"data": {"derive": {"pair": ["a", "b"]}}}, "in quotes"),
        ({"data": {"types": {"year": "integer"}}}, "not a type"),
    ],
)
def test_a_config_that_cannot_work_is_refused(changes, message):
    with pytest.raises(ValidationError, match=message):
        config_for("unused", **changes)


def test_an_expression_reads_an_optional_column_as_null_where_it_is_lacking(tmp_path):
    pq.write_table(ratings().drop_columns("price"), tmp_path / "0.parquet")
    ratings().to_pandas().to_csv(tmp_path / "1.csv", index=False)
    config = config_for(
        tmp_path, data={"optional": ["price"], "derive": {"price": "ifnull(price, -1)"}}
    )
    older, newer = np.split(read_all(config)["dense0"].to_numpy(), 2)
    assert set(older) == {-1}
    assert newer.tolist() == ratings().to_pandas().dropna(subset="rating").price.fillna(-1).tolist()


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
def test_quantiles_come_from_all_over_sorted_data_and_ties_share_a_bucket(name, tmp_path):
    prices = np.maximum(np.arange(20_000.0) - 11_999, 0)
    table = ratings(len(prices)).set_column(4, "price", [prices])
    WRITERS[name](table, tmp_path / name)
    data = {"where": None, "derive": {"price": None, "liked": "year > 1992"}}
    config = config_for(tmp_path / name, data=data)
    assert found(config).spec.features["band"].boundaries == [0, 0, 3000]
    buckets = read_all(config)["bags3"].flatten().to_numpy()
    assert np.bincount(buckets).tolist() == [12_000, 0, 3000, 5000]


def nested(table):
    user = pa.StructArray.from_arrays([table["user_id"].combine_chunks()], ["ID"])
    inner = pa.StructArray.from_arrays([table[x].combine_chunks() for x in ("year", "price")], "yp")
    item = pa.StructArray.from_arrays([inner], ["about"])
    return (
        table.select(["rating", "timestamp"])
        .append_column("user", user)
        .append_column("item", item)
    )


FIELDS = {
    "data": {
        "derive": {"user_year": "user.id || '_' || item.about.y", "price": "item.about.p / 2"}
    },
    "features": {"user_id": {"column": "user.id"}},
}


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.orc", "a.feather", "a.csv"])
def test_fields_of_structs_can_be_named_and_flat_columns_stand_in(name, expected, tmp_path):
    table = nested(ratings())
    WRITERS[name](table.flatten().flatten() if name == "a.csv" else table, tmp_path / name)
    assert samples(config_for(tmp_path / name, **FIELDS)) == expected
    misspelt = merged(FIELDS, {"features": {"user_id": {"column": "user.idd"}}})
    with pytest.raises(UserError, match=r"no column 'user.idd'.* Did you mean 'user.ID'"):
        found(config_for(tmp_path / name, **misspelt))


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_an_optional_field_is_read_where_it_is_there(name, tmp_path):
    table = nested(ratings()).filter(ratings()["rating"].is_valid())
    WRITERS[name](table.set_column(2, "user", [[{"other": 1}] * len(table)]), tmp_path / f"0{name}")
    WRITERS[name](table, tmp_path / f"1{name}")
    config = config_for(tmp_path, **merged(FIELDS, {"data": {"optional": ["user.id"]}}))
    lengths = read_all(config)["bags0"].value_lengths().to_pylist()
    assert lengths == [0] * len(table) + [1] * len(table)


WITHOUT_EXPRESSIONS = """
import json, sys
from tests.support.samples import read_all
from trainer.config import Config
read_all(Config.model_validate(json.loads(sys.argv[1])))
assert not [name for name in sys.modules if "duckdb" in name]
"""


def test_a_run_with_buckets_and_fields_but_no_expression_does_not_import_the_engine(tmp_path):
    pq.write_table(nested(ratings()).append_column("liked", [[0, 1] * 150]), tmp_path / "a.parquet")
    features = {"user_id": {"column": "user.id"}, "band": {"column": "item.about.p"}}
    tree = tree_for(
        tmp_path / "a.parquet",
        data={"derive": None, "where": None, "dense": []},
        features=features | {"hour": None, "user_year": None},
    )
    command = [sys.executable, "-c", WITHOUT_EXPRESSIONS, json.dumps(tree)]
    subprocess.run(command, env=environment(tmp_path / "home"), check=True)
