"""A file that lacks a column of `data.optional` reads like one in which that column is empty."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv, feather, orc
from pydantic import ValidationError

from tests.support.samples import load_splits, read_all
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data.discovery.finding import find_data

NEW = ["price", "look", "shop", "tags", "strength"]


def day(rows, seed, lists=False):
    rng = np.random.default_rng(seed)

    def joined(values):
        return values.tolist() if lists else ["|".join(map(str, row)) for row in values]

    return pa.table(
        {
            "label": rng.integers(2, size=rows),
            "user": rng.integers(50, size=rows),
            "price": rng.integers(100, 900, size=rows),
            "look": joined(rng.integers(9, size=(rows, 3)) / 2),
            "shop": rng.integers(1000, 2000, size=rows),
            "tags": joined(rng.integers(1, 99, size=(rows, 2))),
            "strength": joined(rng.integers(1, 4, size=(rows, 2))),
        }
    )


def emptied(table):
    for name in NEW:
        nulls = pa.nulls(len(table), table[name].type)
        table = table.set_column(table.column_names.index(name), name, nulls)
    return table


def write(table, path):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".jsonl":
        table.to_pandas().to_json(path, orient="records", lines=True)
    else:
        writers = {
            ".parquet": pq.write_table,
            ".csv": csv.write_csv,
            ".orc": orc.write_table,
            ".arrow": feather.write_feather,
        }
        writers[path.suffix](table, str(path))


def config_of(train, separator="|", **data):
    data = {"label": "label", "dense": ["price", "look"], "optional": NEW} | data
    features = {
        "user": {"table": "ids"},
        "shop": {"table": "ids"},
        "tags": {"table": "ids", "separator": separator, "weights": "strength"},
    }
    tables = {"ids": {"rows": 10_000, "dim": 4}}
    tree = {"data": {"train": str(train)} | data, "tables": tables, "features": features}
    return Config.model_validate(tree)


def assert_same_samples(config, twin):
    np.testing.assert_equal(read_all(config).to_pydict(), read_all(twin).to_pydict())


@pytest.mark.parametrize("ending", ["parquet", "csv", "jsonl", "orc", "arrow"])
def test_a_file_without_the_columns_equals_one_with_empty_ones(tmp_path, ending):
    for folder, old in (("lacks", day(40, 0).drop_columns(NEW)), ("empty", emptied(day(40, 0)))):
        write(old, tmp_path / folder / f"1.{ending}")
        write(day(30, 1), tmp_path / folder / f"2.{ending}")

    assert_same_samples(config_of(tmp_path / "lacks"), config_of(tmp_path / "empty", optional=[]))
    notes = []
    find_data(config_of(tmp_path / "lacks").data_spec, notes.append)
    assert f"'price' counts as empty in {tmp_path}/lacks/1.{ending}." in notes


def test_a_column_in_another_case_or_in_a_folders_name_is_not_taken_for_missing(tmp_path):
    table = day(40, 0)
    write(table.drop_columns("shop").rename_columns({"price": " Price"}), tmp_path / "Shop=7/a.csv")
    write(table.set_column(4, "shop", [[7] * 40]), tmp_path / "twin/a.csv")
    assert_same_samples(config_of(tmp_path / "Shop=7"), config_of(tmp_path / "twin", optional=[]))


def test_a_column_that_begins_late_in_json_lines_is_read(tmp_path):
    write(day(5, 1), tmp_path / "2.jsonl")
    old = f'{{"label": 0, "user": 1, "text": "{"x" * 2**19}"}}\n'
    (tmp_path / "1.jsonl").write_text(9 * old + '{"label": 1, "user": 1, "price": 7}\n')
    assert read_all(config_of(tmp_path))["dense0"][9].as_py() == 7


@pytest.mark.parametrize("ending", ["parquet", "jsonl"])
def test_a_column_that_no_training_file_has_is_taken_for_a_typo(tmp_path, ending):
    write(day(40, 0).rename_columns({"price": "prices"}), tmp_path / f"a.{ending}")
    with pytest.raises(UserError, match=r"no training file has a column 'price'.*'prices'"):
        read_all(config_of(tmp_path))


@pytest.mark.parametrize("name", ["label", "prize"])
def test_only_inputs_may_be_optional(name):
    with pytest.raises(ValidationError, match=f"data.optional: '{name}' is not among"):
        config_of("a.csv", optional=[name])


def test_columns_of_only_the_newest_file_are_scaled_and_the_end_is_still_held_out(tmp_path):
    for n in range(9):
        write(day(9000, n).drop_columns(NEW), tmp_path / f"{n}.parquet")
    write(new := day(1000, 9, lists=True), tmp_path / "9.parquet")

    scaling = load_splits(config_of(tmp_path, None)).scaling
    assert scaling.mean[0] == pytest.approx(np.log1p(new["price"]).mean())
    assert scaling.vectors == {1: 3}
    assert load_splits(config_of(tmp_path, None, valid_share=0.02)).valid_from == "end"


def test_the_width_of_vectors_is_found_in_the_one_file_that_has_them(tmp_path):
    for n in range(20):
        table = day(10, n, lists=True)
        write(table if n == 1 else table.drop_columns(NEW), tmp_path / f"{n}.parquet")
    assert find_data(config_of(tmp_path, None).data_spec, print).spec.data.vectors == {"look": 3}


def test_the_plan_counts_the_ids_of_a_column_that_only_later_files_have(tmp_path):
    write(day(5000, 0).drop_columns("tags"), tmp_path / "days/1.parquet")
    write(day(100, 1), tmp_path / "days/2.parquet")
    config = Config(
        data={"train": str(tmp_path / "days"), "label": "label", "optional": ["tags"]},
        tables={"t": {"rows": 100, "dim": 4}},
        features={"user": {"table": "t"}, "tags": {"table": "t", "separator": "|"}},
    )
    assert load_splits(config).id_statistics.bag_lengths == {"user": 1, "tags": 2}
