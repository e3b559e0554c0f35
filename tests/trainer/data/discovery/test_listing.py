"""Which files of a folder are read: no side file, no copy, and none that a run is judged on."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.support.samples import found
from tests.trainer.data.test_dataset import CSV, TABLE, config_for
from trainer.core.errors import UserError


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log").mkdir()
    for n in range(3):
        pq.write_table(TABLE, f"log/part-{n}.parquet")
    return tmp_path / "log"


def listed(train="log", **data):
    """Return the names of each split's files, and all notes."""
    notes = []
    files = found(config_for("log", train=train, **data), notes.append).files
    names = {split: [x.path.rpartition("/")[2] for x in files[split]] for split in files}
    return names, " ".join(notes)


PARTS = [f"part-{n}.parquet" for n in range(3)]


@pytest.mark.parametrize("train", ["log", "log/*.parquet", "./log/../log//", "**/part-*", "link"])
@pytest.mark.parametrize("valid", ["log/part-2.parquet", "soft.parquet", "hard.parquet", "log/*2*"])
def test_validation_files_inside_the_training_folder_are_left_out(log, train, valid):
    Path("link").symlink_to(log)
    Path("soft.parquet").symlink_to(log / PARTS[2])
    Path("hard.parquet").hardlink_to(log / PARTS[2])
    names, notes = listed(train, valid=valid, test=f"file://{log}/{PARTS[0]}")
    assert names["train"] == PARTS[1:2]
    assert "part-2.parquet, which data.valid has" in notes
    assert "part-0.parquet, which data.test has" in notes


def test_a_training_file_that_is_named_outright_is_left_out_of_validation():
    names, notes = listed("log/part-0.parquet", valid="log")
    assert names == {"train": PARTS[:1], "valid": PARTS[1:]}
    assert "data.valid leaves out" in notes


@pytest.mark.parametrize("split", ["valid", "test"])
def test_a_file_that_is_named_outright_on_both_sides_is_refused(log, split):
    Path("other.parquet").symlink_to(log / PARTS[0])
    with pytest.raises(UserError, match=rf"data\.train and data\.{split} both name.*{split}=null"):
        listed(["log", "log/part-0.parquet"], **{split: "other.parquet"})


def test_training_with_no_file_of_its_own_is_refused(log):
    (log / "schema.pbtxt").write_text("feature {}")
    for valid in ("log", "log/*.parquet"):
        with pytest.raises(
            UserError, match=r"data\.train has no data file that is not in data\.val"
        ):
            listed(valid=valid)


def test_a_file_that_is_reached_twice_is_trained_on_once(log):
    (log / "recent.parquet").symlink_to(PARTS[2])
    names, notes = listed(["log", "log/part-0.parquet"])
    assert names["train"] == PARTS
    assert "reads it once" in notes


SIDE_FILES = {
    "schema.pbtxt": 'feature {\n  name: "user"\n}\n',
    "README.txt": "Clicks, by day\nThere are 3 files.\n",
    "LICENSE": "MIT",
    "part-0.parquet.md5": "0123",
    "info.json": '{\n "rows": 9\n}',
    "state.json": '{"rows": 9}',
    "users.csv": "user,age\n7,30\n",
    "manifest.txt": "part-0.parquet\t3\n",
    "counts.csv": "0,1200\n",
    "plot.png": "\x89PNG\0\0",
}


@pytest.mark.parametrize("format", [None, "parquet"])
@pytest.mark.parametrize("name", SIDE_FILES)
def test_a_side_file_among_parts_is_left_out_with_a_note(log, name, format):
    (log / name).write_text(SIDE_FILES[name])
    names, notes = listed(format=format)
    assert names["train"] == PARTS
    assert name in notes
    with pytest.raises(UserError, match=name):
        listed(["log/part-0.parquet", f"log/{name}"], format=format)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("part-3", "PAR1", "does not tell its format"),
        ("part-3.csv.xz", "", "does not tell its format"),
        ("part-3.csv", "a,b\n1,2\n", "has no column 'label'"),
        ("late.csv.xz", "", "does not tell its format"),
        ("000000_0", "PAR1", "does not tell its format"),
        ("late.dat", CSV, "does not tell its format"),
        ("late.json", json.dumps(TABLE.to_pylist()), "is not JSON Lines"),
        ("late.parquet", "PAR1", "cannot be read"),
        ("late.csv", CSV.replace("label", "clicked"), "has no column 'label'"),
        ("late.csv", CSV.split("\n", 1)[1], "no header"),
    ],
)
def test_a_faulty_part_is_not_taken_for_a_side_file(log, name, text, message):
    (log / name).write_text(text)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        listed()


def test_a_runs_own_files_and_unfinished_ones_are_passed_over(log):
    (run := log / "runs" / "first").mkdir(parents=True)
    for name in ("config.yaml", "plan.json", "metrics.jsonl", "summary.json"):
        (run / name).write_text("{}")
    (log / "part-3.parquet.0123abcd.partial").touch()
    pq.write_table(TABLE, run / "more.parquet")
    assert listed() == ({"train": [*PARTS, "more.parquet"]}, "")


def test_csv_beside_parquet_is_read_unless_it_is_a_copy(log):
    (log / "part-0.csv").write_text(CSV)
    (log / "part-1.csv").write_text(CSV.replace("007", "8"))
    (log / "part-3.csv").write_text(CSV)
    names, notes = listed()
    assert sorted(names["train"]) == sorted([*PARTS, "part-1.csv", "part-3.csv"])
    assert "part-0.csv: a file of the same name has the same rows" in notes


def test_a_namesake_that_only_begins_alike_is_refused_and_one_with_other_numbers_is_read(log):
    (log / "part-0.csv").write_text(CSV + "0,1,2,3,4\n")
    with pytest.raises(UserError, match="begin with the same rows, and have 4 and 3"):
        listed()
    (log / "part-0.csv").write_text(CSV.replace("1.5", "2.5"))
    pq.write_table(TABLE, log / "part-1.low.parquet")
    assert len(listed()[0]["train"]) == 5


def test_a_copy_of_a_validation_file_is_not_trained_on(log):
    (log / "part-2.csv").write_text(CSV)
    assert listed(valid="log/part-2.parquet")[0] == {"train": PARTS[:2], "valid": PARTS[2:]}
    with pytest.raises(UserError, match="is a copy of a file for validation"):
        listed("log/part-2.csv", valid="log/part-2.parquet")
