"""Which files a followed folder offers, and what it remembers of them."""

import json
import os
from unittest.mock import patch

import pytest

from tests.support.following import HOUR, NOON, arrive, following_tree
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data.following import tree
from trainer.data.following.sources import Sources


class Watched:
    """A source, with its alerts. `restart` makes it anew from its position."""

    def __init__(self, entry, ignored=(), **changes):
        entries = list(map(str, entry)) if isinstance(entry, list) else str(entry)
        tree = following_tree("", data={"train": entries, **changes})
        self._spec = Config.model_validate(tree).data_spec
        self._ignored = ignored
        self.alerts = []
        self.source = self._opened(None)

    def _opened(self, position):
        def alert(kind, paths, text):
            self.alerts.append((kind, len(paths), text))

        return Sources(self._spec, position, self._ignored, alert, pytest.fail)

    def restart(self):
        self.source = self._opened(json.loads(json.dumps(self.source.position())))

    def take(self, is_taken=True):
        arrivals = list(self.source.arrivals())
        for arrival in arrivals:
            self.source.settle(arrival, is_taken=is_taken)
        return [arrival.path for arrival in arrivals]


@pytest.fixture(autouse=True)
def sweeping_at_every_look():
    with patch.object(tree, "SWEEP_SHARE", 1e9):
        yield


def test_each_visible_file_is_offered_once_from_a_folder_that_appears_later(tmp_path):
    inbox = tmp_path / "inbox"
    watched = Watched(inbox, ignored={str(inbox / "run"), str(inbox / "valid.csv")})
    assert watched.take() == []
    names = ["day=2/a.csv", "day=10/a.csv"]
    hidden = ["_SUCCESS", "_temporary/0/b.csv", ".a.csv.crc", "c.csv.partial"]
    for name in (*reversed(names), *hidden, "run/cache/x.arrow", "valid.csv"):
        arrive(inbox / name, b"x")
    assert watched.take() == [str(inbox / name) for name in names]
    watched.restart()
    newer = arrive(inbox / "day=2/b.csv", b"x")
    assert watched.take() == [newer]
    assert watched.take() == []
    assert watched.alerts == []


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.csv", ["a.csv"]),
        ("d=*", ["d=1/b.csv", "d=1/h/c.csv"]),
        ("*/*.csv", ["d=1/b.csv", "e/f.csv"]),
        ("**/*.csv", ["a.csv", "d=1/b.csv", "d=1/h/c.csv", "e/f.csv"]),
    ],
)
def test_a_glob_matches_as_it_does_in_an_ordinary_run(tmp_path, pattern, expected):
    for name in ("a.csv", "a.txt", "d=1/b.csv", "d=1/h/c.csv", "e/f.csv"):
        arrive(tmp_path / name, b"x")
    assert Watched(tmp_path / pattern).take() == [str(tmp_path / name) for name in expected]


def test_late_file_is_taken_within_the_horizon_and_reported_beyond_it(tmp_path):
    watched = Watched(tmp_path, follow={"late_hours": 2})
    backlog = [arrive(tmp_path / f"{9 - n}.csv", b"x", NOON + 24 * HOUR * n) for n in (-9, 0)]
    assert watched.take() == backlog  # by their times, however old
    assert watched.take() == []
    in_time = arrive(tmp_path / "a.csv", b"x", NOON - HOUR)
    too_late = arrive(tmp_path / "b.csv", b"x", NOON - 3 * HOUR)
    assert watched.take() == [in_time]
    watched.restart()
    assert watched.take() == []
    ((kind, _, text),) = watched.alerts
    assert kind == "late"
    assert too_late in text
    assert too_late not in watched.source.taken()
    os.utime(too_late, (NOON, NOON))
    assert watched.take() == [too_late]


def test_file_that_comes_too_late_while_the_run_is_stopped_is_reported(tmp_path):
    watched = Watched(tmp_path)
    for days in (-5, 0):
        arrive(tmp_path / f"{days}.csv", b"x", NOON + 24 * HOUR * days)
    watched.take()
    watched.take()
    watched.restart()
    too_late = arrive(tmp_path / "old.csv", b"x", NOON - 72 * HOUR)
    assert watched.take() == []
    ((kind, count, text),) = watched.alerts
    assert (kind, count) == ("late", 1)
    assert too_late in text


def test_file_from_the_future_makes_no_other_late(tmp_path):
    watched = Watched(tmp_path)
    arrive(tmp_path / "a.csv", b"x", 3 * NOON)
    watched.take()
    watched.take()
    present = arrive(tmp_path / "b.csv", b"x")
    assert watched.take() == [present]


def test_changed_file_is_reported_if_it_was_taken_and_offered_again_if_it_was_not(tmp_path):
    watched = Watched(tmp_path)
    taken = arrive(tmp_path / "a.csv", b"x")
    watched.take()
    set_aside = arrive(tmp_path / "b.csv", b"x")
    watched.take(is_taken=False)
    for name in ("a.csv", "b.csv"):
        with (tmp_path / name).open("ab") as file:
            file.write(b"more")
    assert watched.take() == [set_aside]
    watched.restart()
    assert watched.take() == []
    ((kind, _, text),) = watched.alerts
    assert kind == "changed"
    assert taken in text


def test_position_and_listing_stay_small_as_the_days_go_by(tmp_path):
    watched = Watched(tmp_path)
    for hour in range(0, 30 * 24, 4):
        path = arrive(tmp_path / f"day={hour // 24}/{hour}.csv", b"x", NOON + hour * HOUR)
        assert watched.take() == [path]
    watched.take()
    assert len(watched.source.position()[str(tmp_path)]["settled"]) == 7
    watched.restart()
    assert watched.take() == []
    assert len(list(watched.source.taken())) == 180
    with patch.object(tree, "SWEEP_SHARE", 0), patch("os.scandir", wraps=os.scandir) as scandir:
        newest = arrive(tmp_path / "day=30/0.csv", b"x", NOON + 720 * HOUR)
        assert watched.take() == [newest]
        assert scandir.call_count <= 3
    in_old_folder = arrive(tmp_path / "day=3/late.csv", b"x", NOON + 720 * HOUR)
    assert watched.take() == [in_old_folder]
    assert watched.alerts == []


def test_several_folders_are_merged_by_time_unless_they_overlap(tmp_path):
    paths = [arrive(tmp_path / x, b"x", NOON + n) for n, x in enumerate(["b/1.csv", "a/1.csv"])]
    assert Watched([tmp_path / "a", tmp_path / "b"]).take() == paths
    with pytest.raises(UserError, match="may name the same files"):
        Watched([tmp_path, tmp_path / "b"])
    with pytest.raises(UserError, match="To follow, name a folder"):
        Watched(paths[0]).take()
    with pytest.raises(UserError, match="would train on its own files"):
        Watched(tmp_path, ignored={str(tmp_path)})
