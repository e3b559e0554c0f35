"""What a run makes of its files from one command to the next."""

import json
import shutil
import threading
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


def test_a_warm_start_on_vectors_of_another_width_is_refused(tmp_path):
    write_run(tmp_path, **NOTATIONS)
    pq.write_table(rows := notated_clicks(122), tmp_path / "log/a.parquet")
    train_here(tmp_path).output()
    narrow = rows.drop_columns("taste").append_column("taste", [[[0.5, 1.5]] * 122])
    pq.write_table(narrow, tmp_path / "log/a.parquet")
    refusal = train_here(tmp_path, "run.dir=next", "run.init_from=run").refusal()
    assert "data.vectors.taste: the checkpoint has 5; the config has 2" in refusal
