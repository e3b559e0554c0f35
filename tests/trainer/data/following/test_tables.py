"""A followed Delta Lake table offers each appended row once, however its files are rewritten."""

import shutil

import pyarrow.parquet as pq
import pytest

from tests.support.samples import clicks
from tests.trainer.data.following.test_folders import Watched
from trainer.core.errors import UserError

deltalake = pytest.importorskip("deltalake")


def append(root, rows, **options):
    deltalake.write_deltalake(root, clicks(rows), mode="append", **options)


def rows_taken(watched):
    return [pq.read_metadata(path).num_rows for path in watched.take()]


def test_appends_are_offered_and_a_compaction_is_not(tmp_path):
    append(tmp_path, 3)
    deltalake.write_deltalake(tmp_path, clicks(4), mode="overwrite")
    watched = Watched(tmp_path)
    assert rows_taken(watched) == [4]
    append(tmp_path, 5)
    assert rows_taken(watched) == [5]
    watched.restart()
    append(tmp_path, 6)
    assert deltalake.DeltaTable(tmp_path).optimize.compact()["numFilesRemoved"] == 3
    append(tmp_path, 7)
    assert rows_taken(watched) == [6, 7]
    assert watched.source.position()[str(tmp_path)]["settled"] == []
    assert watched.alerts == []


def test_rewritten_rows_are_reported_and_not_offered(tmp_path):
    append(tmp_path, 20)
    watched = Watched(tmp_path)
    watched.take()
    deltalake.DeltaTable(tmp_path).delete("flag = 1")
    assert watched.take() == []
    ((kind, _, text),) = watched.alerts
    assert kind == "changed"
    assert "Version 1" in text


def test_table_may_be_made_after_the_start_and_its_first_file_seen_before_its_log(tmp_path):
    root = tmp_path / "table"
    watched = Watched(root)
    assert watched.take() == []
    append(root, 3)
    (root / "_delta_log").rename(tmp_path / "log")
    assert rows_taken(watched) == [3]
    (tmp_path / "log").rename(root / "_delta_log")
    append(root, 4)
    deltalake.DeltaTable(root).optimize.compact()
    assert rows_taken(watched) == [4]


def test_partition_is_followed_alone_and_gives_its_column(tmp_path):
    from_before = Watched(tmp_path / "flag=1")
    append(tmp_path, 20, partition_by=["flag"])
    from_after = Watched(tmp_path / "flag=1")
    append(tmp_path, 30, partition_by=["flag"])
    for watched in (from_before, from_after):
        assert [dict(x.constants)["flag"] for x in watched.source.arrivals()] == ["1", "1"]


def test_log_that_does_not_lead_on_is_refused(tmp_path):
    root = tmp_path / "table"
    append(root, 3)
    cleaned, replaced = Watched(root), Watched(root)
    for watched in (cleaned, replaced):
        watched.take()
        watched.restart()
    append(root, 4)
    append(root, 5)
    deltalake.DeltaTable(root).create_checkpoint()
    for version in (0, 1):
        (root / f"_delta_log/{version:020}.json").unlink()
    with pytest.raises(UserError, match="no longer has version 1"):
        cleaned.take()
    shutil.rmtree(root)
    append(root, 3)
    with pytest.raises(UserError, match="no longer the table"):
        replaced.take()
    with pytest.raises(UserError, match="To follow it, name its own folder"):
        Watched(tmp_path).take()
