"""The disk tier's store beside two existing engines: read a batch's rows, and write as many.

python -m benchmarks.stores [--dir FOLDER]    (needs the packages rocksdict and lmdb)
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import lmdb
import numpy as np
import rocksdict

from trainer.embeddings.storage.disk_index import DiskIndex
from trainer.embeddings.storage.log import Log

FLOATS = 132
BATCH = 32_768
BATCHES = 8
THREADS = 32


class Ours:
    def __init__(self, folder: Path) -> None:
        self._entries = DiskIndex()
        self._log = Log(str(folder), FLOATS, self._entries)

    def read(self, keys: np.ndarray) -> np.ndarray:
        rows = np.empty((len(keys), FLOATS), np.float32)
        self._log.read(self._entries.find(keys), rows, np.arange(len(keys)))
        return rows

    def write(self, keys: np.ndarray, rows: np.ndarray) -> None:
        entries = self._entries.add(keys)
        self._log.recycle()
        self._log.forget(entries)
        self._log.append(entries, rows)

    def leave_memory(self) -> None:
        """Its I/O is direct."""


class RocksDb:
    def __init__(self, folder: Path) -> None:
        table = rocksdict.BlockBasedOptions()
        table.set_bloom_filter(10, False)
        options = rocksdict.Options(raw_mode=True)
        options.set_block_based_table_factory(table)
        options.set_compression_type(rocksdict.DBCompressionType.none())
        options.set_use_direct_reads(True)
        options.set_use_direct_io_for_flush_and_compaction(True)
        self._db = rocksdict.Rdict(str(folder), options)
        self._threads = ThreadPoolExecutor(THREADS)
        self._unlogged = rocksdict.WriteOptions()
        self._unlogged.disable_wal = True

    def read(self, keys: np.ndarray) -> np.ndarray:
        parts = self._threads.map(self._db.get, map(_packed, np.array_split(keys, THREADS)))
        return _rows([value for part in parts for value in part])

    def write(self, keys: np.ndarray, rows: np.ndarray) -> None:
        batch = rocksdict.WriteBatch(raw_mode=True)
        for key, row in zip(_packed(keys), rows, strict=True):
            batch.put(key, row.tobytes())
        self._db.write(batch, self._unlogged)

    def leave_memory(self) -> None:
        """Its I/O is direct."""


class Lmdb:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._threads = ThreadPoolExecutor(THREADS)
        self._open()

    def read(self, keys: np.ndarray) -> np.ndarray:
        def get(part: np.ndarray) -> list[bytes]:
            with self._db.begin() as transaction:
                return list(map(transaction.get, _packed(part)))

        parts = self._threads.map(get, np.array_split(keys, THREADS))
        return _rows([value for part in parts for value in part])

    def write(self, keys: np.ndarray, rows: np.ndarray) -> None:
        with self._db.begin(write=True) as transaction:
            transaction.cursor().putmulti(zip(_packed(keys), map(bytes, rows), strict=True))

    def leave_memory(self) -> None:
        """It has no direct I/O. Writing its dirty pages out is not even counted."""
        self._db.close()
        with (self._folder / "data.mdb").open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._open()

    def _open(self) -> None:
        self._db = lmdb.open(str(self._folder), map_size=2**36, sync=False, readahead=False)


def _packed(keys: np.ndarray) -> list[bytes]:
    return [key.to_bytes(8) for key in keys.tolist()]


def _rows(values: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(values), np.float32).reshape(-1, FLOATS)


def measure(store: Ours | RocksDb | Lmdb, count: int) -> tuple[float, float]:
    """Return the rows read a second, and the rows a second that are both read and written."""
    rng = np.random.default_rng(0)
    keys = rng.choice(2 * 10**9, count, replace=False) + 1
    noise = rng.random((BATCH, FLOATS), np.float32)
    for start in range(0, count, BATCH):
        rows = noise[: count - start].copy()
        rows[:, 0] = keys[start : start + BATCH]
        store.write(keys[start : start + BATCH], rows)
    reading = []
    both = []
    for _ in range(BATCHES):
        store.leave_memory()
        chosen = np.sort(rng.choice(keys, BATCH, replace=False))
        began = time.perf_counter()
        rows = store.read(chosen)
        reading.append(BATCH / (time.perf_counter() - began))
        store.write(chosen, rows)
        both.append(BATCH / (time.perf_counter() - began))
        assert np.array_equal(rows[:, 0], chosen.astype(np.float32))
    return median(reading), median(both)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", help="a folder on the disk to measure")
    parser.add_argument("--rows", type=int, default=2_000_000)
    options = parser.parse_args()
    print("| Store | rows read a second | read and written back |\n|---|---|---|")
    kinds: list[type[Ours | RocksDb | Lmdb]] = [Ours, RocksDb, Lmdb]
    for name, kind in zip(("Shardline's log", "RocksDB", "LMDB"), kinds, strict=True):
        with tempfile.TemporaryDirectory(dir=options.dir) as folder:
            reading, both = measure(kind(Path(folder)), options.rows)
        print(f"| {name} | {reading:,.0f} | {both:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
