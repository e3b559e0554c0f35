"""A run whose folder is in an object store."""

import json
from concurrent.futures import ThreadPoolExecutor
from subprocess import DEVNULL
from unittest.mock import patch

import psutil
import pyarrow.parquet as pq
import pytest
import torch
from pyarrow import csv

from launch.config.loader import load_config
from tests.support.command import (
    environment,
    shardline,
    started,
    train,
    training,
    wait_until,
    write_config,
)
from tests.support.plain import Plain
from tests.support.runs import catalog_of
from tests.support.s3 import s3_bucket
from tests.support.samples import SMOOTH, click_tree, clicks, load_splits
from tests.support.scoring import as_tensor, assert_scores
from trainer.checkpoint.whole_tensors import read_table
from trainer.data.sources.parquet import open_parquet
from trainer.export.export import files_of
from trainer.io.folder import Folder


@pytest.fixture(scope="module")
def bucket():
    with s3_bucket() as (uri, variables), patch.dict("os.environ", variables):
        yield Folder(uri)


@pytest.mark.slow
def test_a_run_saves_to_s3_on_ctrl_c_and_resumes_from_s3(bucket, tmp_path):
    csv.write_csv(clicks(20_000).select(["label", "price", "user"]), tmp_path / "clicks.csv")
    tree = click_tree(tmp_path / "clicks.csv", data={"valid": []}, train={"epochs": 1000})
    tree["tables"] = {"user": tree["tables"]["user"] | {"storage": "disk"}}
    tree |= {"features": {"user": {"table": "user"}}, "model": SMOOTH, "cluster": {"device": "cpu"}}
    config, run = write_config(tmp_path, tree), bucket / "runs/one"
    options = [f"run.dir={run}", "checkpoint.every_steps=20", "wandb.mode=disabled"]

    with training(tmp_path, config, *options) as running:
        manifest = "checkpoints/step-000000000020/manifest.json"
        wait_until(lambda: running.process.poll() is not None or run.has(manifest))
        running.interrupt()
        stopped = running.finish()
    assert (stopped.code, stopped.stderr) == (130, "")
    saved = catalog_of(run.path("checkpoints")).intact[-1].step
    resumed = train(tmp_path, config, *options, f"train.max_steps={saved + 9}")
    assert resumed.code == 0, resumed.stderr

    assert json.loads(bytes(run.read("summary.json")))["resumed_from"] == saved
    lines = map(json.loads, bytes(run.read("metrics.jsonl")).splitlines())
    assert {20, saved, saved + 9} <= {line["step"] for line in lines if "loss" in line}
    kept = catalog_of(run.path("checkpoints")).intact
    needed = {m.name for m in kept} | {file.file for m in kept for file in m.files}
    assert "bounds this run" in shardline("report", run).output()
    others = {"lock", "report.html", "config.yaml", "plan.json", "metrics.jsonl", "summary.json"}
    assert run.sizes().keys() == others | {f"checkpoints/{name}" for name in needed}
    secret = environment(tmp_path / "home")["AWS_SECRET_ACCESS_KEY"].encode()
    assert not any(secret in bytes(run.read(name)) for name in run.sizes())

    settings = load_config(str(config))
    plain = Plain(settings, load_splits(settings)).train(saved + 9)
    table = read_table(run.path(f"checkpoints/step-{saved + 9:012}"), "user")
    torch.testing.assert_close(table["weights"], plain.tables["user"], atol=1e-5, rtol=0)


@pytest.mark.slow
def test_every_command_reads_from_s3_and_writes_to_s3(bucket, trained, tmp_path):
    pq.write_table(trained.rows, tmp_path / "valid.parquet")
    for name, source in {"run": trained.checkpoint.parent, "data": tmp_path}.items():
        for file in Folder(source).sizes():
            (bucket / name).write(file, (source / file).read_bytes())
    run, data, output = bucket.path("run"), bucket.path("data"), bucket.path("out/scores.parquet")

    shardline("init", data, "--label", "label", "--output", tmp_path / "c.yaml").output()
    assert load_config(str(tmp_path / "c.yaml")).data.train == [data]
    predict = "predict", run, "--data", data, "--output", output, "--device", "cpu"
    shardline(*predict).output()
    with open_parquet(output) as scores:
        assert_scores(as_tensor(scores.read()), trained.expected)
    assert "exists" in shardline(*predict).refusal()

    export = "export", run, "--output", (folder := bucket / "out/model")
    shardline(*export, "--parquet", "item").output()
    assert "exists" in shardline(*export).refusal()
    shardline(*export, "--overwrite").output()
    assert folder.sizes().keys() == files_of(bytes(folder.read("spec.json")))
    assert not folder.has("item.parquet")


def test_a_write_to_s3_survives_an_outage(bucket):
    """This ends the server, so it comes last."""
    (server,) = (child for child in psutil.Process().children() if child.name() == "minio")
    command, env = server.cmdline(), server.environ()
    server.kill()
    with ThreadPoolExecutor(1) as pool:
        written = pool.submit(bucket.write, "patient", b"at last")
        for _ in range(2):  # which outlasts pyarrow's own retries
            with pytest.raises(OSError, match="NETWORK_CONNECTION"):
                Folder(bucket.location, patience=0).write("hasty", b"")
        with started(command, env=env, stdout=DEVNULL, stderr=DEVNULL):
            written.result()
            assert bucket.read("patient") == b"at last"
