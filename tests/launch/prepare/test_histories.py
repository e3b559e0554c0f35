"""The rows that `prepare` writes, against a plain Python oracle."""

from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launch.prepare import histories, log, samples
from tests.launch.prepare.oracle import SPLITS, Event, expected_rows
from tests.launch.prepare.support import prepare, write_csv, written

ID_SETS = (list(range(-1, 5)), ["7", "007", "07", "a b", "é", "x|y"])


@st.composite
def logs(draw):
    """Few users, items and times, so that ties and repeats are common."""
    users, items = (st.sampled_from(draw(st.sampled_from(ID_SETS))) for _ in range(2))
    row = st.tuples(st.integers(0, 12), users, items, st.integers(1, 5))
    return draw(st.lists(row, min_size=12, max_size=50))


def as_written(ids):
    """A column of text that has only integers becomes one of integers."""
    return [7] * len(ids) if set(ids) == {"7"} else ids


@pytest.mark.parametrize("task", ["next_item", "retrieval", "ranking"])
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(logs(), st.booleans(), st.sampled_from([None, (0.25, 0.15)]), st.integers(1, 4))
def test_rows_are_the_oracles(tmp_path_factory, task, rows, has_time, shares, max_length):
    times, users, items, ratings = zip(*rows, strict=True)
    positions = range(len(rows))
    times = times if has_time else positions
    events = [*map(Event, times, positions, as_written(users), as_written(items), ratings)]
    folder = tmp_path_factory.mktemp("log")
    columns = Event._fields[not has_time :]
    path = write_csv(folder / "log.csv", [{x: getattr(e, x) for x in columns} for e in events])
    flags = ["--action", "rating", "--max-length", max_length, *["--time", "time"] * has_time]
    flags += ["--split", "time" if shares else "last"]
    flags += ["--valid-share", shares[0], "--test-share", shares[1]] if shares else []
    flags += ["--label", "odd=position % 2 = 1"] * (task == "ranking")

    # So small that users straddle batches, and blocks are cut into chunks.
    with patch.object(log, "BATCH_ROWS", 7), patch.object(histories, "CHUNK_VALUES", 9):
        finished = prepare(path, task, *flags, output=folder / "work")

    expected = expected_rows(events, task, shares, max_length, has_time)
    if not all(expected.values()):
        assert "would be empty" in finished.refusal()
        return
    finished.output()
    for split, found in written(folder / "work").items():
        assert len(found) == len(expected[split])
        assert {row["position"]: row for row in found} == expected[split]
        if task == "ranking" or (task, split) == ("retrieval", "train"):
            assert [row["position"] for row in found] == list(expected[split])
    if task != "ranking":
        catalogue = pq.read_table(folder / "work/items.parquet")["item"].to_pylist()
        assert sorted(catalogue) == sorted({event.item for event in events})


@pytest.fixture
def heavy_log(tmp_path, monkeypatch):
    """One user has half of the events. Each event has an item of its own."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    users = rng.integers(1, 200, 4000) * rng.integers(2, size=4000)
    pq.write_table(pa.table({"user": users, "item": np.arange(4000)}), "log.parquet")
    return users


def test_each_training_event_but_a_users_first_is_a_target_once(heavy_log):
    prepare("log.parquet", "next_item", "--max-length", 8).output()
    train, valid, test = written().values()

    targets = Counter(item for row in train for item in [*row["history"][1:], row["item"]])
    held_out = {row["item"] for row in valid + test}
    firsts = set(np.unique(heavy_log, return_index=True)[1])
    assert targets == Counter(set(range(4000)) - held_out - firsts)
    lengths = [len(row["history"]) for row in train if row["user"] == 0]
    assert set(lengths[1:]) == {8}
    assert len(test[0]["history"]) == (heavy_log == 0).sum() - 1


def test_a_heavy_users_seen_items_stay_within_a_budget(heavy_log, monkeypatch):
    monkeypatch.setattr(samples, "MAX_SEEN", 10_000)
    said = prepare("log.parquet", "retrieval").output()

    splits = written()
    heavy = [row for row in splits["test"] if row["user"] == 0]
    events = np.flatnonzero(heavy_log == 0).tolist()
    assert [row["item"] for row in heavy] == events[-len(heavy) :]
    assert heavy[-1]["seen"] == events[:-1]
    assert 7500 < sum(len(row["seen"]) for row in heavy) <= 10_000
    assert len(splits["test"]) - len(heavy) == np.count_nonzero(heavy_log[3600:])
    assert f"{800 - len(splits['valid'] + splits['test'])} held-out events get no row" in said


def test_a_history_beyond_the_limit_of_a_list_keeps_its_end(heavy_log, monkeypatch):
    monkeypatch.setattr(samples, "MAX_BAG_LENGTH", 100)
    assert "2 held-out rows have only" in prepare("log.parquet", "next_item").output()
    assert written()["test"][0]["history"] == np.flatnonzero(heavy_log == 0)[-101:-1].tolist()


def test_the_same_log_gives_the_same_bytes_on_any_number_of_threads(heavy_log):
    for output, memory_gb in (("one", 2), ("many", 64)):
        with patch("os.sched_getaffinity", return_value=range(1 if output == "one" else 4)):
            prepare("log.parquet", "retrieval", "--memory-gb", memory_gb, output=output).output()
    for name in (*SPLITS, "items"):
        assert Path(f"one/{name}.parquet").read_bytes() == Path(f"many/{name}.parquet").read_bytes()


def test_a_prior_mean_is_not_rounded_by_other_users():
    users = np.array([0, 0, 1, 1, 1, 1])
    timelines = histories.Timelines(users, users, np.arange(6))
    means = timelines.prior_means(np.array([1e20, 1e20, 1, np.nan, 2, 0]))
    np.testing.assert_array_equal(means, [np.nan, 1e20, np.nan, 1, 1, 1.5])
