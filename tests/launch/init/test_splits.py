"""Which files, or which rows, `init` takes for training, validation and the test."""

from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from launch.config.loader import load_config
from launch.init import sample
from launch.init.splits import find_splits
from tests.support.command import shardline
from tests.support.s3 import s3_bucket
from tests.support.samples import read_all
from trainer.core.errors import UserError
from trainer.data.sources.options import ReadOptions
from trainer.data.transforms.encoder import Encoder
from trainer.io.paths import locate

ROWS = "clicked,user\n" + "".join(f"{n % 2},{n % 7}\n" for n in range(40))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*paths, rows=ROWS):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(rows)


def splits_of(*entries):
    return find_splits(list(entries), ReadOptions(), Encoder(("clicked",), (), ()))


def run_init(*entries, label="clicked"):
    return shardline("init", *entries, "--label", label, "--output", "c.yaml", "--overwrite")


@pytest.mark.parametrize("given", ["folder", "files", "glob", "parent"])
@pytest.mark.parametrize(
    "names",
    [
        {"train": "trainingRows", "valid": "validationRows", "test": "testRows"},
        {"train": "trainset", "valid": "devset", "test": "testdata"},
        {"train": "TRAINSET", "valid": "XVal", "test": "TESTset"},
        {"train": "viewstrain", "valid": "viewsval", "test": "viewstest"},
        {"train": "views", "test": "viewstest"},
        {"train": "day1", "test": "testviews"},
        {"train": "latest", "valid": "eval", "test": "hold-out"},
        {"train": "log.train", "valid": "log.val", "test": "log.evaluation"},
        {"train": "train", "valid": "held_out", "test": "test2"},
        {"train": "ab_test_train", "valid": "ab_test_valid", "test": "ab_test_test"},
    ],
    ids=lambda names: names["train"],
)
def test_each_file_goes_to_the_split_that_it_is_named_for(names, given):
    paths = {split: f"data/v1/{name}.csv" for split, name in names.items()}
    write(*paths.values())
    entries = {
        "folder": ["data/v1/"],
        "files": paths.values(),
        "glob": ["data/*/*.csv"],
        "parent": ["data"],
    }
    assert splits_of(*entries[given])[0] == {split: [path] for split, path in paths.items()}


@pytest.mark.parametrize(
    "paths",
    [
        [f"d/{x}.csv" for x in ("latest", "contest", "interval", "device", "values", "la")],
        ["d/testimonials.csv", "d/trainers.csv", "d/retrieval.csv", "d/developers.csv"],
        ["d/ab_test_log_1.csv", "d/ab_test_log_2.csv"],
        ["d/test/a.csv", "d/test/b.csv"],
        ["d/test_group=a/0.csv", "d/test_group=b/0.csv"],
        ["d/city=Val-d'Or/0.csv", "d/city=Oslo/0.csv"],
        ["d/train-0.csv", "d/train-1.csv"],
    ],
    ids=lambda paths: paths[0],
)
def test_names_that_only_resemble_a_splits_are_all_for_training(paths):
    write(*paths)
    assert splits_of("d")[0] == {"train": ["d"]}


@pytest.mark.parametrize(
    ("train", "test"),
    [
        (["test/train"], ["test/test"]),
        (["d/eu/train", "d/us/train"], ["d/eu/test", "d/us/test"]),
        (["d/split=train"], ["d/split=test"]),
        (["d/kind=train"], ["d/kind=holdout"]),
        (["d/day=1/split=fit", "d/day=2"], ["d/day=1/split=test"]),
        (["d/is_test=false"], ["d/is_test=true"]),
        (["d/is_train=1"], ["d/is_train=0"]),
        (["d/train", "d/training_data/train"], ["d/training_data/test"]),
    ],
    ids=lambda folders: folders[0],
)
def test_folders_at_any_depth_name_splits_and_stay_whole(train, test):
    write(*(f"{folder}/part-{n}.csv" for folder in train + test for n in range(2)))
    assert splits_of(train[0].partition("/")[0])[0] == {"train": train, "test": test}


@pytest.mark.parametrize(
    ("train", "test", "expected"),
    [
        ("d/day{}.csv", "d/test{}.csv", ["d/day*.csv", "d/test*.csv"]),
        ("d/{}/train/0.csv", "d/{}/test/0.csv", ["d/*/train", "d/*/test"]),
        ("d/{0}_train_{0}.csv", "d/{0}_test_{0}.csv", ["d/*train*.csv", "d/*test*.csv"]),
        ("d/{:x}.csv", "d/test.csv", ["d/[0123456789ab]*.csv", "d/test.csv"]),
    ],
)
def test_many_files_become_one_glob_that_matches_no_other(train, test, expected):
    write(*(form.format(n) for form in (train, test) for n in range(12)))
    assert splits_of("d")[0] == {"train": expected[:1], "test": expected[1:]}


def test_a_glob_is_never_widened_to_files_that_it_did_not_match():
    days = [f"d/train/day{n}.csv" for n in range(1, 7)]
    write(*days, "d/train/day9.csv", "d/test/day7.csv")
    splits, _ = splits_of("d/**/day[1-7].csv")
    assert splits == {"train": ["d/train/day[123456]*.csv"], "test": ["d/test/day7.csv"]}


def test_a_delta_table_is_never_searched_for_splits():
    deltalake = pytest.importorskip("deltalake")
    rows = pd.DataFrame({"clicked": [0, 1], "split": ["train", "test"]})
    deltalake.write_deltalake("d/t", rows, partition_by="split")
    write("d/test.csv")
    assert splits_of("d/t") == ({"train": ["d/t"]}, [])
    for entry in ("d", "d/*"):
        assert splits_of(entry)[0] == {"train": ["d/t"], "test": ["d/test.csv"]}


def test_splits_are_found_under_an_s3_uri():
    with s3_bucket() as (uri, variables), patch.dict("os.environ", variables):
        for name in ("day1.csv", "testRows.csv", "split=valid/0.csv"):
            system, path = locate(f"{uri}/logs/{name}")
            with system.open_output_stream(path) as file:
                file.write(ROWS.encode())
        for entry in (uri, f"{uri}/logs/", f"{uri}/logs/*"):
            assert splits_of(entry)[0] == {
                "train": [f"{uri}/logs/day1.csv"],
                "valid": [f"{uri}/logs/split=valid"],
                "test": [f"{uri}/logs/testRows.csv"],
            }


@pytest.mark.parametrize(
    ("clear", "doubtful"),
    [
        ("d/train.csv", "d/trainval.csv"),
        ("d/day1.csv", "d/valid_test.csv"),
        ("d/live/train.csv", "d/test/train.csv"),
        ("d/group=control/0.csv", "d/group=test/0.csv"),
        ("d/is_valid=0/0.csv", "d/is_valid=1/0.csv"),
    ],
)
def test_a_name_with_two_meanings_is_refused_and_the_remedy_works(clear, doubtful):
    write(clear, doubtful, "d/holdout.csv")
    refusal = run_init("d").refusal()
    assert f"{doubtful} could be for" in refusal
    assert "Name the files one by one" in refusal
    run_init(clear, "d/holdout.csv").output()
    data = load_config("c.yaml").data
    assert (data.train, data.test) == ([clear], ["d/holdout.csv"])


def test_a_file_called_test_is_not_trained_on_because_the_others_have_the_word():
    write("d/ab_test_log.csv", "d/test.csv")
    assert "d/test.csv could be for test or for train" in run_init("d").refusal()
    assert splits_of("d/ab_test_log.csv")[0] == {"train": ["d/ab_test_log.csv"]}


@pytest.mark.parametrize(
    ("entry", "start"), [("*.csv", ""), (".", "./"), ("../d/", "../d/"), ("~/d/*", "~/d/")]
)
def test_entries_keep_the_spelling_that_they_were_given_in(tmp_path, monkeypatch, entry, start):
    write("d/train.csv", "d/test.csv")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir("d")
    assert splits_of(entry)[0] == {"train": [f"{start}train.csv"], "test": [f"{start}test.csv"]}


def test_validation_and_test_files_alone_are_refused():
    write("d/valid.csv", "d/test.csv")
    with pytest.raises(UserError, match="Add the files to train on"):
        splits_of("d")


def test_a_note_says_what_went_where_unless_that_is_evident():
    write("a/train.csv", "a/test.csv", "b/day1.csv", "b/eval.csv")
    assert splits_of("a")[1] == []
    assert splits_of("b")[1] == [
        "Going by the names, data.train is 'b/day1.csv'; data.valid is 'b/eval.csv'."
    ]
    assert "All files are for training" in splits_of("a/test.csv")[1][0]


def test_a_folders_other_files_are_left_out_with_a_note():
    write("d/train-0.csv", "d/train-1.csv", "d/val/0.csv", "d/test.csv", "d/all.csv", "d/README")
    write("d/test_unlabelled.csv", rows="user\n1\n")
    said = run_init("d/").output()
    data = load_config("c.yaml").data
    assert data.train == ["d/train-0.csv", "d/train-1.csv"]
    assert (data.valid, data.test, data.valid_share) == (["d/val"], ["d/test.csv"], None)
    assert "'d/test_unlabelled.csv' is left out: it has no label" in said
    assert "'d/all.csv' is left out: its name is no split's" in said
    assert "(see --format): 'd/README'" in said


def init_with_clicks(rows=2000, **ones):
    """Each label is 1 in the given rows."""
    labels = {name: np.isin(np.arange(rows), at).astype(int) for name, at in ones.items()}
    pd.DataFrame(labels | {"user": np.arange(rows) % 31}).to_parquet("log.parquet")
    run_init("log.parquet", label=",".join(ones)).output()
    return load_config("c.yaml"), Path("c.yaml").read_text()


@pytest.mark.parametrize(
    ("ones", "valid_from", "share", "is_sorted"),
    [
        ({"clicked": range(400, 2000, 3)}, "auto", 0.1, False),
        ({"clicked": [30, 595, 1111, 1500]}, "random", 0.2, False),
        ({"clicked": [30, 500, 1111, 1700]}, "auto", 0.2, False),
        ({"clicked": range(0, 2000, 3), "bought": [33, 393, 900]}, "random", 0.5, False),
        ({"clicked": range(1400, 2000)}, "random", 0.1, True),
        ({"clicked": range(600)}, "random", 0.1, True),
        ({"clicked": range(1985, 2000)}, "random", 0.1, True),
    ],
)
def test_held_out_rows_get_both_classes_and_only_sorted_ones_are_called_so(
    ones, valid_from, share, is_sorted
):
    config, text = init_with_clicks(**ones)
    assert (config.data.valid_from, config.data.valid_share) == (valid_from, share)
    assert ("sorted" in text) == is_sorted
    for split in ("train", "valid"):
        rows = read_all(config, split)
        assert all(set(rows[f"label{n}"].to_pylist()) == {0, 1} for n in range(len(ones)))


def test_a_single_click_cannot_be_in_both_splits_and_a_note_says_so():
    _, text = init_with_clicks(clicked=[700])
    assert "No share of the rows gives both training and validation a 0 and a 1" in text
    assert "sorted" not in text


def test_sorted_rows_beyond_the_sample_are_held_out_all_along(monkeypatch):
    monkeypatch.setattr(sample, "MAX_ROWS", 2**10)
    config, text = init_with_clicks(rows=20_000, clicked=range(15_000, 20_000))
    assert config.data.valid_from == "random"
    assert "seem sorted" in text
