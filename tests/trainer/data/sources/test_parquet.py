from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from trainer.core.errors import UserError
from trainer.core.schema import FeatureConfig, TableConfig
from trainer.data.discovery.listing import Listed
from trainer.data.sources import parquet
from trainer.data.sources.parquet import ParquetSource
from trainer.data.transforms.encoder import Encoder

NUMBERS = Encoder((), ("n",), ()).packing()


def written(folder, values, group):
    pq.write_table(pa.table({"n": values}), folder / "rows.parquet", row_group_size=group)
    return ParquetSource(str(folder / "rows.parquet"), len(values))


@pytest.mark.parametrize("wide", [[7] * 120, "x" * 960], ids=["list", "text"])
def test_only_wide_rows_that_are_read_come_in_shorter_pieces(tmp_path, wide):
    table = pa.table({"n": [1] * 24, "n2": [wide[:1]] * 12 + [wide] * 12})
    pq.write_table(table, path := tmp_path / "wide.parquet", 12, use_dictionary=False)

    def sizes(encoder):
        return [len(piece) for piece in ParquetSource(str(path), 24).read(encoder)]

    with patch.object(parquet, "PIECE_BYTES", 4800):
        assert sizes(NUMBERS) == [24]
        assert sizes(NUMBERS.keeping({"n2": table["n2"].type})) == [4] * 6


@pytest.mark.parametrize(("length", "sizes"), [(2, [24]), (120, [4] * 6)])
def test_a_small_file_is_one_piece_unless_its_rows_are_wide(tmp_path, length, sizes):
    table = pa.table({"n": [1] * 24, "ids": [[7] * length] * 24})
    pq.write_table(table, path := tmp_path / "small.parquet")
    encoder = NUMBERS.keeping({"ids": table["ids"].type})
    with patch.object(parquet, "PIECE_BYTES", 4800):
        source = parquet.inspect(Listed(str(path), outright=True), encoder)
        assert source.is_one_piece == (sizes == [24])
        assert [len(piece) for piece in source.read(encoder)] == sizes


def test_texts_of_many_ids_come_in_short_pieces_however_well_they_are_packed(tmp_path):
    source = written(tmp_path, ["7|" * 500] * 24, group=24)
    feature = "n", FeatureConfig(table="t", separator="|"), TableConfig(rows=9, dim=4)
    with patch.object(parquet, "PIECE_ROWS", 8):
        assert [len(x) for x in source.read(Encoder((), (), (feature,)).packing())] == [8] * 3


@pytest.mark.parametrize(("distinct", "is_coded"), [(50, True), (200_000, False)])
def test_text_with_a_small_dictionary_is_read_as_one_and_gives_the_same_rows(
    tmp_path, distinct, is_coded
):
    values = [f"id-{n * 7919 % distinct}" if n % 9 else None for n in range(200_000)]
    source = written(tmp_path, values, group=120_000)
    feature = "n", FeatureConfig(table="t"), TableConfig(rows=10**6, dim=4)
    encoder = Encoder((), (), (feature,))
    pieces = list(source.pieces(encoder.packing()))
    assert {pa.types.is_dictionary(piece.args[0]["n"].type) for piece in pieces} == {is_coded}
    found = pa.concat_batches([encoder.unpack(piece()["record"], encoder) for piece in pieces])
    assert found == pa.concat_batches(list(source.read(encoder)))


def test_an_index_beyond_its_dictionary_is_refused():
    indices = pa.array([0, 7], pa.int32())
    raw = pa.record_batch({"n": pa.DictionaryArray.from_arrays(indices, ["a", "b"], safe=False)})
    feature = "n", FeatureConfig(table="t"), TableConfig(rows=9, dim=4)
    with pytest.raises(UserError, match="file cannot be read"):
        Encoder((), (), (feature,)).packing().encode(raw, {"n": "n"}, "file", 0)
