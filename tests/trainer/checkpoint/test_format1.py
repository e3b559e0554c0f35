"""Checkpoints of format 1 must always load. These were written by two workers on an H100."""

import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import csv

import shardline
from launch.config.loader import load_config
from tests.support.plain import Plain
from tests.support.runs import Outcome, assert_matches_plain, committed, plan_for, run, start_at
from tests.support.samples import batch_of, copy_of, found, load_splits
from tests.support.warm import assert_same_scores, changed, reversed_inputs
from trainer.checkpoint import compatibility
from trainer.data.fingerprint import Checksums
from trainer.data.transforms.encoder import Encoder
from trainer.serving.export import Export

# The rows of each step, in the order of the release that wrote them.
FIRST_STEPS = [
    [6, 17, 24, 46, 57, 64, 78, 88],
    [0, 22, 34, 47, 58, 70, 83, 87],
    [10, 23, 28, 40, 55, 66, 74, 90],
    [3, 12, 35, 37, 51, 67, 76, 95],
    [4, 21, 27, 38, 50, 61, 72, 85],
    [9, 16, 30, 36, 54, 60, 82, 93],
    [7, 19, 31, 44, 53, 69, 80, 92],
    [1, 18, 29, 39, 52, 68, 81, 84],
]


def trained_plain(config, steps):
    splits = load_splits(config)
    dataset, encoder = splits.datasets["train"], Encoder.of(config.data_spec).packing()
    samples = pa.concat_batches(list(dataset.read(encoder, 0, dataset.rows)))
    first = [batch_of(encoder, samples.take(rows), scaling=splits.scaling) for rows in FIRST_STEPS]
    return Plain(config, splits, first).train(steps)


def test_format_1_checkpoints_hold_the_model_and_resume_on_a_cpu(ranks, tmp_path):
    shutil.copytree(Path(__file__).parent / "format1", tmp_path, dirs_exist_ok=True)
    data = str(tmp_path / "clicks.csv")
    overrides = [f"data.train={data}", f"data.valid={copy_of(data)}"]
    config = load_config(str(tmp_path / "config.yaml"), overrides)
    full, delta = committed(tmp_path / "checkpoints")
    assert_matches_plain(
        Outcome(plan_for(config, 1), full, [], None, []), config, plain=trained_plain(config, 6)
    )

    start = start_at(delta)
    assert (start.step, start.manifest.samples, len(start.manifest.layers)) == (8, 64, 2)
    compatibility.check_config(config, start)
    assert Checksums(found(config).files, start.manifest.data).change is None
    (note,) = compatibility.order_notes(load_splits(config).order, start)
    assert "under an earlier release. It is finished in the new one" in note
    resumed = run(ranks, 1, config, 15, start=start)
    assert_matches_plain(resumed, config, plain=trained_plain(config, 15))
    assert not compatibility.order_notes(load_splits(config).order, resumed.start())


def test_format_1_checkpoints_warm_start_a_model_with_other_inputs(ranks, tmp_path):
    shutil.copytree(Path(__file__).parent / "format1", tmp_path, dirs_exist_ok=True)
    data = str(tmp_path / "clicks.csv")
    overrides = [f"data.train={data}", f"data.valid={copy_of(data)}"]
    config = load_config(str(tmp_path / "config.yaml"), overrides)
    more = {
        "tables": {"tag": {"rows": 50}, "price": {"rows": 16, "dim": 4}},
        "features": {"price": {"table": "price"}},
        "data": {"dense": ["price", "user"]},
    }
    start = start_at(committed(tmp_path / "checkpoints")[-1], resumes=False)
    outcome = run(ranks, 1, reversed_inputs(changed(config, **more)), 0, start=start)
    assert_same_scores(outcome.checkpoint, trained_plain(config, 8))


def test_format_1_checkpoints_and_their_export_score(tmp_path):
    folder = Path(shutil.copytree(Path(__file__).parent / "format1", tmp_path / "run"))
    data = str(folder / "clicks.csv")
    overrides = [f"data.train={data}", f"data.valid={copy_of(data)}"]
    config = load_config(str(folder / "config.yaml"), overrides)
    trained = trained_plain(config, 8)
    expected = trained.score("valid")[0].sigmoid().numpy()

    rows = csv.read_csv(data)
    scores = shardline.load(folder, device="cpu").predict(rows)["score"].to_numpy()
    assert scores == pytest.approx(expected, abs=1e-5)
    # This export, of format 1 too, was made from those checkpoints. Never write it anew either.
    assert Export.open(folder / "export").score(rows)[:, 0] == pytest.approx(expected, abs=1e-5)
