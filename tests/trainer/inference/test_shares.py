import threading
from functools import partial
from itertools import count
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer.core.errors import UserError
from trainer.core.schema import FeatureConfig, TableConfig
from trainer.data.loader.prefetch import MAX_THREADS, prefetch, prefetch_chain
from trainer.data.sources import parquet
from trainer.data.sources.parquet import ParquetSource
from trainer.data.transforms.encoder import Encoder
from trainer.inference.shares import SHARE_ROWS, pieces, shares

NUMBERS = Encoder((), ("n",), ())


@given(st.lists(st.tuples(st.integers(1, 40), st.booleans()), min_size=1), st.integers(1, 5))
def test_the_shares_hold_every_row_once_and_in_order(shapes, scorers):
    files = [ParquetSource(str(n), rows, seekable) for n, (rows, seekable) in enumerate(shapes)]
    dealt = shares(files, scorers)
    parts = [part for share in dealt for part in share]
    found = [(part.path, part.first + row) for part in parts for row in range(part.rows)]
    assert found == [(file.path, row) for file in files for row in range(file.rows)]
    assert all(dealt)
    assert [part for part in parts if not part.seekable] == [f for f in files if not f.seekable]


def test_small_files_go_together_and_a_large_one_is_cut():
    assert len(shares([ParquetSource(str(n), 100) for n in range(5000)])) == 1
    assert len(shares([ParquetSource("large", 3 * SHARE_ROWS + 1)])) == 4
    assert len(shares([ParquetSource("small", 1000)], scorers=4)) == 4


@pytest.fixture(scope="module", autouse=True)
def small_pieces():
    with patch.object(parquet, "LONG_PIECE_ROWS", 12):
        yield


def written(folder, values, group):
    pq.write_table(pa.table({"n": values}), folder / "rows.parquet", row_group_size=group)
    return ParquetSource(str(folder / "rows.parquet"), len(values))


@given(group=st.integers(1, 120), start=st.integers(0, 99), rows=st.integers(1, 100))
def test_threads_decode_every_row_once_and_in_order(tmp_path_factory, group, start, rows):
    part = written(tmp_path_factory.mktemp("rows"), range(100), group).part(start, start + rows)
    found = [n for piece in pieces([part, part], NUMBERS) for n in piece()["dense0"].to_pylist()]
    assert found == 2 * [*range(100)][start : start + rows]


def test_segments_end_with_row_groups_and_name_a_bad_row_by_the_file(tmp_path):
    part = written(tmp_path, ["1"] * 57 + ["x"] + ["1"] * 42, group=10).part(5, 55)
    sizes = [sum(len(piece()) for piece in segment) for segment in part.segments(NUMBERS)]
    assert sizes == [15, 20, 15]
    with pytest.raises(UserError, match="row 58, column 'n'"):
        [piece() for piece in pieces([part.part(0, 5), ParquetSource(part.path, 100)], NUMBERS)]


@pytest.mark.parametrize("wide", [[7] * 120, "x" * 960], ids=["list", "text"])
def test_only_wide_rows_that_are_read_come_in_shorter_pieces(tmp_path, wide):
    table = pa.table({"n": [1] * 24, "n2": [wide[:1]] * 12 + [wide] * 12})
    pq.write_table(table, path := tmp_path / "wide.parquet", 12, use_dictionary=False)

    def sizes(encoder):
        return [len(piece()) for piece in pieces([ParquetSource(str(path), 24)], encoder)]

    with patch.object(parquet, "LONG_PIECE_BYTES", 4800):
        assert sizes(NUMBERS) == [12, 12]
        assert sizes(NUMBERS.keeping({"n2": table["n2"].type})) == [12, 4, 4, 4]


def test_texts_of_many_ids_come_in_short_pieces_however_well_they_are_packed(tmp_path):
    source = written(tmp_path, ["7|" * 500] * 24, group=24)
    feature = "n", FeatureConfig(table="t", separator="|"), TableConfig(rows=9, dim=4)
    with patch.object(parquet, "PIECE_ROWS", 8):
        assert [len(piece()) for piece in pieces([source], Encoder((), (), (feature,)))] == [8] * 3


@pytest.mark.parametrize("good", [0, 1, 5])
def test_an_error_in_reading_ahead_comes_after_all_that_was_read_before_it(good):
    def stream(name):
        yield from (partial(int, n) for n in range(good))
        raise UserError(name)

    found = []
    with pytest.raises(UserError, match="first"):
        found.extend(
            prefetch(prefetch_chain(map(stream, ["first", "second"]), 2, "read"), "encode")
        )
    assert found == [*range(good)]


def test_threads_go_only_so_far_into_endless_streams():
    taken, ahead = [], threading.Semaphore(0)

    def stream():
        for n in count():
            taken.append(name := threading.current_thread().name)
            if name.startswith("read"):
                ahead.release()
            yield n

    items = prefetch_chain((stream() for _ in count()), 4, "read")
    assert [next(items) for _ in range(10)] == [*range(10)]
    assert all(ahead.acquire(timeout=60) for _ in range(2 * 4))
    items.close()
    assert sum(name.startswith("read") for name in taken) <= (MAX_THREADS["read"] + 1) * 4
