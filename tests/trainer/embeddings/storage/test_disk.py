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
from trainer.embeddings.storage.disk.index import CPU, DiskIndex
from trainer.embeddings.storage.disk.log import SPARE_SEGMENTS, Log
from trainer.embeddings.storage.disk.store import DiskStore
from trainer.embeddings.tables.dirty import DirtyLevel
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.training.trainer import Trainer


def rewritten_log(folder, floats, rows, rounds):
    """Return a log whose rows were rewritten at random, its entries, and what they should hold."""
    rng, index = np.random.default_rng(0), DiskIndex()
    with small_segments():
        log = Log(str(folder), floats, index)
    entries = index.add(rng.choice(2**62, rows, replace=False) + 1)
    values = rng.random((rows, floats), np.float32)
    log.append(entries, values)
    for _ in range(rounds):
        chosen = rng.choice(rows, rows // 3, replace=False)
        values[chosen] += 1
        log.recycle()
        log.forget(entries[chosen])
        log.append(entries[chosen], values[chosen])
    return log, entries, values


def read(log, entries, floats):
    out = np.empty((len(entries), floats), np.float32)
    log.read(entries, out, np.arange(len(entries)))
    return out


@pytest.mark.parametrize(("floats", "rows"), [(4, 5000), (132, 2000), (3 * 2048, 300)])
def test_a_log_returns_the_latest_of_each_row_and_stays_near_twice_their_size(
    tmp_path, floats, rows
):
    log, entries, values = rewritten_log(tmp_path, floats, rows, rounds=12)
    assert np.array_equal(read(log, entries, floats), values)
    scanned, found = map(np.concatenate, zip(*log.scan([entries]), strict=True))
    assert np.array_equal(found[scanned.argsort()], values)

    segment = -(-(4 * floats + 8) // 4096) * 4096
    segments = rows / (segment // (4 * floats + 8))
    assert (
        segments * segment <= log.bytes <= ((2 + 2 / 3) * segments + SPARE_SEGMENTS + 1) * segment
    )
    assert not list(tmp_path.iterdir())


def test_a_read_finds_its_rows_after_a_round_of_writes_and_packing(tmp_path):
    log, entries, values = rewritten_log(tmp_path, 132, 300, rounds=9)
    positions = log._index.where[entries]
    at = np.flatnonzero(log.in_file(positions))
    log.recycle()
    for _ in range(3):
        log.forget(entries)
        log.append(entries, -values)
    out = np.zeros_like(values)
    log.read_file(entries[at], positions[at], out, at)
    assert np.array_equal(out[at], values[at])


def test_rows_that_share_a_page_share_a_read(tmp_path):
    log, entries, _ = rewritten_log(tmp_path, 14, 64 * 50 + 1, rounds=0)
    log.take_bytes_moved()
    read(log, entries, 14)
    assert log.take_bytes_moved() == (50 * 4096, 0)


@pytest.mark.parametrize("size", [0, 10**6], ids=["cut short", "zeroed"])
def test_a_disk_that_loses_rows_is_caught(tmp_path, size):
    log, entries, _ = rewritten_log(tmp_path, 132, 1000, rounds=0)
    os.ftruncate(log._file, 0)
    os.ftruncate(log._file, size)
    with pytest.raises(OSError, match=r"Errno 5"):
        read(log, entries, 132)
    with pytest.raises(OSError, match="other rows than were written"):
        list(log.scan([entries]))


@pytest.mark.slow
def test_an_index_takes_at_most_35_bytes_an_entry_even_as_it_grows():
    """In a process of its own, for the kernel's high-water mark right after each growth."""
    script = """
import numpy as np
from trainer.embeddings.storage.disk.index import DiskIndex

index = DiskIndex()
while index.count < 11e6:
    size, entries = len(index.where), index.add(np.arange(1, 2**15) + index.count)
    index.where[entries] = index.dirty.flags.numpy()[entries] = 1
    if len(index.where) > size > 2**21:
        print(index.count, open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    counts, peaks = np.loadtxt(printed.splitlines()).T
    assert 1024 * (peaks[-1] - peaks[0]) <= 35 * (counts[-1] - counts[0]) + 2**24  # the heap varies


@pytest.mark.parametrize("since", [DirtyLevel.IN_FULL, DirtyLevel.UNSAVED])
def test_a_save_gets_each_dirty_row_once_through_a_block_that_is_reused(
    tmp_path, spread_file, since
):
    config = click_config(spread_file, **tiered("disk"))
    record = RowLayout.of(config.embedding_spec, plan_for(config, 1).tables["item"].shards[0])
    with small_segments():
        store = DiskStore(str(tmp_path), record, 0, CPU)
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
