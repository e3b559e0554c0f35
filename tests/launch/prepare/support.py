"""Runs `prepare` in this process, and reads what it wrote."""

import csv
from pathlib import Path

import pyarrow.parquet as pq

from tests.launch.prepare.oracle import SPLITS
from tests.support.command import shardline


def write_csv(path, rows, **dialect):
    with Path(path).open("w", newline="", encoding=dialect.pop("encoding", "utf-8")) as file:
        writer = csv.DictWriter(file, rows[0], **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def prepare(events, task, *flags, output="work", user="user", item="item"):
    named = "--user", user, "--item", item, "--task", task, "--output", str(output)
    return shardline("prepare", str(events), *named, *map(str, flags))


def written(folder="work"):
    return {x: pq.read_table(Path(folder, f"{x}.parquet")).to_pylist() for x in SPLITS}
