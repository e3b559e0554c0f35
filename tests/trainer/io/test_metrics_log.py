"""The metrics of a run in an object store, which cannot append to a file."""

import json
import math
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from tests.support.s3 import s3_bucket
from trainer.io import metrics_log
from trainer.io.folder import Folder
from trainer.io.metrics_log import read_metrics, start_metrics


@pytest.fixture(scope="module")
def bucket():
    with s3_bucket() as (uri, variables), patch.dict("os.environ", variables):
        yield Folder(uri)


@pytest.fixture
def folder(bucket, tmp_path):
    with patch.multiple(metrics_log, MIN_PART_BYTES=0, UPLOAD_SECONDS=-1):
        yield bucket / tmp_path.name


def held(write):
    return SimpleNamespace(write=write, confirm=lambda: None)


def lines(steps):
    return [json.dumps({"step": 1000 + step}).encode() + b"\n" for step in steps]


def test_uploaded_metrics_bytes_grow_hardly_faster_than_the_log(folder):
    count, sent = 128, []

    def write(name, data):
        sent.append(len(data))
        folder.write(name, data)

    log, text = start_metrics(folder, b"", held(write)), b""
    for number, line in enumerate(lines(range(count))):
        log.append(line)
        text += line
        if number % 13 == 0:
            assert read_metrics(folder) == text
            assert len(folder.names()) <= math.log2(count)
            assert len(folder.read("metrics.jsonl")) >= len(text) / 2
    assert sum(sent) <= math.log2(count) * len(text)  # sent whole, it would be 64 times
    log.close()
    assert folder.names() == ["metrics.jsonl"]
    assert folder.read("metrics.jsonl") == text


def test_a_kill_before_merged_parts_are_removed_doubles_no_line(folder):
    log = start_metrics(folder, b"", held(folder.write))
    with patch.object(Folder, "remove"):
        for line in lines(range(20)):
            log.append(line)
        assert len(folder.names()) > 5
        assert read_metrics(folder) == b"".join(lines(range(20)))
        log.close()
    start_metrics(folder, kept := b"".join(lines(range(3))), held(folder.write)).close()
    assert (folder.names(), read_metrics(folder)) == (["metrics.jsonl"], kept)


def test_the_lines_of_a_failed_upload_go_with_the_next_upload(folder):
    def write(name, data):
        if data.endswith(second):
            raise OSError("out of reach")
        folder.write(name, data)

    first, second, third = lines(range(3))
    log = start_metrics(folder, b"", held(write))
    log.append(first)
    log.append(second)
    with pytest.raises(OSError, match="out of reach"):
        log.flush()
    log.append(third)
    assert read_metrics(folder) == first + second + third
    log.close()
