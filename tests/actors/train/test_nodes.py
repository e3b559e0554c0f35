"""Jobs on a cluster whose nodes reach each other only through the network."""

import json
import re
from contextlib import suppress

import pytest

from tests.actors.train.test_driver import assert_saved_plain_tables
from tests.support.command import wait_until
from tests.support.nodes import ray_cluster
from tests.support.samples import SMOOTH
from trainer.checkpoint.whole_tensors import read_manifest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_cluster():
    with ray_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """A head and two nodes, with new ones in place of those that earlier tests lost."""
    while len(shared_cluster.nodes) < 2:
        shared_cluster.add_node()
    return shared_cluster


@pytest.mark.parametrize("fault", ["kill", "cut"])
def test_a_job_that_loses_a_node_finishes_on_the_other(cluster, tmp_path, config, fault):
    def nodes():
        plan = json.loads((tmp_path / "run" / "plan.json").read_text())
        return [worker["node"] for worker in plan["workers"]]

    steps = ["train.epochs=20", "data.valid=null", "checkpoint.every_steps=20"]
    waits = ["cluster.workers=2", "cluster.wait_seconds=8"]
    for node in cluster.nodes:
        node.wait()
    with cluster.submit(tmp_path, config, *steps, f"model={SMOOTH}", *waits) as job:
        wait_until(lambda: any(job.folder.glob("checkpoints/*/manifest.json")))
        assert sorted(nodes()) == sorted(node.id for node in cluster.nodes)
        lost, left = sorted(cluster.nodes, key=lambda node: node.id, reverse=fault == "cut")
        getattr(lost, fault)()
        finished = job.finish()

    summary = finished.summary()
    assert (summary["steps"], summary["samples"], summary["restarts"]) == (340, 20 * 1001, 1)
    assert 20 <= summary["resumed_from"] < 340
    assert nodes() == [left.id]
    assert_saved_plain_tables(finished, 340)


def test_a_run_that_has_shrunk_grows_back_when_a_node_returns(cluster, tmp_path, config):
    def saved_by(workers):
        """Return the steps of the checkpoints that so many workers have saved."""
        with suppress(FileNotFoundError):
            folders = job.folder.glob("checkpoints/*/manifest.json")
            manifests = [read_manifest(path.parent) for path in folders]
            return [manifest.step for manifest in manifests if len(manifest.random) == workers]
        return []

    steps = ["train.epochs=1000000", "data.valid=null", "checkpoint.every_steps=50"]
    waits = ["cluster.workers=2", "cluster.wait_seconds=8"]
    for node in cluster.nodes:
        node.wait()
    with cluster.submit(tmp_path, config, *steps, *waits) as job:
        wait_until(lambda: saved_by(2))
        cluster.nodes[0].kill()
        wait_until(lambda: saved_by(1) and not saved_by(2))
        cluster.add_node()
        wait_until(lambda: saved_by(2))
        cluster.head.running("launch train")[-1].terminate()
        stopped = job.finish()

    assert stopped.code == 143, stopped.stderr
    assert re.findall(r"Plan: (\d) CPU|Growing to (\d)", stopped.stdout) == [
        ("2", ""),
        ("1", ""),
        ("", "2"),
        ("2", ""),
    ]
    before, after = stopped.stdout.split("Growing to")
    assert f"Resumed from step {re.findall(r'Saved step (.*?) ', before)[-1]}." in after
    lines = [line for line in stopped.metrics() if "loss" in line]
    assert lines[-1]["restarts"] == 1
    assert [line["step"] for line in lines] == sorted({line["step"] for line in lines})


def test_a_run_folder_that_one_node_cannot_see_is_refused(cluster, tmp_path, config):
    cluster.nodes[-1].kill()
    blind = cluster.add_node(hide=tmp_path / "run")
    with cluster.submit(tmp_path, config, "cluster.workers=2", ships_code=True) as job:
        message = job.finish().refusal()
    assert f"run.dir: the node {blind.address} cannot see {tmp_path / 'run'}" in message
