"""Data in any order gives mixed batches and fair held-out rows, and mixed data is not copied."""

from itertools import islice
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import csv

from tests.support.runs import ALONE
from tests.support.samples import load_splits, read_all
from trainer.config import Config
from trainer.data.loader import windows
from trainer.data.preparation import copies
from trainer.data.preparation.held_out import HeldOut

ROWS = 400_000
BATCH = 2000


@pytest.fixture(autouse=True)
def small_windows():
    chunks = patch.multiple(copies, CHUNK_ROWS=10_000, ONE_PASS_CHUNKS=40)
    with patch.object(windows, "WINDOW_ROWS", 20_000), chunks:
        yield


def log(seed=0, rate=0.05):
    rng = np.random.default_rng(seed)
    return pa.table(
        {
            "clicked": (rng.random(ROWS) < rate).astype(np.int8),
            "user": rng.integers(20_000, size=ROWS),
            "item": (3000 * rng.random(ROWS) ** 3).astype(int),
            "flag": (rng.random(ROWS) < 0.03).astype(int),
            "price": rng.lognormal(size=ROWS),
            "row": np.arange(ROWS)[rng.permutation(ROWS)],
        }
    )


def config_of(folder, *files, suffix="parquet", group_rows=None, **data):
    (folder / "log").mkdir(exist_ok=True)
    for n, rows in enumerate(files):
        path = folder / "log" / f"{n:03}.{suffix}"
        csv.write_csv(rows, path) if suffix == "csv" else pq.write_table(rows, path, group_rows)
    sizes = {"user": 50_000, "item": 10_000, "flag": 8}
    data |= {"train": str(folder / "log"), "label": "clicked", "dense": ["price", "row"]}
    return Config.model_validate(
        {
            "data": data | {"dense_transform": "none"},
            "tables": {name: {"rows": rows, "dim": 4} for name, rows in sizes.items()},
            "features": {name: {"table": name} for name in sizes},
            "train": {"batch_size": BATCH},
        }
    )


def parted(table, keys):
    return [table.filter(keys == key) for key in np.unique(keys)]


def with_time(table):
    late = np.random.default_rng(0).integers(50, size=len(table))
    return table.append_column("eventTime", pa.array(1_700_000_000 + np.arange(len(table)) + late))


def in_sessions(table):
    """Users come and go, and some come back."""
    rng = np.random.default_rng(0)
    sessions = np.arange(ROWS) // 10 + rng.integers(200, size=ROWS)
    return table.set_column(1, "user", [rng.integers(20_000, size=ROWS)[sessions]])


ORDERS = {
    "a file for each class": lambda x: parted(x, x["clicked"].to_numpy()),
    "by label": lambda x: [x.sort_by("clicked")],
    "each file by label": lambda x: [y.sort_by("clicked") for y in parted(x, np.arange(ROWS) % 4)],
    "by user": lambda x: [x.sort_by("user")],
    "by item": lambda x: [x.sort_by("item")],
    "users in files": lambda x: parted(x, x["user"].to_numpy() % 20),
    "users in small files": lambda x: parted(x, x["user"].to_numpy() % 300),
    "by price": lambda x: [x.sort_by("price")],
    "sessions": lambda x: [in_sessions(x)],
    "clicks added": lambda x: [
        x[:-1500],
        x[-1500:].set_column(0, "clicked", [[np.int8(1)] * 1500]),
    ],
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.slow
def test_ordered_data_is_shuffled_into_batches_like_random_ones(tmp_path, order):
    files = ORDERS[order](log())
    notes = []
    splits = load_splits(config_of(tmp_path, *files), notes.append)
    assert any("not mixed" in note for note in notes)

    whole = pa.concat_tables(files)
    position = np.argsort(whole["row"].to_numpy())
    batches = list(islice(splits.loader("train", ALONE).batches(), 2 * ROWS // BATCH))
    first, second = np.stack([position[x.dense[:, 1].long()] for x in batches]).reshape(
        2, -1, BATCH
    )
    assert np.array_equal(np.sort(first.ravel()), np.arange(ROWS))
    assert len(np.intersect1d(first[:10], second[:10])) < 0.15 * 10 * BATCH
    rates = whole["clicked"].to_numpy()[first].mean(axis=1)
    assert rates.std() < 1.6 * np.sqrt(rates.mean() / BATCH)
    # Neighbours in the files are as far apart as any two rows, which is a third of the epoch.
    step = np.argsort(first.ravel()) // BATCH
    assert np.abs(np.diff(step)).mean() > 0.3 * len(first)


@pytest.mark.slow
def test_data_of_more_chunks_than_a_window_has_blocks_is_mixed_as_well(tmp_path):
    rows = log().sort_by("user")
    config = config_of(tmp_path, rows, cache_dir=str(tmp_path / "cache"))
    with patch.object(windows, "WINDOW_ROWS", BATCH), patch.object(copies, "CHUNK_ROWS", 2048):
        batches = list(load_splits(config).loader("train", ALONE).epoch(0))
        with patch.object(copies, "written", pytest.fail):
            load_splits(config)
    position = np.argsort(rows["row"].to_numpy())
    epoch = np.stack([position[batch.dense[:, 1].long()] for batch in batches])
    assert np.array_equal(np.sort(epoch.ravel()), np.arange(ROWS))
    # One pass would give a batch rows from a third of the 196 chunks.
    assert np.mean([len(np.unique(batch // 2048)) for batch in epoch]) > 190


@pytest.mark.parametrize(
    ("rate", "files", "options"),
    [
        (0.05, 1, {}),
        (0.5, 7, {"group_rows": 40_000}),
        (0.0005, 150, {}),
        (0.05, 1, {"suffix": "csv"}),
    ],
)
def test_mixed_data_is_not_copied(tmp_path, rate, files, options):
    for seed in range(2):
        config = config_of(tmp_path, *parted(log(seed, rate), np.arange(ROWS) % files), **options)
        notes = []
        splits = load_splits(config, notes.append)
        assert not [note for note in notes if "Converting" not in note]
        assert len(splits.datasets["train"].sources) == files


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("order", list(ORDERS)[:7])
@pytest.mark.slow
def test_held_out_rows_of_grouped_data_have_both_classes_and_known_users(tmp_path, order, suffix):
    config = config_of(tmp_path, *ORDERS[order](log()), suffix=suffix, valid_share=0.1)
    train, valid = (read_all(config, split) for split in ("train", "valid"))
    rows = np.concatenate([train["dense1"], valid["dense1"]])
    assert (len(valid), sorted(rows)) == (ROWS // 10, list(range(ROWS)))
    assert np.mean(valid["label0"]) == pytest.approx(np.mean(train["label0"]), rel=0.1)
    for feature in ("bags0", "bags1"):
        assert np.isin(valid[feature].flatten(), train[feature].flatten()).mean() > 0.99


LOGS = {
    "mixed": lambda x: [x],
    "sessions": lambda x: [in_sessions(x)],
    "sessions in daily files": lambda x: parted(in_sessions(x), np.arange(ROWS) // 40_000),
    "each day by user": lambda x: [y.sort_by("user") for y in parted(x, np.arange(ROWS) % 4)],
    "requests of returning users": lambda x: [
        x.set_column(1, "user", [np.repeat(x["user"].to_numpy()[::10], 10)])
    ],
    "new users each day": lambda x: [
        x.sort_by("user").append_column("day", [np.arange(ROWS) // 10**5])
    ],
    "one user after another in time": lambda x: [with_time(x.sort_by("user"))],
}


@pytest.mark.parametrize("kind", LOGS)
def test_a_log_in_the_order_of_time_holds_out_its_end(tmp_path, kind):
    files = LOGS[kind](log())
    valid = read_all(config_of(tmp_path, *files, valid_share=0.1), "valid")
    assert valid["dense1"].to_pylist() == pa.concat_tables(files)["row"][-ROWS // 10 :].to_pylist()


@pytest.mark.parametrize("key", ["user", "item"])
def test_times_that_do_not_rise_from_event_to_event_make_no_log(tmp_path, key):
    rows = with_time(log()).sort_by([(key, "ascending"), ("eventTime", "ascending")])
    rows = rows.append_column("watch_time", [rows["flag"]])
    rows = rows.append_column(f"{key}_created_at", [rows[key]])
    assert load_splits(config_of(tmp_path, rows, valid_share=0.1)).valid_from == "random"


def test_a_resumed_run_holds_out_what_it_did_before(tmp_path):
    rows = log().sort_by("clicked")
    splits = load_splits(config_of(tmp_path, rows, valid_share=0.1), valid_from="end")
    (source,) = splits.datasets["valid"].sources
    assert (source.first, source.rows) == (ROWS - ROWS // 10, ROWS // 10)


def test_without_shuffling_the_other_rows_keep_their_order(tmp_path):
    rows = log().set_column(5, "row", [np.arange(ROWS)])
    config = config_of(tmp_path, rows, shuffle=False, valid_share=0.5, valid_from="random")
    batches = load_splits(config).loader("train", ALONE).epoch(0)
    assert (np.diff(np.concatenate([batch.dense[:, 1] for batch in batches])) > 0).all()


def test_the_copy_is_the_same_for_any_threads_and_is_made_once(tmp_path):
    def copy(name, threads):
        config = config_of(tmp_path, cache_dir=str(tmp_path / name))
        with patch("torch.get_num_threads", return_value=threads):
            load_splits(config)
        return {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}

    config_of(tmp_path, log().sort_by("user"), group_rows=50_000)
    first = copy("one", 1)
    assert len(first) == 8
    assert copy("many", 32) == first
    with patch.object(copies, "written", pytest.fail):
        assert copy("one", 1) == first


@given(st.integers(2, 3000), st.floats(0.001, 0.999), st.data())
def test_random_rows_are_as_many_as_asked_however_the_data_is_cut(rows, share, data):
    held_out = HeldOut(rows, round(rows * share), "random")
    middle = data.draw(st.integers(0, rows))
    whole = held_out.mask(0, rows)
    assert whole.sum() == held_out.count
    assert np.array_equal(np.append(held_out.mask(0, middle), held_out.mask(middle, rows)), whole)


def test_random_rows_never_change():
    assert np.flatnonzero(HeldOut(100, 5, "random").mask(0, 100)).tolist() == [0, 27, 50, 79, 82]
