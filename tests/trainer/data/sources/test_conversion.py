"""Threads convert text to the samples, or the message, that one thread reads from it."""

import gzip
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples import batch_of
from trainer.core.errors import UserError
from trainer.core.schema import FeatureConfig, TableConfig
from trainer.data.discovery.listing import Listed
from trainer.data.discovery.opening import inspect
from trainer.data.sources import arrow_cache, conversion
from trainer.data.sources.options import ReadOptions
from trainer.data.sources.text import csv_parser
from trainer.data.transforms.encoder import Encoder

ENCODER = Encoder(
    ("label",), ("I1",), (("C26", FeatureConfig(table="t"), TableConfig(rows=1000, dim=4)),)
)
CHUNK_BYTES = 600  # a dozen lines


@pytest.fixture(scope="module", autouse=True)
def small_parts():
    with (
        patch.multiple(csv_parser, BLOCK_BYTES=CHUNK_BYTES // 4, CHUNK_BYTES=CHUNK_BYTES),
        patch.object(arrow_cache, "MAX_GROUP_ROWS", 7),
    ):
        yield


def convert(file, encoder, folder):
    return conversion.convert(file, encoder, folder, threaded=True)


def line(number, label=None):
    return "\t".join([label or str(number % 2), str(number), *[""] * 37, f'"é{number}'])


def written(folder, lines, end="\n", last="", name="day_0", **options):
    content = (end.join(lines) + last).encode(errors="surrogateescape")
    (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return inspect(Listed(str(folder / name), True), ReadOptions("criteo", **options), ENCODER)


def rows(source, encoder=ENCODER):
    return [row for piece in source.read(encoder) for row in piece.to_pylist()]


@given(
    st.lists(st.sampled_from([line] * 9 + ["", " ", "\t" * 39, "1\t2"]), max_size=60),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
    st.sampled_from(["day_0", "day_0.gz"]),
)
def test_conversion_keeps_every_row_once_and_in_order(tmp_path_factory, kinds, end, ended, name):
    kinds = [line] * (1 + kinds.count("1\t2")) + kinds
    lines = [line(n) if kind is line else kind for n, kind in enumerate(kinds)]
    folder = tmp_path_factory.mktemp("text")
    file = written(folder, lines, end, end * ended, name, skips_bad_rows=True)
    source = convert(file, ENCODER, folder)
    assert [x["dense0"] for x in rows(source)] == [n for n, x in enumerate(kinds) if x is line]
    assert rows(source) == rows(file)
    assert (source.rows, source.skipped) == (kinds.count(line), kinds.count("1\t2"))


def test_a_line_may_end_anywhere_about_a_chunks_end(tmp_path):
    for blanks in range(60):
        file = written(tmp_path, [*[""] * blanks, *map(line, range(30))], name=f"day_{blanks}")
        assert [x["dense0"] for x in rows(convert(file, ENCODER, tmp_path))] == [*range(30)]
    file = written(tmp_path, [line(0), *[""] * 3 * CHUNK_BYTES, line(1)])
    assert convert(file, ENCODER, tmp_path).rows == 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (line(0, label="2"), "row 41, column 'label': '2' is not a label"),
        ("1\t2", "line 41: it has 2 fields"),
        (line(0) + "\udce9", "is not UTF-8"),
        (line(0) + "x" * 2 * CHUNK_BYTES, "after row 40: a row is over"),
        (line(0) + "x" * (CHUNK_BYTES // 2), "after row 40: a row is over"),
    ],
    ids=["value", "fields", "bytes", "endless", "long"],
)
def test_the_first_fault_is_named_by_its_position_in_the_file(tmp_path, fault, message):
    lines = [*map(line, range(40)), fault, *map(line, range(20)), "0", line(0, label="3")]
    with pytest.raises(UserError, match=message):
        convert(written(tmp_path, lines), ENCODER, tmp_path / "cache")
    assert not [*tmp_path.glob("cache/*")]


def test_the_limit_on_skipped_rows_counts_the_good_rows_of_earlier_chunks(tmp_path):
    lines = [*map(line, range(1100)), *["1\t2"] * 1100]
    assert convert(written(tmp_path, lines, skips_bad_rows=True), ENCODER, tmp_path).skipped == 1100
    with pytest.raises(UserError, match=r"line 1101: .* none is skipped"):
        convert(written(tmp_path, [*lines, "1\t2"], skips_bad_rows=True), ENCODER, tmp_path)


def test_a_converted_file_is_read_from_any_row_and_without_its_features(tmp_path):
    source = convert(written(tmp_path, map(line, range(21))), ENCODER, tmp_path)
    whole = rows(source)
    for start in range(21):
        for stop in range(start + 1, 23):
            assert rows(source.part(start, stop)) == whole[start:stop]
    assert rows(source.part(6, 7), ENCODER.without_features()) == [{"label0": 0, "dense0": 6}]


def test_a_feature_may_have_no_id_in_whole_groups(tmp_path):
    lines = [line(n) if n >= 14 else line(n).rpartition('"')[0] for n in range(21)]
    groups = convert(written(tmp_path, lines), ENCODER, tmp_path).read(ENCODER.packing())
    assert [len(batch_of(ENCODER, group).ids) for group in groups] == [0, 0, 7]
