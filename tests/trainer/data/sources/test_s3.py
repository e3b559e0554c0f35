"""Data in S3 gives the samples that it gives on a disk, in few requests."""

import gzip
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv, feather, orc

from tests.support.samples import click_config, files_at, read_all
from trainer.data.discovery.listing import Lister
from trainer.data.fingerprint import blocks_of
from trainer.data.sources import parquet_ranges
from trainer.data.transforms.encoder import Encoder

ROWS = 200_000


def noise(rows=ROWS, seed=0):
    """Four columns that do not compress, of 8 bytes a row."""
    rng = np.random.default_rng(seed)
    return pa.table({name: rng.integers(2**62, size=rows) for name in "abcd"})


def stored(table, name, group_rows=ROWS // 4):
    """Return the bytes of a file, in the format that its name tells."""
    sink = pa.BufferOutputStream()
    if name.endswith(".parquet"):
        pq.write_table(table, sink, row_group_size=group_rows, use_dictionary=False)
    elif name.endswith(".orc"):
        orc.write_table(table, sink, stripe_size=32 * group_rows)
    elif name.endswith(".arrow"):
        feather.write_feather(table, sink, chunksize=1000)
    elif name.endswith(".arrows"):
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=1000)
    elif ".jsonl" in name:
        sink.write(table.to_pandas().to_json(orient="records", lines=True).encode())
    else:
        csv.write_csv(table, sink)
    data = sink.getvalue().to_pybytes()
    return gzip.compress(data, 1) if name.endswith(".gz") else data


def uploaded(remote, name, data, columns="abcd"):
    """Return the checked file, and the encoder that keeps these columns."""
    remote.write(name, data)
    encoder = Encoder.of_kept(list(columns))
    (file,) = files_at([remote.path(name)], encoder.keeping(dict.fromkeys(columns, pa.int64())))
    return file, encoder.keeping(dict.fromkeys(columns, pa.int64()))


def values(batches):
    return np.stack(pa.Table.from_batches(list(batches)).columns)


def downloads(proxy):
    return [request.response_bytes for request in proxy.requests if request.method == "GET"]


def waits(proxy):
    """Each round of downloads ends with a check of the version. One more request opens the file."""
    return sum(request.method == "HEAD" for request in proxy.requests) - 1


def test_a_parquet_file_on_s3_gives_the_same_samples_as_on_disk(remote, clicks_file):
    remote.write("clicks.parquet", Path(clicks_file).read_bytes())
    samples = read_all(click_config(remote.path("clicks.parquet"), data={"valid": []}))

    assert samples.num_rows == 1001
    local = read_all(click_config(clicks_file))
    np.testing.assert_equal(samples.to_pydict(), local.to_pydict())  # a missing price is NaN


@pytest.mark.parametrize(
    ("name", "most"),
    [("a.parquet", 2), ("a.orc", 8), ("a.arrow", 6), ("a.arrows", 5), ("a.csv.gz", 4)],
)
def test_a_file_is_downloaded_once_in_a_few_requests(remote, proxy, name, most):
    table = noise()
    file, encoder = uploaded(remote, name, data := stored(table, name))
    proxy.reset()
    np.testing.assert_equal(values(file.read(encoder)), np.stack(table.columns))
    assert len(downloads(proxy)) <= most
    assert len(proxy.requests) <= 2 * most + 1
    assert sum(downloads(proxy)) <= len(data) + 2**17


@pytest.mark.parametrize("threaded", [False, True])
def test_only_the_wanted_columns_and_row_groups_are_downloaded(remote, proxy, threaded):
    table = noise()
    file, encoder = uploaded(remote, "a.parquet", data := stored(table, "a.parquet"), "ac")
    proxy.reset()
    found = values(file.part(60_000, 140_000).read(encoder, threaded))
    np.testing.assert_equal(found, np.stack(table.select(["a", "c"])[60_000:140_000].columns))
    assert sum(downloads(proxy)) < len(data) / 4 + 2**17


@pytest.mark.parametrize("group_rows", [5_000, ROWS])
@pytest.mark.parametrize("threaded", [False, True])
def test_a_large_file_or_row_group_is_never_held_whole(remote, proxy, group_rows, threaded):
    table = noise()
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, group_rows, use_dictionary=False, data_page_size=2**15)
    file, encoder = uploaded(remote, "a.parquet", sink.getvalue())
    proxy.reset()
    with patch.multiple(parquet_ranges, REQUEST_BYTES=2**20, HELD_BYTES=2**21):
        batches = file.read(encoder, threaded)
        first = next(batches)
        assert sum(downloads(proxy)) <= 2**21 + 2**17
        np.testing.assert_equal(values([first, *batches]), np.stack(table.columns))
    assert waits(proxy) <= 10
    assert sum(downloads(proxy)) <= len(sink.getvalue()) + 2**17


@pytest.mark.parametrize("rows", [1000, 2**18])
def test_a_streamed_row_group_waits_for_all_of_its_columns_at_once(remote, proxy, rows):
    rng = np.random.default_rng(0)
    table = pa.table({name: rng.integers(2**17, size=2**18) for name in "abcdefghijkl"})
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    file, encoder = uploaded(remote, "a.parquet", sink.getvalue(), table.column_names)
    proxy.reset()
    with patch.object(parquet_ranges, "HELD_BYTES", 2**23):
        found = values(file.part(0, rows).read(encoder))
    np.testing.assert_equal(found, np.stack(table[:rows].columns))
    assert waits(proxy) <= 5


def test_the_first_rows_of_a_large_row_group_cost_only_its_first_pages(remote, proxy):
    data = stored(noise(2**20), "a.parquet", 2**20)
    uploaded(remote, "a.parquet", data)
    assert sum(downloads(proxy)) < len(data) / 4


def test_checking_a_folder_takes_three_requests_for_each_further_file(remote, proxy):
    data = stored(noise(10), "a.parquet")
    encoder = Encoder.of_kept(["a"]).keeping({"a": pa.int64()})
    counts = []
    for names in (range(2), range(2, 7)):
        for name in names:
            remote.write(f"{name}.parquet", data)
        proxy.reset()
        files_at([remote], encoder)
        counts.append(len(proxy.requests))
    assert counts[1] - counts[0] == 3 * 5

    proxy.reset()
    assert len(Lister(print).files([remote.path("**/*.parquet")], "data")) == 7
    assert not any(request.path.endswith("6.parquet") for request in proxy.requests)


def test_an_orc_stripe_is_downloaded_once_though_its_columns_are_read_in_turns(remote, proxy):
    table = noise()
    file, encoder = uploaded(remote, "a.orc", data := stored(table, "a.orc", ROWS * 2))
    proxy.reset()
    with patch("trainer.io.object_file.MAX_AHEAD_BYTES", 2**19):
        np.testing.assert_equal(values(file.read(encoder)), np.stack(table.columns))
    assert sum(downloads(proxy)) <= len(data) + 2**17


def test_a_checksum_takes_one_download_for_each_block(remote, proxy):
    remote.write("a", data := np.random.default_rng(0).bytes(2**24 + 5))
    proxy.reset()
    assert b"".join(blocks_of(remote.path("a"))) == data
    assert len(downloads(proxy)) == 2
