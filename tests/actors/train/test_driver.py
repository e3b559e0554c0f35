"""Whole runs, through the command and an embedded cluster."""

import json
import re
import shutil
import struct
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import roc_auc_score

from launch.config.loader import load_config
from tests.support.command import ROOT, shardline, train, write_config
from tests.support.in_process import in_this_process
from tests.support.plain import Plain
from tests.support.runs import committed
from tests.support.samples import (
    BRISK,
    click_tree,
    clicks,
    load_splits,
    merged,
    sharded,
    write_clicks,
)
from trainer.checkpoint.whole_tensors import read_manifest, read_table
from trainer.core.errors import UserError


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Three epochs of 1,001 rows on three workers, with W&B left to its defaults."""
    folder = tmp_path_factory.mktemp("driver")
    write_clicks(folder / "clicks.parquet", 1001)
    tiers = {"user": {"storage": "host", "cache_rows": 8}, "item": {"storage": "disk"}}
    tree = click_tree(
        "clicks.parquet",
        data={name: write_clicks(folder / f"{name}.parquet", 1001) for name in ("valid", "test")},
        tables=merged(sharded("column_wise", "row_wise", "data_parallel", "table_row_wise"), tiers),
        storage={"dir": "rows"},
        train={"epochs": 3, "log_every_steps": 10, "eval_every_steps": 25, "profile": True},
        cluster={"workers": 3, "device": "cpu"},
        checkpoint={"every_steps": 20},
    )
    return train(folder, write_config(folder, tree))


def assert_saved_plain_tables(finished, *stops):
    config = load_config(str(finished.folder / "config.yaml"))
    plain = Plain(config, load_splits(config)).train(*stops)
    for name, weights in plain.tables.items():
        saved = read_table(committed(finished.folder / "checkpoints")[-1], name)["weights"]
        torch.testing.assert_close(saved, weights, atol=1e-5, rtol=0)
    return plain


def test_the_run_learns_what_the_plain_model_does(finished):
    summary = finished.summary()
    logits, labels = assert_saved_plain_tables(finished, 51).score("test")

    assert (summary["steps"], summary["samples"]) == (51, 3003)
    assert (summary["restarts"], summary["resumed_from"]) == (0, 0)
    assert summary["valid"]["rows"] == summary["test"]["rows"] == 1001
    assert summary["test"]["auc"] == pytest.approx(roc_auc_score(labels, logits), abs=1e-4)


def test_the_run_folder_records_the_whole_run(finished):
    lines = finished.metrics()
    assert [x["step"] for x in lines if "loss" in x] == [10, 17, 20, 25, 30, 34, 40, 50, 51]
    assert [x["step"] for x in lines if "valid/auc" in x] == [17, 25, 34, 50, 51]
    assert all(x["valid/seconds"] > 0 for x in lines if "valid/auc" in x)
    assert {"train/auc", "train/normalized_entropy", "train/calibration"} < lines[0].keys()
    assert lines[0]["samples"] == 610
    assert lines[0]["samples_per_second"] > 0
    assert 0.1 < lines[0]["memory/resident_gb"] < 10

    manifests = map(read_manifest, committed(finished.folder / "checkpoints"))
    best = max((x for x in lines if "valid/auc" in x), key=lambda line: line["valid/auc"])
    samples = {line["step"]: line["samples"] for line in lines if "loss" in line}
    saved = [line["checkpoint/step"] for line in lines if "checkpoint/step" in line]
    assert {17, 20, 40, 51} <= set(saved)
    kinds = [line["checkpoint/kind"] for line in lines if "checkpoint/step" in line]
    fallback = max(step for step, kind in zip(saved, kinds[1:], strict=False) if kind == "full")
    kept = sorted({best["step"], fallback, *saved[-2:]})
    assert [(m.step, m.samples) for m in manifests] == [(step, samples[step]) for step in kept]
    user = json.loads((finished.folder / "plan.json").read_text())["tables"]["user"]
    assert (user["sharding"], user["storage"]) == ("column_wise", "host")
    assert [shard["columns"] for shard in user["shards"]] == [[0, 8], [8, 16], [16, 24]]


def test_the_plan_command_predicts_the_runs_plan_and_the_trace_has_every_worker(finished):
    foretold = json.loads(shardline("plan", finished.folder / "config.yaml", "--json").output())
    made = json.loads((finished.folder / "plan.json").read_text())
    assert (foretold["tables"], foretold["caches"]) == (made["tables"], made["caches"])
    assert [w["needs"] for w in foretold["workers"]] == [w["needs"] for w in made["workers"]]

    events = json.loads((finished.folder / "trace.json").read_text())["traceEvents"]
    dense = [(e["pid"], e["args"]["step"]) for e in events if e["name"] == "dense"]
    assert dense == [(worker, step) for worker in (1, 2, 3) for step in range(21, 41)]


def test_the_tiers_report_their_hits_and_leave_no_file_behind(finished):
    first, *_, last = (line for line in finished.metrics() if "loss" in line)
    assert 0 < first["tiers/device_hit_rate"] < last["tiers/device_hit_rate"] == 1
    assert first["tiers/rows_made"] == 10 * first["tiers/misses_per_step"]
    assert first["tiers/stall_seconds"] > 0
    assert {"tiers/host_hit_rate", "tiers/disk_hit_rate", "tiers/bytes_in"} < first.keys()
    assert "Plan: on disk, behind a cache: item\n" in finished.stdout
    assert not list((finished.folder.parent / "rows").iterdir())


def test_output_without_a_terminal_is_plain_lines_and_no_noise(finished):
    lines = finished.stdout.splitlines()
    assert lines[0] == f"Run folder: {finished.folder}"
    assert all(
        re.match(
            r"Plan: |Warning: .* on tmpfs|W&B: offline|step |Saved |valid |test |Trained |Trace: "
            "|Hashed tables ",
            x,
        )
        for x in lines[1:]
    )
    assert "\x1b" not in finished.stdout
    assert finished.stderr == ""


def wandb_records(path):
    """Parse W&B's log: a 7-byte header, then records that are cut to fit blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 2**15) < 7:
            at += left
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(record)
            record = b""


def test_one_offline_wandb_run_holds_every_metric_and_the_config(finished):
    (path,) = finished.folder.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(path))
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
        if r.HasField("history")
    ]
    ours = [{k: v for k, v in line.items() if not k.startswith("_")} for line in history]
    assert ours[2:] == finished.metrics()  # after the plan's two tables
    (table,) = path.parent.glob("files/media/table/plan/tables*.json")
    assert json.loads(table.read_text())["data"][0][:6] == [
        "user",
        "101",
        "24",
        "column_wise",
        "pooled",
        "host",
    ]
    artifacts = [r.artifact for r in records if r.artifact.type == "checkpoint"]
    assert len(artifacts) == sum("checkpoint/step" in line for line in ours)
    manifest = committed(finished.folder / "checkpoints")[-1] / "manifest.json"
    assert [entry.ref for entry in artifacts[-1].manifest.contents] == [manifest.as_uri()]
    run = next(r.run for r in records if r.HasField("run"))
    settings = {item.key: json.loads(item.value_json) for item in run.config.update}
    assert settings["cluster"]["workers"] == 3


@pytest.mark.slow
def test_semi_sync_drains_for_each_evaluation_and_checkpoint(tmp_path, config):
    rates = [f"optimizer.{part}.lr={chosen['lr']}" for part, chosen in BRISK.items()]
    triggers = ["train.eval_every_steps=7", "checkpoint.every_steps=10"]
    options = ["train.pipeline=semi_sync", "train.semi_sync.warmup_steps=3", "cluster.workers=2"]
    finished = train(tmp_path, config, *rates, *triggers, *options)
    assert finished.summary()["samples"] == 1001
    assert_saved_plain_tables(finished, 7, 10, 14, 17)


@pytest.mark.slow
def test_a_bad_value_on_one_worker_ends_the_run_while_the_other_waits(tmp_path, config):
    table = clicks(20_000)
    labels = pa.array(["0", "1"] * 9_900 + ["maybe"] + ["0"] * 199)
    pq.write_table(table.set_column(0, "label", labels), tmp_path / "late.parquet")
    # Without dense columns to measure, no one reads that far before training.
    overrides = ["data.train=late.parquet", "data.dense=[]"]
    failed = train(tmp_path, config, *overrides, "cluster.workers=2")
    assert "late.parquet, row 19801, column 'label': 'maybe' is not a label" in failed.refusal()
    assert failed.stdout.count("Plan: 2 CPU workers") == 1  # it would only happen again


FAULT = """
def _fail_on_the_second_worker(self, values):
    if self.rank == 1:
        raise KeyError("a planted fault")
    dist.all_reduce(values)

Communicator.all_reduce = _fail_on_the_second_worker
"""


@pytest.mark.slow
def test_a_worker_that_raises_ends_the_run_with_its_own_error(tmp_path, config):
    # The working directory comes first on the path, for the driver and so for its workers.
    shutil.copytree(ROOT / "trainer", tmp_path / "trainer")
    with (tmp_path / "trainer/runtime/comm.py").open("a") as file:
        file.write(FAULT)
    failed = train(tmp_path, config, "cluster.workers=2", "cluster.timeout_seconds=1e5")
    assert failed.code == 1
    assert "Restarting" not in failed.stdout
    assert failed.stderr.startswith("Error: Worker 1 failed")
    assert failed.stderr.endswith("KeyError: 'a planted fault'\n")


@pytest.mark.slow
def test_a_loss_that_is_not_finite_stops_the_run_and_names_the_step(tmp_path, config):
    failed = train(tmp_path, config, "optimizer.dense.lr=1e30", "train.epochs=100000")
    assert failed.code == 1
    assert failed.stderr.startswith("Error: The loss is not finite at step 2.")
    assert not (failed.folder / "checkpoints").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.valid=absent.parquet", "data.valid: there is no data file at"),
        ("model.name=absent:Model", "absent:Model cannot be imported"),
        ("cluster.workers=100000", "workers, not 100000"),
    ],
)
def test_a_users_mistake_is_refused_before_ray_starts(tmp_path, config, override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        in_this_process(tmp_path, override)


def test_a_users_mistake_gives_exit_code_2(tmp_path, config, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    failed = train(tmp_path, config, "cluster.device=cuda", "cluster.workers=2")
    assert "no room for 2 workers of 1 CPU and 1 GPU" in failed.refusal()


@pytest.mark.slow
def test_workers_that_add_up_each_others_reports_give_a_lone_workers_metrics(tmp_path):
    """With two branches to a level, worker 0 adds up 1's reports, and the driver 0's and 2's."""
    code = (
        "from trainer.monitoring import report_tree; report_tree.FAN_IN = 2; import launch.__main__"
    )
    path = write_clicks(tmp_path / "clicks.parquet", 1001)
    tree = click_tree(path, data={"group": "user"}, train={"epochs": 2, "log_every_steps": 5})
    config = write_config(tmp_path, tree | {"wandb": {"mode": "disabled"}})
    lines = []
    for workers in (1, 3):
        (folder := tmp_path / str(workers)).mkdir()
        cluster = f"cluster={{workers: {workers}, device: cpu}}"
        finished = train(folder, tmp_path / config, cluster, program=(sys.executable, "-c", code))
        assert finished.summary()["steps"] == 34
        keys = ("step", "samples", "loss", "train/auc", "valid/auc", "valid/gauc", "valid/rows")
        scored = (line for line in finished.metrics() if "loss" in line or "valid/auc" in line)
        lines.append([line[key] for line in scored for key in keys if key in line])
    assert lines[1] == pytest.approx(lines[0], abs=1e-3)
