import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.support.runs import ALONE, committed, plan_for, save, saves_in, small_segments
from tests.support.samples import click_config, load_splits, tiered
from trainer.checkpoint.whole_tensors import read_table
from trainer.core.errors import RunError, UserError
from trainer.embeddings.storage.disk.index import BYTES_PER_KEY, MAX_LOCATION, PARTITIONS, DiskIndex
from trainer.embeddings.storage.disk.log import SPARE_SEGMENTS, Log
from trainer.embeddings.storage.disk.store import CPU, DiskStore
from trainer.embeddings.tables.dirty import TOUCHED, DirtyLevel, flags_of
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.training.trainer import Trainer

LAYOUT = RowLayout("sgd", 128)


class Positions:
    """A log's directory, for keys that count from 1."""

    def __init__(self, rows):
        self.of_key = np.zeros(rows + 1, np.int64)

    def positions_of(self, keys):
        return self.of_key[keys]

    def set_positions(self, keys, positions):
        self.of_key[keys] = positions


def rewrite(log, positions, keys, values):
    log.release(positions[keys])
    positions[keys] = 0
    log.append(keys, values, keys)


def rewritten_log(folder, floats, rows, rounds):
    """Return a log whose rows were rewritten at random, and each key's position and value."""
    rng, directory = np.random.default_rng(0), Positions(rows)
    with small_segments():
        log = Log(str(folder), floats, directory)
    values = rng.random((rows + 1, floats), np.float32)
    rewrite(log, directory.of_key, np.arange(1, rows + 1), values)
    for _ in range(rounds):
        chosen = 1 + rng.choice(rows, rows // 3, replace=False)
        values[chosen] += 1
        rewrite(log, directory.of_key, chosen, values)
    return log, directory.of_key, values


def read(log, positions, floats):
    keys = np.arange(1, len(positions))
    out = np.empty((len(keys), floats), np.float32)
    log.read(keys, positions[keys], out, keys - 1)
    return out


@pytest.mark.parametrize(("floats", "rows"), [(4, 5000), (132, 2000), (3 * 2048, 300)])
def test_a_log_returns_the_latest_of_each_row_and_stays_near_twice_their_size(
    tmp_path, floats, rows
):
    log, positions, values = rewritten_log(tmp_path, floats, rows, rounds=12)
    assert np.array_equal(read(log, positions, floats), values[1:])
    pieces = log.scan(log.segments_of(positions[1:]))
    scanned, found = map(np.concatenate, zip(*pieces, strict=True))
    assert np.array_equal(found[scanned.argsort()], values[1:])

    segment = -(-(4 * floats + 8) // 4096) * 4096
    segments = rows / (segment // (4 * floats + 8))
    assert (
        segments * segment <= log.bytes <= ((2 + 2 / 3) * segments + SPARE_SEGMENTS + 1) * segment
    )
    assert not list(tmp_path.iterdir())


def test_a_planned_read_finds_its_rows_after_rounds_of_writes_and_compaction(tmp_path):
    log, positions, values = rewritten_log(tmp_path, 132, 300, rounds=9)
    keys = np.flatnonzero(log.in_file(positions))
    planned = positions[keys]
    log.keep_for(2)
    log.recycle(1)
    for _ in range(3):
        rewrite(log, positions, keys, -values)
    out = np.zeros_like(values)
    log.read_file(keys, planned, out, keys)
    assert np.array_equal(out[keys], values[keys])

    log.recycle(2)
    size = log.bytes
    for _ in range(3):
        rewrite(log, positions, keys, values)
    assert log.bytes <= size + 4096  # the segment that was open


def test_rows_that_share_a_page_share_a_read(tmp_path):
    log, positions, _ = rewritten_log(tmp_path, 14, 64 * 50 + 1, rounds=0)
    log.take_bytes_moved()
    read(log, positions, 14)
    assert log.take_bytes_moved() == (50 * 4096, 0)


@pytest.mark.parametrize("size", [0, 10**6], ids=["cut short", "zeroed"])
def test_a_disk_that_loses_rows_is_caught(tmp_path, size):
    log, positions, _ = rewritten_log(tmp_path, 132, 1000, rounds=0)
    os.ftruncate(log.file, 0)
    os.ftruncate(log.file, size)
    with pytest.raises(OSError, match=r"Errno 5"):
        read(log, positions, 132)
    with pytest.raises(OSError, match="other rows than were written"):
        list(log.scan(log.segments_of(positions[1:])))


def test_an_index_keeps_each_field_of_any_key_as_it_grows():
    rng = np.random.default_rng(0)
    keys = np.concatenate([np.arange(1, 20_000), rng.integers(2**20, 2**63, 20_000), [2**63 - 1]])
    locations = rng.integers(-MAX_LOCATION, MAX_LOCATION + 1, len(keys))
    locations[:2] = -MAX_LOCATION, MAX_LOCATION
    flags = rng.choice([0, flags_of(DirtyLevel.IN_FULL), TOUCHED], len(keys))
    index = DiskIndex(len(keys))
    for part in np.array_split(rng.permutation(len(keys)), 30):
        assert not index.find(keys[part]).any()
        entries = index.add(keys[part])
        index.set_locations(entries, locations[part])
        index.set_flags(entries, flags[part])
    entries = index.add(keys)
    for _ in range(20):
        index.count_use(entries[::2])
    for partition in range(PARTITIONS):
        index.halve_uses(partition)

    assert index.count == len(keys)
    assert np.array_equal(index.keys(entries), keys)
    assert np.array_equal(index.locations(entries), locations)
    assert np.array_equal(index.uses(entries), np.resize([8, 1], len(keys)))
    with patch("trainer.embeddings.storage.disk.index.SCAN_ENTRIES", 1000):
        unsaved = np.concatenate(list(index.dirty(DirtyLevel.UNSAVED)))
        index.mark_saved(DirtyLevel.UNSAVED)
    assert np.array_equal(unsaved, np.sort(entries[flags == TOUCHED]))
    assert index.count_dirty(DirtyLevel.UNSAVED) == 0
    assert index.count_dirty(DirtyLevel.IN_DELTA) == len(unsaved)
    assert index.count_dirty(DirtyLevel.IN_FULL) == np.count_nonzero(flags)


def test_an_index_that_outgrows_ram_says_so():
    with patch("trainer.embeddings.storage.disk.index.node_ram", lambda: 10**4):
        index = DiskIndex(2**62)
    with pytest.raises(RunError, match="outgrown the node's RAM"):
        index.add(np.arange(1, 10**5))


@pytest.mark.slow
def test_an_index_takes_at_most_16_bytes_a_key_and_grows_a_few_partitions_at_a_time():
    """In a process of its own, for the kernel's high-water mark."""
    script = """
import numpy as np
from trainer.embeddings.storage.disk.index import DiskIndex

index, rng = DiskIndex(2**62), np.random.default_rng(0)
while index.count < 6e6:
    sizes = index._sizes.copy()
    index.add(rng.integers(1, 2**62, 2**13))
    peak = open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]
    print(index.count, peak, sizes[sizes != index._sizes].sum())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    counts, peaks, rehashed = np.loadtxt(printed.splitlines()).T
    assert (1024 * (peaks - peaks[0]) <= BYTES_PER_KEY * counts + 2**22).all()
    assert BYTES_PER_KEY <= 16
    assert rehashed.max() < 40 * 2**13


def filled_store(folder, rows, host_rows):
    """Return a store of the keys from 1 to `rows`, each of which is its row's value."""
    with small_segments():
        store = DiskStore(str(folder), LAYOUT, rows, host_rows, CPU)
    keys = torch.arange(1, rows + 1)
    store.put(keys, keys[:, None].float().repeat(1, LAYOUT.floats), DirtyLevel.IN_FULL)
    return store


def find(store, keys, trains):
    """Plan a batch as for a device that keeps no row, and evicts the very rows that came."""
    keys = torch.as_tensor(keys)
    return store.find(keys, keys * trains, torch.full((len(keys),), TOUCHED), trains)


def finish(store, found):
    """Return how many of the batch's rows were read from disk."""
    fetched = store.fetch(found, store.read_ahead(found))
    assert torch.equal(store.scratch_pad.records[fetched.sources, 0], found.incoming.float())
    store.write_back(fetched)
    return int(fetched.read[0])


@pytest.mark.parametrize("trains", [True, False])
def test_the_host_cache_keeps_hot_rows_through_a_scan_and_then_takes_to_new_ones(tmp_path, trains):
    store = filled_store(tmp_path, 3000, host_rows=100)
    rng = np.random.default_rng(0)

    def reads_of(keys):
        return finish(store, find(store, keys, trains))

    def use(hot, rounds):
        """Between two uses of a hot row come as many cold ones as the cache holds."""
        for _ in range(rounds):
            reads = sum(map(reads_of, np.split(hot, 3)))
            for cold in rng.choice(np.arange(200, 3000), (5, 20), replace=False):
                reads_of(cold)
        return reads

    assert use(np.arange(1, 61), rounds=16) == 0
    assert use(np.arange(101, 161), rounds=35) == 0


def test_a_row_is_read_once_for_all_batches_that_are_known(tmp_path):
    """Without the lookahead, each of these batches would evict the rows of the one before."""
    store = filled_store(tmp_path, 1000, host_rows=40)
    for _ in range(5):
        finish(store, find(store, range(1, 21), trains=False))
    batches = [range(101, 121), range(201, 221)] * 3
    found = [find(store, keys, trains=False) for keys in batches]
    assert [finish(store, batch) for batch in found] == [20, 20, 0, 0, 0, 0]


def test_rows_that_are_only_read_are_never_written_again(tmp_path):
    store = filled_store(tmp_path, 1000, host_rows=50)

    def bytes_written_by_a_pass():
        store.log.take_bytes_moved()
        for keys in torch.arange(1, 1001).split(25):
            finish(store, find(store, keys, trains=False))
        return store.log.take_bytes_moved()[1]

    assert bytes_written_by_a_pass() <= 9 * 4096  # the 50 rows that were put into RAM alone
    assert bytes_written_by_a_pass() == 0


def test_a_late_read_of_an_old_copy_does_not_overwrite_the_row_that_was_written_back(tmp_path):
    store = filled_store(tmp_path, 1000, host_rows=10)
    key, other, flags = torch.tensor([500]), torch.tensor([600]), torch.tensor([TOUCHED])
    evicting = store.find(other, key, flags, True)
    returning = store.find(key, other, flags, True)
    assert returning.reads.keys.tolist() == [500]
    fetched = store.fetch(evicting, store.read_ahead(evicting))
    store.scratch_pad.records[1] = -1
    store.write_back(fetched)
    store.fetch(returning, store.read_ahead(returning))
    assert (store.scratch_pad.records[1] == -1).all()


@pytest.mark.parametrize("since", [DirtyLevel.IN_FULL, DirtyLevel.UNSAVED])
def test_a_save_gets_each_dirty_row_once_through_a_block_that_is_reused(
    tmp_path, spread_file, since
):
    config = click_config(spread_file, **tiered("disk"))
    record = RowLayout.of(config.embedding_spec, plan_for(config, 1).tables["item"].shards[0])
    with small_segments():
        store = DiskStore(str(tmp_path), record, 2000, 100, CPU)
    keys, values = torch.arange(1, 2001), torch.rand(2000, record.floats)
    store.put(keys, values, DirtyLevel.IN_FULL)
    store.put(keys[::3], values[::3], DirtyLevel.UNSAVED)
    with patch("trainer.embeddings.storage.disk.store.SCAN_BYTES", 4096):
        pieces = [(found, records[at]) for found, records, at in store.dirty_records(since)]
    found, records = map(torch.cat, zip(*pieces, strict=True))
    assert len(pieces) > 2
    assert torch.equal(found.sort().values, keys[:: 3 if since == DirtyLevel.UNSAVED else 1])
    assert torch.equal(records, values[found - 1])


def test_a_folder_that_cannot_hold_rows_is_refused_before_training(tmp_path, spread_file):
    (tmp_path / "file").touch()
    config = click_config(spread_file, **tiered("disk", storage={"dir": f"{tmp_path}/file/rows"}))
    with pytest.raises(UserError, match=r"storage\.dir: .*file/rows: Not a directory"):
        Trainer(config, plan_for(config, 1), load_splits(config), ALONE)


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_stops_the_run_and_leaves_the_last_checkpoint_whole(tmp_path, spread_file):
    config = click_config(spread_file, **tiered("disk", storage={"dir": str(tmp_path / "rows")}))
    with small_segments():
        trainer = Trainer(config, plan_for(config, 1), load_splits(config), ALONE)
    root = tmp_path / "checkpoints"
    list(trainer.train(3))
    last = save(trainer, saves := saves_in(root, config))
    saved = read_table(last, "item")

    list(trainer.train(4))
    with files_limited_to(1000), pytest.raises(RunError, match="cannot write the checkpoint"):
        save(trainer, saves)
    message = r"storage\.dir: cannot write rows in .*rows.*File too large"
    with files_limited_to(8192), pytest.raises(RunError, match=message):
        list(trainer.train(60))
    assert committed(root) == [last]
    torch.testing.assert_close(read_table(last, "item"), saved, atol=0, rtol=0)
