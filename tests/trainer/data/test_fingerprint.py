"""Any change to a training file is noticed, and only files that may have changed are read again."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from pyarrow import fs

from tests.support.s3 import s3_bucket
from tests.support.samples import found
from tests.trainer.data.test_dataset import CSV, TABLE, config_for
from trainer.core.errors import UserError
from trainer.data import fingerprint
from trainer.data.fingerprint import Checksums, Fingerprint
from trainer.data.sources.conversion import convert
from trainer.data.transforms.encoder import Encoder
from trainer.io.version import Version


@pytest.fixture
def folder(tmp_path):
    """One file of 6 MB among 99 tiny ones."""
    (folder := tmp_path / "data").mkdir()
    for n in range(99):
        (folder / f"{n}.csv").write_text(CSV)
    (folder / "large.csv").write_text(CSV + "0,1,2,3,4\n" * 600_000)
    return folder


def checksums(folder, recorded=None):
    return Checksums(found(config_for(folder)).files, recorded or {})


def recorded(folder, earlier=None):
    with (taken := checksums(folder, earlier)).reading():
        assert taken.finish() == []
    return taken.fingerprints()


def flip_a_label(path):
    """Keep the size and the time, and leave both ends of the file alone."""
    status, text = path.stat(), bytearray(path.read_bytes())
    text[text.index(b"\n0", len(text) // 2) + 1] = ord("1")
    path.write_bytes(text)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def counting_reads():
    return patch.object(fingerprint, "_checksum", wraps=fingerprint._checksum)


def test_one_flipped_label_in_the_middle_of_a_large_file_is_noticed(folder):
    before = recorded(folder)
    flip_a_label(folder / "large.csv")
    assert "large.csv (6,000,073 bytes) has changed" in checksums(folder, before).change


def test_a_new_run_waits_for_no_checksum_and_a_resume_reads_only_touched_files(folder):
    with counting_reads() as read:
        checksums(folder)
    assert read.call_count == 0
    before = recorded(folder)
    (folder / "7.csv").write_text(CSV)
    with counting_reads() as read:
        after = recorded(folder, before)
    assert [Path(call.args[0].path).name for call in read.call_args_list] == ["7.csv"]
    assert after == before


def test_files_may_be_copied_elsewhere_but_not_added_or_removed(folder, tmp_path):
    before = recorded(folder)
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    assert checksums(copy, before).change is None
    (copy / "large.csv").unlink()
    assert "no file in place of" in checksums(copy, before).change


def test_a_file_with_no_checksum_yet_must_keep_its_time(folder, tmp_path):
    early = checksums(folder).fingerprints()
    moved = shutil.move(folder, tmp_path / "moved")
    assert checksums(moved, early).change is None
    os.utime(moved / "7.csv", (0, 0))
    assert "whose checksum was not yet known" in checksums(moved, early).change


def test_a_checksum_of_only_the_ends_still_counts_and_is_then_completed(folder):
    """Thousands of files left each a share of 64 KiB, in checkpoints that have no files' times."""
    data = (folder / "large.csv").read_bytes()
    ends = xxhash.xxh3_64_hexdigest(data[: 2**15] + data[-(2**15) :])
    (file,) = found(config_for(folder / "large.csv")).files["train"]
    earlier = {"train": [Fingerprint("old", len(data), ends)] * 4096}
    assert Checksums({"train": [file] * 4096}, earlier).change is None

    whole = xxhash.xxh3_64_hexdigest(data)
    (after,) = recorded(file.path, {"train": [Fingerprint("old", len(data), whole)]})["train"]
    assert (after.checksum, after.modified) == (whole, file.version.modified)


def test_a_file_that_changes_before_its_checksum_is_taken_gets_none(folder):
    taken = checksums(folder)
    (folder / "7.csv").write_text(CSV + "0,1,2,3,4\n")
    with taken.reading():
        assert taken.finish() == [str(folder / "7.csv")]


@pytest.mark.parametrize("name", ["a.parquet", "a.csv", "a.jsonl"])
def test_a_file_that_is_replaced_after_the_checks_is_not_read(tmp_path, name):
    def write(labels):
        frame = TABLE.set_column(0, "label", [labels]).to_pandas()
        writers = {".parquet": frame.to_parquet, ".csv": frame.to_csv}
        writers[".jsonl"] = lambda path: frame.to_json(path, orient="records", lines=True)
        writers[Path(name).suffix](tmp_path / "new")
        (tmp_path / "new").replace(tmp_path / name)

    write([1, 0, 1])
    config = config_for(tmp_path / name)
    (file,) = found(config).files["train"]
    write([0, 1, 0])
    with pytest.raises(UserError, match=f"{name} has changed since the command began"):
        convert(file, Encoder.of(config.data_spec), tmp_path / "cache", threaded=True)


def test_no_row_is_passed_on_after_a_file_is_rewritten_in_place(tmp_path):
    pq.write_table(pa.concat_tables([TABLE] * 6000), path := tmp_path / "a.parquet")
    config = config_for(path)
    pieces = found(config).files["train"][0].read(Encoder.of(config.data_spec))
    next(pieces)
    path.write_bytes(path.read_bytes())
    with pytest.raises(UserError, match="has changed"):
        next(pieces)


def test_the_cache_does_not_serve_a_file_that_was_edited_at_the_same_size_and_time(folder):
    config = config_for(folder / "large.csv")

    def cached():
        return convert(
            found(config).files["train"][0],
            Encoder.of(config.data_spec),
            folder.parent,
            threaded=True,
        ).path

    first = cached()
    flip_a_label(folder / "large.csv")
    assert cached() != first


def test_another_nodes_older_copy_of_a_file_passes_and_a_later_one_does_not(tmp_path):
    (path := tmp_path / "a.csv").write_text(CSV)
    seen = replace(Version.of(str(path)), modified=1)
    assert not seen.holds_for(str(path))
    assert replace(seen, host="head").holds_for(str(path))
    assert not replace(seen, host="head", seen_at=int(seen.tag) - 1).holds_for(str(path))


def test_an_object_that_is_replaced_within_its_second_is_told_by_its_etag():
    def upload(uri, text):
        system, path = fs.FileSystem.from_uri(uri)
        with system.open_output_stream(path) as file:
            file.write(text.encode())

    with s3_bucket() as (bucket, variables), patch.dict(os.environ, variables):
        upload(uri := f"{bucket}/a.csv", CSV)
        before, (file,) = recorded(uri), found(config_for(uri)).files["train"]
        early = {"train": [replace(before["train"][0], checksum=None, modified=0)]}
        upload(uri, CSV)
        assert checksums(uri, before).change is checksums(uri, early).change is None
        upload(uri, CSV.replace("\n0", "\n1"))
        assert "has changed" in checksums(uri, before).change
        with pytest.raises(UserError, match="has changed"):
            next(file.read(Encoder.of(config_for(uri).data_spec)))


def test_a_file_that_is_swapped_for_one_of_its_size_and_time_is_noticed(folder):
    early, (*_, file) = checksums(folder).fingerprints(), found(config_for(folder)).files["train"]
    flip_a_label(shutil.copy2(file.path, folder.parent / "new"))
    (folder.parent / "new").replace(file.path)
    assert "may have changed" in checksums(folder, early).change
    with pytest.raises(UserError, match="has changed"):
        next(file.read(Encoder.of(config_for(folder).data_spec)))


def test_renaming_a_partition_folder_changes_the_data_only_if_the_run_reads_that_column(tmp_path):
    (part := tmp_path / "data" / "day=1" / "user=1").mkdir(parents=True)
    pq.write_table(TABLE.drop_columns("user"), part / "a.parquet")
    before = recorded(tmp_path / "data")
    day = part.parent.rename(tmp_path / "data" / "day=2")
    assert checksums(tmp_path / "data", before).change is None
    (day / "user=1").rename(day / "user=7")
    assert "user=7" in checksums(tmp_path / "data", before).change
