"""How many direct random reads a disk serves a second: by `fio` or, without it, by bare reads."""

import json
import os
import shutil
import subprocess
import time
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainer.embeddings.storage.disk.aio import PAGE, read_records

SECONDS = 2  # of each measurement
REPEATS = 5
FIO_JOBS = (1, 4)
FIO_DEPTHS = (32, 128, 512)
BARE_READS = 2**16  # that are handed to the disk together
WRITE_BYTES = 2**24


class ReadRates(NamedTuple):
    """Reads of one page a second, in each repeat."""

    method: str
    rates: list[float]


def read_rates(file: Path) -> ReadRates:
    """Measure in a file that has no holes. `fio` gets the best of a few settings."""
    if not shutil.which("fio"):
        return ReadRates("bare direct reads", [_bare_rate(file, n) for n in range(REPEATS)])
    best = max(product(FIO_JOBS, FIO_DEPTHS), key=lambda setting: _fio_rate(file, *setting))
    return ReadRates("fio", [_fio_rate(file, *best) for _ in range(REPEATS)])


def write_random(file: Path, size: int) -> None:
    """Write a file of about `size` bytes to measure in."""
    block = np.random.default_rng(0).bytes(WRITE_BYTES)
    with file.open("wb") as out:
        for _ in range(0, size, WRITE_BYTES):
            out.write(block)
        os.fsync(out.fileno())


def _fio_rate(file: Path, jobs: int, depth: int) -> float:
    options = {
        "filename": file,
        "rw": "randread",
        "bs": PAGE,
        "direct": 1,
        "ioengine": "libaio",
        "numjobs": jobs,
        "iodepth": depth,
        "iodepth_batch_submit": depth // 2,
        "iodepth_batch_complete_max": depth // 2,
        "randrepeat": 0,
        "group_reporting": 1,
        "time_based": 1,
        "runtime": SECONDS,
        "output-format": "json",
    }
    flags = (f"--{key}={value}" for key, value in options.items())
    printed = subprocess.check_output(["fio", "--readonly", "--name=reads", *flags])
    return float(json.loads(printed)["jobs"][0]["read"]["iops"])


def _bare_rate(file: Path, seed: int) -> float:
    """Use the disk tier's queues, but keep only a byte of each page."""
    rng = np.random.default_rng(seed)
    pages = file.stat().st_size // PAGE
    descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
    read = 0
    start = time.perf_counter()
    while (seconds := time.perf_counter() - start) < SECONDS:
        offsets = PAGE * rng.integers(pages, size=BARE_READS)
        read += read_records(descriptor, offsets, 1, lambda indices, data: None)
    os.close(descriptor)
    return read / PAGE / seconds
