"""Checkpoints of format 1 must always load. These were written by two workers on an H100."""

import shutil
from pathlib import Path

import pytest
from pyarrow import csv

import shardline
from launch.config.loader import load_config
from tests.support.plain import Plain
from tests.support.runs import Outcome, assert_matches_plain, committed, plan_for, run, start_at
from tests.support.samples import copy_of, found, load_splits
from trainer.checkpoint import compatibility
from trainer.data.fingerprint import Checksums
from trainer.export.score import Export


def test_format_1_checkpoints_hold_the_model_and_resume_on_a_cpu(ranks, tmp_path):
    shutil.copytree(Path(__file__).parent / "format1", tmp_path, dirs_exist_ok=True)
    data = str(tmp_path / "clicks.csv")
    overrides = [f"data.train={data}", f"data.valid={copy_of(data)}"]
    config = load_config(str(tmp_path / "config.yaml"), overrides)
    full, delta = committed(tmp_path / "checkpoints")
    assert_matches_plain(Outcome(plan_for(config, 1), full, [], None, []), config, 6)

    start = start_at(delta)
    assert (start.step, start.manifest.samples, len(start.manifest.layers)) == (8, 64, 2)
    compatibility.check_config(config, start)
    assert Checksums(found(config).files, start.manifest.data).change is None
    assert_matches_plain(run(ranks, 1, config, 15, start=start), config, 15)


def test_format_1_checkpoints_and_their_export_score(tmp_path):
    folder = Path(shutil.copytree(Path(__file__).parent / "format1", tmp_path / "run"))
    data = str(folder / "clicks.csv")
    overrides = [f"data.train={data}", f"data.valid={copy_of(data)}"]
    config = load_config(str(folder / "config.yaml"), overrides)
    trained = Plain(config, load_splits(config)).train(8)
    trained.config = load_config(str(folder / "config.yaml"), [*overrides, "data.shuffle=false"])
    expected = trained.score("valid")[0].sigmoid().numpy()

    rows = csv.read_csv(data)
    scores = shardline.load(folder, device="cpu").predict(rows)["score"].to_numpy()
    assert scores == pytest.approx(expected, abs=1e-5)
    # This export, of format 1 too, was made from those checkpoints. Never write it anew either.
    assert Export(folder / "export").score(rows)[:, 0] == pytest.approx(expected, abs=1e-5)
