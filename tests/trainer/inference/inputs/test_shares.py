from itertools import pairwise
from unittest.mock import Mock, patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer.core.errors import UserError
from trainer.data.loader.arrow_ops import rebatch
from trainer.data.sources import parquet
from trainer.data.sources.parquet import ParquetSource
from trainer.data.transforms.encoder import Encoder
from trainer.inference.inputs import interleaving
from trainer.inference.inputs.interleaving import Interleaving
from trainer.inference.inputs.shares import SHARE_BLOCKS, SHARE_ROWS, shares

NUMBERS = Encoder((), ("n",), ()).keeping({"n": pa.int64()})


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 50)), min_size=1), st.integers(1, 5))
def test_the_shares_hold_every_row_once_and_in_order(shapes, scorers):
    files = [
        ParquetSource(str(n), rows, starts=tuple(range(0, rows, group)))
        for n, (rows, group) in enumerate(shapes)
    ]
    dealt = shares(files, scorers)
    parts = [part for share in dealt for part in share]
    found = [(part.path, part.first + row) for part in parts for row in range(part.rows)]
    assert found == [(file.path, row) for file in files for row in range(file.rows)]
    assert all(dealt)


def test_small_files_go_together_and_a_large_one_is_cut():
    assert len(shares([ParquetSource(str(n), 100) for n in range(5000)])) == 1
    rows = 3 * SHARE_BLOCKS * SHARE_ROWS + 1
    assert len(shares([ParquetSource("large", rows, starts=(*range(0, rows, SHARE_ROWS),))])) == 4
    assert len(shares([ParquetSource("one group", 1000)], scorers=4)) == 4


@pytest.fixture(scope="module", autouse=True)
def small_pieces():
    with patch.object(parquet, "LONG_PIECE_ROWS", 7):
        yield


def blocks_of(folder, values, starts):
    pq.write_table(pa.table({"n": values}), folder / "rows.parquet")
    return ParquetSource(str(folder / "rows.parquet"), len(values), starts=starts).blocks()


@given(st.sets(st.integers(1, 99), max_size=9), st.integers(1, 30), st.sampled_from([1, 2**20]))
def test_results_come_out_in_the_files_order(tmp_path_factory, cuts, batch_size, budget):
    blocks = blocks_of(tmp_path_factory.mktemp("rows"), range(100), (0, *sorted(cuts)))
    files = Interleaving(blocks, NUMBERS)
    with patch.object(interleaving, "EARLY_BYTES", budget):
        results = files.in_order(rebatch(files.samples(), batch_size))
        assert [n for batch in results for n in batch["kept0"].to_pylist()] == list(range(100))


@pytest.mark.parametrize(("budget", "early_rows"), [(1, 3), (2**20, 40)])
def test_later_files_are_read_early_only_while_their_results_fit(tmp_path, budget, early_rows):
    with patch.object(interleaving, "EARLY_BYTES", budget):
        samples = Interleaving(blocks_of(tmp_path, range(100), (0, 60)), NUMBERS).samples()
        read = [n for piece in samples for n in piece["kept0"].to_pylist()]
    assert read.index(59) - 59 == early_rows


@pytest.mark.parametrize(("kept_bytes", "at_least"), [(0, 16), (96, 7)])
def test_row_groups_of_a_million_rows_are_decoded_side_by_side(kept_bytes, at_least):
    def row_group(number):
        kept = pa.repeat(pa.scalar(bytes(kept_bytes), pa.binary(kept_bytes)), 2**14)
        piece = pa.record_batch({"record": pa.repeat(number, 2**14), "kept0": kept})
        return Mock(pieces=lambda *_: [piece.slice] * 64)

    def noted(piece):
        numbers.append(piece["record"][0].as_py())
        return piece

    numbers = []
    files = Interleaving([*map(row_group, range(16))], NUMBERS)
    with patch.object(interleaving, "cores", lambda at_most: at_most):
        assert sum(map(len, files.in_order(map(noted, files.samples())))) == 2**24
    turns = 1 + sum(later <= earlier for earlier, later in pairwise(numbers))
    assert len(numbers) / turns >= at_least


def test_the_first_bad_row_is_named_though_a_later_one_is_met_first(tmp_path):
    values = ["1"] * 57 + ["x"] + ["1"] * 2 + ["y"] * 40
    with pytest.raises(UserError, match="row 58, column 'n'"):
        list(Interleaving(blocks_of(tmp_path, values, (0, 60)), NUMBERS).samples())
