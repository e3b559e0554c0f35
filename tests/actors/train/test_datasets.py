"""What a run makes of its files from one command to the next."""

import json
import os
import re
import shutil
import threading
import time
from unittest.mock import patch

import pyarrow.parquet as pq
import pytest

from tests.support.command import write_config
from tests.support.notations import NOTATIONS, notated_clicks
from tests.support.runs import committed
from tests.support.samples import click_tree, clicks, merged, write_clicks
from tests.support.without_ray import train_here
from trainer.checkpoint.whole_tensors import read_manifest
from trainer.data import fingerprint
from trainer.data.loader import collate as collating
from trainer.data.records.collation import Collator


def write_run(folder, train="log", **changes):
    (folder / "log").mkdir()
    settings = {"data": {"valid": []}, "cluster": {"device": "cpu"}, "wandb": {"mode": "disabled"}}
    write_config(folder, click_tree(train, **merged(settings, changes)))


def newest(folder):
    return read_manifest(committed(folder / "run/checkpoints")[-1])


def test_a_validation_file_in_the_training_folder_is_not_trained_on(tmp_path):
    write_run(tmp_path, data={"valid": "log/2.parquet"})
    for n in range(3):
        write_clicks(tmp_path / f"log/{n}.parquet", 100, seed=n)
    finished = train_here(tmp_path)
    assert (finished.summary()["samples"], finished.summary()["valid"]["rows"]) == (200, 100)
    assert "2.parquet, which data.valid has" in finished.stdout


def test_training_files_may_move_before_a_resume_but_may_not_change(tmp_path):
    write_run(tmp_path)
    write_clicks(tmp_path / "log/a.parquet", 122)
    train_here(tmp_path).output()
    shutil.copytree(tmp_path / "log", tmp_path / "copy", copy_function=shutil.copyfile)
    assert train_here(tmp_path, "data.train=copy", "train.epochs=2").summary()["resumed_from"] == 2

    data = bytearray((tmp_path / "copy/a.parquet").read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "copy/a.parquet").write_bytes(data)
    assert "has changed" in train_here(tmp_path, "data.train=copy", "train.epochs=3").refusal()


def test_a_checksum_that_comes_after_the_last_save_still_reaches_the_checkpoint(tmp_path):
    write_run(tmp_path)
    write_clicks(tmp_path / "log/a.parquet", 122)
    may_read, unfinished = threading.Event(), []
    checksum, finish = fingerprint._checksum, fingerprint.Checksums.finish

    def late(*arguments):
        assert may_read.wait(60)
        return checksum(*arguments)

    def finishing(self):
        unfinished.append(newest(tmp_path).data["train"][0].checksum)
        may_read.set()
        return finish(self)

    with (
        patch.object(fingerprint, "_checksum", late),
        patch.object(fingerprint.Checksums, "finish", finishing),
    ):
        train_here(tmp_path).output()
    assert unfinished == [None]
    assert len(newest(tmp_path).data["train"][0].checksum) == 16


def test_a_resume_reads_the_version_of_a_table_that_the_run_began_with(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    write_run(tmp_path, train="table")
    deltalake.write_deltalake(tmp_path / "table", clicks(122))
    train_here(tmp_path).output()
    deltalake.write_deltalake(tmp_path / "table", clicks(500, seed=1), mode="overwrite")
    assert train_here(tmp_path, "train.epochs=2").summary()["samples"] == 2 * 122
    train_here(tmp_path, "run.dir=next", "run.init_from=run").output()
    assert json.loads((tmp_path / "next/summary.json").read_text())["samples"] == 500


def test_padded_lists_refuse_a_new_run_before_it_has_a_folder(tmp_path):
    write_run(tmp_path, **NOTATIONS)
    pq.write_table(notated_clicks(122), tmp_path / "log/a.parquet")
    refusal = train_here(tmp_path, "features.tags.padding=null").refusal()
    assert 'features.tags.padding to "-1"' in refusal
    assert not (tmp_path / "run").exists()
    train_here(tmp_path, "features.tags.padding=-1").output()
    assert newest(tmp_path).config["data"]["vectors"] == {"taste": 5}


def test_a_warm_start_takes_vectors_of_another_width_for_a_new_column(tmp_path):
    write_run(tmp_path, **NOTATIONS)
    pq.write_table(rows := notated_clicks(122), tmp_path / "log/a.parquet")
    train_here(tmp_path).output()
    narrow = rows.drop_columns("taste").append_column("taste", [[[0.5, 1.5]] * 122])
    pq.write_table(narrow, tmp_path / "log/a.parquet")
    output = train_here(tmp_path, "run.dir=next", "run.init_from=run").output()
    assert "Dense columns: kept price; fresh taste (it was a vector of 5)." in output


def test_a_run_of_the_last_release_keeps_its_held_out_rows_and_its_retired_keys_load(tmp_path):
    write_run(tmp_path, data={"valid_share": 0.2})
    pq.write_table(clicks(400).sort_by("label"), tmp_path / "log/a.parquet")
    fresh = train_here(tmp_path, "run.dir=fresh")
    assert "grouped by 'label', so those for validation are drawn at random" in fresh.output()

    train_here(tmp_path, "data.valid_from=end", "train.max_steps=2").output()
    manifest = newest(tmp_path)
    manifest.config["data"] |= {"shuffle_window": 32_768, "streams": None}
    old = manifest.model_copy(update={"order": None, "valid_from": None})
    (tmp_path / "run/checkpoints" / old.name).write_bytes(old.encode())
    assert 'has "end"' in train_here(tmp_path, "data.valid_from=random").refusal()
    resumed = train_here(tmp_path, "data.streams=8")
    assert "this epoch began in another order, under an earlier release" in resumed.output()
    assert resumed.summary()["valid"]["auc"] is None  # the end has one class
    assert newest(tmp_path).valid_from == "end"


def test_half_written_files_in_a_shared_cache_go_only_once_they_are_abandoned(tmp_path):
    write_run(tmp_path, data={"cache_dir": "cache"})
    write_clicks(tmp_path / "log/a.parquet", 100)
    (tmp_path / "cache").mkdir()
    live, old = (tmp_path / f"cache/{'0' * 32}.arrow.{digit * 8}.partial" for digit in "12")
    for path in (live, old, foreign := tmp_path / "cache/notes.partial"):
        path.touch()
    for path in (old, foreign):
        os.utime(path, (0, 0))
    train_here(tmp_path).output()
    assert [path.exists() for path in (live, old, foreign)] == [True, False, True]


def test_the_terminal_says_once_that_input_bounds_the_run(tmp_path):
    write_run(tmp_path, data={"shuffle": False})
    write_clicks(tmp_path / "log/a.parquet", 1000)
    collate = Collator.__call__

    def slowly(*arguments):
        time.sleep(0.3)
        return collate(*arguments)

    one_by_one = patch.multiple(collating, MAX_COLLATING_THREADS=1, MAX_COLLATED_BATCHES=1)
    with patch.object(Collator, "__call__", slowly), one_by_one:
        said = train_here(tmp_path, "train.log_every_steps=2", "train.max_steps=12").output()
    assert said.count("Reading the data bounds this run") == 1
    assert re.search(r"About \d+ cores would keep up, in place of 2", said)
