"""Text that is converted in parts gives the samples, or the message, of one pass over it."""

import json
from dataclasses import replace
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples import files_at
from trainer.core.errors import UserError
from trainer.core.schema import FeatureConfig, TableConfig
from trainer.data.dataset import Dataset
from trainer.data.jobs import run_here
from trainer.data.sources.conversion import convert_all
from trainer.data.sources.text import parts
from trainer.data.transforms.encoder import Encoder

FEATURE = "title", FeatureConfig(table="t"), TableConfig(rows=2**30, dim=4)
ENCODER = Encoder(("label",), ("row",), (FEATURE,))
TITLES = ["plain", '"a, b"', '"say ""hi"""', '"two\nlines"', '"x\ny,3,z\nw"', '5" disk', ""]


def written(folder, titles, end="\n", start="", **options):
    lines = ["label,row,title", *(f"{n % 2},{n},{title}" for n, title in enumerate(titles))]
    (folder / "log.csv").write_text(start + end.join(lines), newline="")
    (file,) = files_at([folder / "log.csv"], ENCODER, **options)
    return file


def converted(file, cache, part_bytes):
    with patch.object(parts, "PART_BYTES", part_bytes):
        return convert_all([file], ENCODER, str(cache), run_here)[file.path]


def rows(source):
    return [row for piece in source for row in piece.to_pylist()]


@given(
    st.lists(st.sampled_from(TITLES), max_size=20),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "\ufeff", "Report\n\n"]),
    st.integers(30, 120),
)
def test_parts_of_any_size_give_every_row_once(tmp_path_factory, titles, end, start, part_bytes):
    folder = tmp_path_factory.mktemp("text")
    file = written(folder, ["first", *titles], end, start, quoting="standard")
    dataset = Dataset(converted(file, folder / "cache", part_bytes))
    assert rows(dataset.read(ENCODER, 0, dataset.rows)) == rows(file.read(ENCODER))


def test_only_a_cut_inside_quotes_keeps_a_file_from_being_shared(tmp_path):
    file = written(tmp_path, ['"a, b"'] * 100)
    assert len(converted(file, tmp_path / "shared", 200)) == 7
    file = written(tmp_path, ['"a' + "\nb" * 200 + '"'] * 3)
    assert [x.rows for x in converted(file, tmp_path / "whole", 200)] == [3]


def test_a_fault_in_a_later_part_is_named_by_its_row_in_the_file(tmp_path):
    file = written(tmp_path, ["a"])
    with (tmp_path / "log.csv").open("a") as text:  # after the check of its first rows
        text.write("\n0,1,a" * 8999 + "\n0,1,1e+99" + "\n0,1,a" * 50)
    file = replace(file, version=None)
    with pytest.raises(UserError, match="row 9001, column 'title'"):
        converted(file, tmp_path / "cache", 20_000)


def test_a_later_part_that_is_not_utf8_is_refused(tmp_path):
    file = written(tmp_path, ["a"])
    with (tmp_path / "log.csv").open("ab") as text:
        text.write(b"\n0,1,a" * 8999 + "\n0,1,café au lait".encode("latin-1"))
    with pytest.raises(UserError, match="is not UTF-8"):
        converted(replace(file, version=None), tmp_path / "cache", 20_000)


def test_bad_rows_are_counted_over_all_parts(tmp_path):
    file = written(tmp_path, ["a", "b", "c,d"] * 100, skips_bad_rows=True)
    parts = converted(file, tmp_path / "cache", 500)
    assert len(parts) > 1
    assert (sum(x.rows for x in parts), sum(x.skipped for x in parts)) == (200, 100)


def json_lines(folder, titles, end="\n", start=""):
    rows = ({"label": n % 2, "row": n, "title": title} for n, title in enumerate(titles))
    (folder / "log.jsonl").write_text(start + end.join(map(json.dumps, rows)), newline="")
    (file,) = files_at([folder / "log.jsonl"], ENCODER)
    return file


@given(
    st.lists(st.sampled_from(["plain", "two\nlines", "7", 7, "2024-01-02", None]), max_size=20),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from(["", "\ufeff"]),
    st.integers(30, 200),
)
def test_parts_of_json_lines_give_every_row_once(tmp_path_factory, titles, end, start, part_bytes):
    folder = tmp_path_factory.mktemp("json")
    file = json_lines(folder, ["first", *titles], end, start)
    dataset = Dataset(converted(file, folder / "cache", part_bytes))
    assert rows(dataset.read(ENCODER, 0, dataset.rows)) == rows(file.read(ENCODER))


def test_json_lines_are_shared_and_a_fault_is_named_by_its_row_in_the_file(tmp_path):
    file = json_lines(tmp_path, ["a"] * 100)
    assert [x.rows for x in converted(file, tmp_path / "cache", 1000)] == [26, 25, 25, 24]
    with (tmp_path / "log.jsonl").open("a") as text:
        text.write("\n{broken")
    with pytest.raises(UserError, match=r"row 101: .{broken. is not a JSON object"):
        converted(replace(file, version=None), tmp_path / "other", 1000)
