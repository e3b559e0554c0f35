"""Commands that join a cluster which is there already, or send it a job."""

import json
import re
import shlex
import subprocess

import pandas as pd
import pytest

from benchmarks.harness.nodes import free_ports
from tests.support.command import (
    ROOT,
    by_process,
    readme_commands,
    shardline,
    started,
    train,
    wait_until,
)
from tests.support.loopback import cluster_environment
from tests.support.wandb_server import IMPATIENT, KEY, wandb_server


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """A real Ray head of two CPUs, on loopback: (environment, its address, its jobs URL)."""
    home = tmp_path_factory.mktemp("head")
    env = cluster_environment(home) | IMPATIENT
    port, jobs, agent, client = free_ports(4)
    command = ["ray", "start", "--head", "--block", "--num-cpus=2", "--num-gpus=0"]
    command += [f"--port={port}", f"--dashboard-port={jobs}", "--node-ip-address=127.0.0.1"]
    command += [f"--dashboard-agent-listen-port={agent}", f"--ray-client-server-port={client}"]
    command += ["--no-monitor", "--include-log-monitor=false"]
    log = home / "head.log"
    with (
        log.open("w") as output,
        started(command, env=env | {"PYTHONUNBUFFERED": "1"}, stdout=output, stderr=output) as ray,
    ):
        wait_until(lambda: ray.poll() is not None or "Ray runtime started" in log.read_text())
        assert ray.poll() is None, log.read_text()
        yield env, f"127.0.0.1:{port}", f"http://127.0.0.1:{jobs}"


@pytest.mark.slow
def test_a_submitted_job_gets_its_model_and_key_runs_on_fewer_workers_and_keeps_its_output(
    head, tmp_path
):
    """The command is the README's, and the model is the example in the docs."""
    env, _, url = head
    example, *_ = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/guides/models.md").read_text(), re.DOTALL
    )
    assert len(example.splitlines()) < 30
    (tmp_path / "my_package").mkdir()
    (tmp_path / "my_package/ranker.py").write_text(example)
    (tmp_path / "clicks.yaml").write_text((ROOT / "configs/quickstart.yaml").read_text())
    (line,) = (line for line in readme_commands() if line.startswith("shardline submit"))
    _, *command = shlex.split(line.replace("http://HEAD:8265", url).replace("/shared/", ""))
    command += ["--credentials", "train.max_steps=100", "wandb.name=$(touch x); 'quoted'"]
    command += ["cluster.workers=3", "cluster.min_workers=1", "cluster.wait_seconds=0.1"]
    command += ["model={name: my_package.ranker:Ranker, history: tags, hidden: 128}"]
    command += ["features.tags={table: tag, pooling: sequence, max_length: 4}"]
    with wandb_server() as server:
        job = by_process(tmp_path, env | server.variables, *command)
    assert job.code == 0, job.stdout + job.stderr
    assert "with the config, my_package, WANDB_BASE_URL, WANDB_API_KEY." in job.stdout
    assert 100 in server.steps

    folder = tmp_path / f"{env['HOME']}/shardline/clicks"
    assert f"Run folder: {folder}" in job.stdout
    written = (path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert not any(KEY.encode() in data for data in (*written, (job.stdout + job.stderr).encode()))
    assert "$(touch x); 'quoted'" in (folder / "config.yaml").read_text()
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["steps"] == 100
    assert summary["test"]["auc"] > 0.78
    nodes = subprocess.check_output(
        ["ray", "list", "nodes", "--format=json", f"--address={url}"], env=env
    )
    workers = json.loads((folder / "plan.json").read_text())["workers"]
    assert [worker["node"] for worker in workers] == [json.loads(nodes)[0]["node_id"]] * 2


@pytest.mark.slow
def test_submit_exits_with_the_jobs_code(head, tmp_path):
    env, _, url = head
    job = by_process(tmp_path, env, "submit", "movietweetings", "--address", url)
    assert job.code == 2
    assert f"Error: data.train: there is no data file at {tmp_path}/data/" in job.stdout


@pytest.mark.slow
def test_two_scorers_on_a_joined_cluster_sum_their_metrics(head, tmp_path, trained):
    env, address, _ = head
    command = "evaluate", trained.checkpoint, "--data", *trained.saved.config.data.valid, "--json"
    command += "--by", "flag,tags", "--importance-rows", 80, "--precision", "fp32"
    done = by_process(tmp_path, env, *command, "--address", address, "--scorers", 2)
    assert "Plan: 2 scorers" in done.stderr
    shared = json.loads(done.output())
    for label, metrics in shared["labels"].items():
        assert metrics == pytest.approx(trained.valid["labels"][label], abs=1e-6)
    alone = json.loads(shardline(*command, "--device", "cpu").output())
    for metrics in (shared, alone):
        metrics |= {entry["name"]: entry for entry in metrics["importance"].pop("ranking")}
    found, expected = (pd.json_normalize(x).iloc[0].to_dict() for x in (shared, alone))
    assert {"slices.tags.7.auc", "ids.user.unknown.auc", "price.cost"} < found.keys()
    assert found == pytest.approx(expected, abs=1e-5)


def test_more_workers_than_the_cluster_holds_are_refused(head, tmp_path, config):
    env, address, _ = head
    overrides = [f"cluster.address={address}", "cluster.workers=3", "cluster.wait_seconds=1"]
    message = train(tmp_path, config, *overrides, env=env).refusal()
    assert "no room for 3 workers of 1 CPU each. The cluster has 2 CPU" in message


@pytest.mark.slow
def test_the_doctor_names_the_job_that_checks_a_cluster_from_outside(head, tmp_path):
    env, _, url = head
    arguments = "doctor", "--address", url, "--workers", 2, "--dir", tmp_path / "new/run"
    command = shlex.split(by_process(tmp_path, env, *arguments).refusal().splitlines()[-1])
    job = subprocess.run(command, env=env, capture_output=True, text=True)
    assert job.returncode == 0, job.stdout + job.stderr
    assert "2 workers start on 1 node of the cluster" in job.stdout
    assert re.search(
        r"ok +Folder .*/new/run\n(ok +Network +all-.* is right.*B/s.*\n){2}", job.stdout
    )
    assert "the transport is Gloo over lo" in job.stdout
    assert list(tmp_path.iterdir()) == []
