"""A table's folder also keeps rows that its log has deleted or replaced."""

import json
import os
import shutil
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from tests.support.s3 import s3_bucket
from tests.trainer.data.test_dataset import TABLE, config_for, samples
from trainer.core.errors import UserError
from trainer.data.discovery.finding import find_data

deltalake = pytest.importorskip("deltalake")

FLIPPED = TABLE.set_column(0, "label", [[0, 1, 0]])


@pytest.fixture
def expected(tmp_path):
    pq.write_table(TABLE, tmp_path / "clean.parquet")
    return samples(tmp_path / "clean.parquet")


@pytest.fixture
def table(tmp_path):
    root = tmp_path / "lake" / "my clicks"
    deltalake.write_deltalake(root, FLIPPED)
    deltalake.write_deltalake(root, TABLE, mode="overwrite")
    return root


def commit(root, *actions):
    log = root / "_delta_log"
    number = len(list(log.glob("*.json")))
    (log / f"{number:020}.json").write_text("".join(json.dumps(x) + "\n" for x in actions))


def last_action(root, kind):
    logs = sorted((root / "_delta_log").glob("*.json"))
    actions = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
    return [action[kind] for action in actions if kind in action][-1]


def test_only_live_files_are_read_however_the_table_is_reached(table, expected):
    by_the_shell = sorted(map(str, table.glob("*.parquet")))
    assert len(by_the_shell) == 2
    for entry in (table, f"{table}/", f"file://{table}", table.parent, f"{table}/*.parquet"):
        assert samples(entry) == expected
    assert samples(table, train=by_the_shell) == expected


def test_a_table_in_s3_is_read_through_its_log(table, expected):
    with s3_bucket() as (bucket, variables), patch.dict(os.environ, variables):
        fs.copy_files(str(table), f"{bucket}/clicks")
        assert samples(f"{bucket}/clicks") == samples(f"{bucket}/clicks/*.parquet") == expected
        assert samples(bucket) == expected


def test_partition_values_and_later_columns_come_from_the_log(tmp_path):
    root, rows = tmp_path / "table", TABLE.set_column(2, "user", [["a/b c%"] * 3])
    deltalake.write_deltalake(root, rows.drop_columns("price"), partition_by="user")
    later = TABLE[:1].set_column(2, "user", [["z"]])
    deltalake.write_deltalake(root, later, mode="append", schema_mode="merge")
    gaps = rows.set_column(1, "price", [pa.nulls(3, pa.float64())])
    pq.write_table(pa.concat_tables([gaps, later]), tmp_path / "clean.parquet")
    assert samples(root) == samples(tmp_path / "clean.parquet")
    pq.write_table(later, tmp_path / "clean.parquet")
    assert samples(root / "user=z") == samples(tmp_path / "clean.parquet")


def test_a_run_keeps_its_version_when_the_table_grows_and_moves(table, tmp_path):
    first = find_data(config_for(table).data_spec, pytest.fail)
    deltalake.write_deltalake(table, FLIPPED, mode="append")
    moved = shutil.move(table, tmp_path / "moved")
    again = find_data(config_for(moved).data_spec, pytest.fail, first.table_versions)
    assert [*again.table_versions.values()] == [1]
    names = [[x.path.rpartition("/")[2] for x in run.files["train"]] for run in (first, again)]
    assert names[0] == names[1]
    assert len(find_data(config_for(moved).data_spec, pytest.fail).files["train"]) == 2


def test_a_live_file_that_is_gone_is_not_skipped(table):
    deltalake.write_deltalake(table, FLIPPED, mode="append")
    (table / (name := last_action(table, "add")["path"])).unlink()
    with pytest.raises(UserError, match=f"{name} cannot be read"):
        samples(table)


def with_features(*features):
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    return {"protocol": versions | {"readerFeatures": features, "writerFeatures": features}}


def test_deletion_vectors_are_refused_only_once_a_file_has_one(table, expected):
    commit(table, with_features("deletionVectors"))
    assert samples(table) == expected
    added = last_action(table, "add")
    # Row 0 as a portable Roaring bitmap, after the format's magic number, in Z85.
    inline = "^Bg9^0rr910000000000iXQKl0rr91000005c8Xg00000"
    vector = {"storageType": "i", "pathOrInlineDv": inline, "sizeInBytes": 34, "cardinality": 1}
    removed = {"path": added["path"], "deletionTimestamp": 1, "dataChange": True}
    commit(table, {"remove": removed}, {"add": added | {"deletionVector": vector}})
    with pytest.raises(UserError, match="uses deletion vectors"):
        samples(table)


def test_column_mapping_and_unknown_features_are_refused_by_name(table, tmp_path):
    mapped = {"delta.columnMapping.mode": "name"}
    deltalake.write_deltalake(tmp_path / "mapped", TABLE, configuration=mapped)
    with pytest.raises(UserError, match="uses column mapping"):
        samples(tmp_path / "mapped")
    commit(table, with_features("timeLoops"))
    with pytest.raises(UserError, match="timeLoops"):
        samples(table)


@pytest.mark.parametrize(
    ("marker", "name"),
    [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")],
)
def test_other_kinds_of_table_are_refused_by_name(tmp_path, marker, name):
    root = tmp_path / "lake" / "table"
    (root / marker).parent.mkdir(parents=True)
    (root / marker).touch()
    (root / "data").mkdir()
    pq.write_table(TABLE, root / "data" / "part.parquet")
    for entry in (root, root.parent, root / "data", root / "data" / "*.parquet"):
        with pytest.raises(UserError, match=f"table is an Apache {name} table"):
            samples(entry)


def test_a_link_to_a_partition_leads_only_to_its_live_files(tmp_path, expected):
    for rows in (FLIPPED, TABLE):
        rows = rows.append_column("day", [[1] * 3])
        deltalake.write_deltalake(tmp_path / "table", rows, partition_by="day", mode="overwrite")
    (tmp_path / "latest").symlink_to(tmp_path / "table" / "day=1")
    assert samples(tmp_path / "latest") == samples(tmp_path / "latest" / "*") == expected
