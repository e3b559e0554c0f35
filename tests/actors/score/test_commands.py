"""`predict` and `evaluate`, through the command."""

import json
import os
import signal
import sys
from subprocess import PIPE
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv
from sklearn.metrics import log_loss, roc_auc_score

from tests.support.command import by_process, environment, shardline, started, wait_until
from tests.support.samples import click_config, clicks, write_clicks
from tests.support.scoring import Trained, as_tensor, assert_scores, rich_clicks


@pytest.fixture
def valid(trained):
    return trained.saved.config.data.valid[0]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def predict(trained, *data, flags=(), output="scores.parquet"):
    arguments = "--data", *data, "--output", output, "--device", "cpu", *flags
    return shardline("predict", trained.checkpoint.parent, *arguments)


def scores(trained, *data, flags=()):
    predict(trained, *data, flags=["--overwrite", *flags]).output()
    return pq.read_table("scores.parquet")


def test_the_scores_reproduce_the_runs_own_metrics(trained, valid):
    flags = ["--keep", "liked, importance", "--keep", "label", "--storage", "user=disk"]
    found = scores(trained, valid, flags=flags).to_pandas()
    assert [*found] == ["liked", "importance", "label", "score", "score_label", "score_liked"]
    for label, metrics in trained.valid["labels"].items():
        given, weights = (found[label], found[f"score_{label}"]), found["importance"]
        assert roc_auc_score(*given, sample_weight=weights) == pytest.approx(metrics["auc"], 1e-6)
        assert log_loss(*given, sample_weight=weights) == pytest.approx(metrics["logloss"], 1e-6)


def write_parts(folder, sizes):
    """Return all their rows, which are numbered."""
    rows = rich_clicks(sum(sizes), seed=2).append_column("n", [np.arange(sum(sizes))])
    folder.mkdir()
    for part, (start, size) in enumerate(zip(np.cumsum([0, *sizes]), sizes, strict=False)):
        unlabelled = rows.slice(start, size).drop_columns(["label", "liked", "importance"])
        pq.write_table(unlabelled, folder / f"part-{5 * part}.parquet", row_group_size=300)
    return rows


def test_files_of_1_10_and_1000_rows_give_1011_scores_in_order(trained, tmp_path):
    pq.write_table(write_parts(tmp_path / "parts", [1, 0, 10, 1000]), "whole.parquet")
    found = scores(trained, "parts", flags=["--keep", "n"])
    assert found["n"].to_pylist() == [*range(1011)]
    whole = scores(trained, "whole.parquet", flags=["--batch-size", "5000"])
    assert_scores(as_tensor(found), as_tensor(whole))

    listed = "parts/part-10.parquet", "parts/part-0.parquet"
    assert scores(trained, *listed, flags=["--keep", "n"])["n"].to_pylist() == [*range(1, 11), 0]


@pytest.mark.parametrize(
    "flags",
    [["--device", "cpu"], pytest.param(["--gpus", "0.5"], marks=pytest.mark.gpu)],
    ids=["cpu", "gpu"],
)
@pytest.mark.slow
def test_two_scorers_on_ray_share_the_input_and_keep_its_order(trained, tmp_path, flags):
    write_parts(tmp_path / "parts", [1, 10, 1000, 400, 3])
    expected = scores(trained, "parts", flags=["--keep", "n,tags"])
    shared = "--data", "parts", "--keep", "n,tags", "--scorers", 2, *flags
    command = "predict", trained.checkpoint, *shared, "--output", "two.parquet"
    done = by_process(tmp_path, environment(tmp_path / "home"), *command)
    assert "Plan: 2 scorers, each on" in done.output()
    assert done.stderr == ""
    found = pq.read_table("two.parquet")
    assert found.select(["n", "tags"]) == expected.select(["n", "tags"])
    assert_scores(as_tensor(found), as_tensor(expected))


def test_evaluate_prints_the_runs_metrics_as_text_or_json(trained, valid):
    command = "evaluate", trained.checkpoint, "--data", valid, "--device", "cpu"
    liked = trained.valid["labels"]["liked"]
    text = f"at step 5, liked:  AUC {liked['auc']:.4f}  GAUC {liked['gauc']:.4f}"
    assert text in shardline(*command).output()
    printed = json.loads(shardline(*command, "--json").output())
    assert (printed["step"], printed["labels"]["liked"]) == (5, pytest.approx(liked, abs=1e-6))


def test_evaluate_needs_labels_but_can_do_without_the_runs_weights(trained):
    pq.write_table(trained.rows.drop_columns("importance"), "bare.parquet")
    command = "evaluate", trained.checkpoint, "--device", "cpu", "--data"
    assert "add --sample-weight ''" in shardline(*command, "bare.parquet").refusal()
    assert "GAUC" in shardline(*command, "bare.parquet", "--sample-weight", "").output()
    pq.write_table(trained.rows.drop_columns("liked"), "unlabelled.parquet")
    assert "has no column 'liked'" in shardline(*command, "unlabelled.parquet").refusal()


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    """A model of Criteo's column names, whose dense value goes in as it is."""
    path = tmp_path_factory.mktemp("flat") / "clicks.parquet"
    rows = pq.read_table(write_clicks(path, 80)).select(["label", "price", "user", "item"])
    pq.write_table(rows.rename_columns(["label", "I1", "C1", "C26"]), path)
    features = dict.fromkeys(["history", "user", "tags", "item", "flag"])
    config = click_config(
        path,
        data={"dense": ["I1"], "dense_transform": "none", "format": "parquet"},
        tables={"tag": None, "flag": None},
        features=features | {"C1": {"table": "user"}, "C26": {"table": "item"}},
        optimizer={"dense": {"lr": 1e-4}},
    )
    return Trained.alone(config)


def test_text_scores_with_or_without_labels_and_its_kept_columns_stay_text(flat, tmp_path):
    cells = [["" if x is None else str(x) for x in row.values()] for row in flat.rows.to_pylist()]
    criteo = [[label, i1, *[""] * 12, c1, *[""] * 24, c26] for label, i1, c1, c26 in cells]
    (tmp_path / "40.tsv").write_text("".join("\t".join(row) + "\n" for row in criteo))
    (tmp_path / "39.txt").write_text("".join("\t".join(row[1:]) + "\n" for row in criteo))
    lines = ["a, b, c, d;c26; C1;I1", *(f"0,07;{c26};{c1};{i1}" for _, i1, c1, c26 in cells)]
    (tmp_path / "saved.csv").write_text("\r\n".join([*lines, ";;;", ""]), "utf-8-sig")
    pq.write_table(flat.rows, "part-00000")  # the run's own format holds for such a name
    for name in ("part-00000", "40.tsv", "39.txt", "saved.csv"):
        assert_scores(as_tensor(scores(flat, name)), flat.expected, 1e-5)
    kept = scores(flat, "39.txt", "saved.csv", flags=["--keep", "C1"])["C1"]
    assert kept.to_pylist() == 2 * [c1 for _, _, c1, _ in cells]


def test_a_row_with_no_value_keeps_its_place_and_no_rows_give_an_empty_file(flat, tmp_path):
    (tmp_path / "gaps.csv").write_text("I1,C1,C26\n1,2,3\n,,\n\n4,5,6\n,,\n")
    assert scores(flat, "gaps.csv", flags=["--keep", "C1"])["C1"].to_pylist() == ["2", "", "5"]
    (tmp_path / "gaps.tsv").write_text("7" + "\t" * 38 + "\n" + "\t" * 38 + "\n")
    assert len(scores(flat, "gaps.tsv")) == 2
    pq.write_table(flat.rows[:0], "none.parquet")
    assert scores(flat, "none.parquet", flags=["--keep", "C1"]).shape == (0, 2)


def test_criteo_text_with_its_label_and_a_column_short_is_not_taken_for_unlabelled(flat, tmp_path):
    (tmp_path / "short.tsv").write_text("\t".join(["1", *["5"] * 13, *["68fd1e64"] * 25]) + "\n")
    assert "39 fields, but Criteo's format has 40" in predict(flat, "short.tsv").refusal()


def test_lists_that_come_as_text_need_their_separator(trained):
    frame = trained.rows.to_pandas()
    for name in ("history", "dwell", "tags", "recent", "recency", "seen"):
        frame[name] = [";".join(map(str, values)) for values in frame[name]]
    frame.drop(columns="strength").to_csv("joined.csv")
    assert "is text, and the model was trained on lists" in predict(trained, "joined.csv").refusal()
    found = scores(trained, "joined.csv", flags=["--separator", ";"])
    assert_scores(as_tensor(found), trained.expected)


def test_a_kept_column_gets_a_type_that_suits_every_file(flat):
    notes = (
        pa.array([1], pa.int8()),
        pa.nulls(1),
        pa.array([2**40]),
        pa.array(["x"]).dictionary_encode(),
        pa.array([[1, 2]]),
    )
    for n, note in enumerate(notes):
        pq.write_table(flat.rows.slice(0, 1).append_column("note", note), f"{n}.parquet")
    keep = ["--keep", "note"]
    assert scores(flat, "[012].parquet", flags=keep)["note"].to_pylist() == [1, None, 2**40]
    assert scores(flat, "[13].parquet", flags=keep)["note"].to_pylist() == [None, "x"]
    assert scores(flat, "[03].parquet", flags=keep)["note"].to_pylist() == ["1", "x"]
    message = predict(flat, "?.parquet", flags=keep).refusal()
    assert "'note' cannot be kept: it is list" in message


def test_a_score_that_is_no_number_is_counted_and_gives_no_metrics(flat):
    csv.write_csv(flat.rows.slice(0, 3).set_column(1, "I1", [[1, np.inf, 2]]), "wild.csv")
    assert "Warning: 1 scores are NaN" in predict(flat, "wild.csv").output()
    assert np.isnan(pq.read_table("scores.parquet")["score"]).tolist() == [False, True, False]
    assert "not finite" in shardline("evaluate", flat.checkpoint, "--data", "wild.csv").refusal()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--keep", "usr"], "has no column 'usr', which keep names. Did you mean 'user'?"),
        (["--storage", "user"], "--storage: write 'user' as TABLE=TIER"),
        (["--storage", "user=ssd"], "--storage: it should be 'device', 'host' or 'disk'"),
        (["--storage", "users=disk"], "no table 'users'"),
        (["--gpus", "1.5"], "--gpus: it should be a whole number"),
        (["--device", "auto", "--gpus", "99"], "is to have 99 GPUs"),
        (["--data", "b", "c"], "--data: the files' order is lost"),
        (["--data", "absent.csv"], "--data: there is no data file at"),
        (["--output", "."], "is a folder"),
        (["--output", "scores.csv"], "one Parquet file"),
        (["--keep", "user", "item"], "Separate the columns of --keep with commas"),
        (["--output", "/proc/none/scores.parquet"], "--output: cannot write"),
    ],
)
def test_a_mistake_gives_exit_code_2_and_no_file(trained, valid, tmp_path, flags, message):
    assert message in predict(trained, valid, flags=flags).refusal()
    assert list(tmp_path.iterdir()) == []


def test_a_run_with_no_checkpoint_or_input_that_lacks_a_feature_is_named(trained, valid, tmp_path):
    for command in (["predict", "--output", "x"], ["evaluate"]):
        message = shardline(*command, tmp_path, "--data", valid).refusal()
        assert f"there is no checkpoint in {tmp_path}" in message
    pq.write_table(trained.rows.drop_columns("dwell"), "late.parquet")
    assert "late.parquet has no column 'dwell'" in predict(trained, valid, "late.parquet").refusal()


def test_output_is_replaced_only_if_asked_and_only_by_a_whole_one(trained, valid, tmp_path):
    (output := tmp_path / "scores.parquet").write_text("earlier")
    assert "exists. Add --overwrite" in predict(trained, valid).refusal()
    pq.write_table(trained.rows.set_column(6, "flag", [["0"] * 199 + ["2"]]), "bad.parquet")
    failed = predict(trained, valid, "bad.parquet", flags=["--overwrite"])
    assert "bad.parquet, row 200, column 'flag'" in failed.refusal()
    assert (output.read_text(), len(list(tmp_path.iterdir()))) == ("earlier", 2)
    assert len(scores(trained, valid)) == 200
    os.mkfifo("pipe")
    assert "or a device" in predict(trained, valid, output="pipe", flags=["--overwrite"]).refusal()
    assert "is among the input" in predict(trained, valid, output=valid).refusal()


@pytest.mark.slow
def test_a_signal_during_predict_leaves_no_file(trained, valid, tmp_path):
    flags = "--data", *[valid] * 2000, "--output", "out/scores.parquet", "--batch-size", "2"
    command = [
        sys.executable,
        "-m",
        "launch",
        "predict",
        trained.checkpoint,
        *flags,
        "--device=cpu",
    ]
    with started(command, env=environment(tmp_path / "home"), stdout=PIPE, stderr=PIPE) as process:
        wait_until(lambda: process.poll() or any(x.stat().st_size for x in tmp_path.glob("out/*")))
        assert [path.suffix for path in tmp_path.glob("out/*")] == [".partial"]
        os.kill(process.pid, signal.SIGTERM)
        _, errors = process.communicate(timeout=100)
    assert (process.returncode, errors, list(tmp_path.glob("out/*"))) == (143, "", [])


@pytest.mark.parametrize(("note", "starts_again"), [("a, b", False), ("a" + "\nb" * 300, True)])
def test_text_in_parts_gives_the_scores_of_the_whole_file(tmp_path, note, starts_again):
    features = {"history": {"separator": "|"}, "tags": {"separator": "|"}}
    trained = Trained.alone(
        click_config(write_clicks(tmp_path / "a.parquet", 80), features=features)
    )
    rows = clicks(60).select(["price", "user", "item", "flag"])
    for name, cell in {"history": "item-1|item-2", "tags": "3|4", "note": note}.items():
        rows = rows.append_column(name, [[cell] * 60])
    csv.write_csv(rows, "day.csv")
    expected = scores(trained, "day.csv", flags=["--keep", "user"])
    with patch("trainer.data.sources.text.parts.PART_BYTES", 1000):
        said = predict(trained, "day.csv", flags=["--overwrite", "--keep", "user"]).output()
    found = pq.read_table("scores.parquet")
    assert ("Starting again" in said) == starts_again
    assert found["user"] == expected["user"]
    np.testing.assert_allclose(found["score"], expected["score"], atol=1e-6)
