"""Parquet under `data.cache_dir`, and damage to the cache."""

from itertools import islice
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.support.runs import ALONE
from tests.support.samples import click_config, clicks, load_splits
from trainer.core.errors import UserError
from trainer.data.loader import windows
from trainer.data.loader.arrow_ops import rebatch
from trainer.data.sources import parquet
from trainer.data.sources.arrow_cache import written
from trainer.io.folder import Folder


@pytest.fixture
def path(tmp_path):
    pq.write_table(clicks(600), tmp_path / "clicks.parquet", row_group_size=100)
    with patch.object(parquet, "MIN_BLOCK_ROWS", 1), patch.object(windows, "WINDOW_ROWS", 130):
        yield tmp_path / "clicks.parquet"


def ids_of(splits, epoch, first_batch=0):
    return torch.cat([x.ids for x in splits.loader("train", ALONE).epoch(epoch, first_batch)])


def test_parquet_is_decoded_once_and_gives_the_same_batches(path):
    plain = load_splits(click_config(path))
    cached = load_splits(click_config(path, data={"cache_dir": str(path.parent / "cache")}))
    assert torch.equal(ids_of(cached, 0, 5), ids_of(plain, 0, 5))
    assert torch.equal(ids_of(cached, 0), ids_of(plain, 0))
    assert len(list((path.parent / "cache").iterdir())) == 6
    expected = ids_of(plain, 1, 3)
    with patch.object(parquet.ParquetSource, "pieces", pytest.fail):
        assert torch.equal(ids_of(cached, 1, 3), expected)


def test_a_damaged_file_of_the_cache_is_refused(path):
    cached = load_splits(click_config(path, data={"cache_dir": str(path.parent / "cache")}))
    ids_of(cached, 0)
    file = next((path.parent / "cache").iterdir())
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.raises(UserError, match=f"{file.name} is damaged. Remove it"):
        list(islice(cached.loader("train", ALONE).batches(), 10))


def test_a_file_is_the_same_however_its_rows_come_in_pieces(tmp_path):
    records = pa.array([b"four" * (1 + n // 100) for n in range(3000)], pa.large_binary())
    for rows in (7, 1500):
        pieces = rebatch([pa.record_batch({"record": records})], rows)
        list(written(Folder(tmp_path), str(rows), pieces, threaded=False, group_bytes=5000))
    assert (tmp_path / "7").read_bytes() == (tmp_path / "1500").read_bytes()
