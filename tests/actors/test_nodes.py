"""Jobs on a cluster whose nodes reach each other only through the network."""

import json

import pytest

from tests.actors.test_driver import assert_saved_plain_tables
from tests.support.nodes import ray_cluster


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


def test_workers_on_two_nodes_learn_what_the_plain_model_does(cluster, tmp_path, config):
    with cluster.submit(tmp_path, config, "cluster.workers=2") as job:
        finished = job.finish()

    assert finished.summary()["steps"] == 17
    workers = json.loads((finished.folder / "plan.json").read_text())["workers"]
    assert sorted(worker["node"] for worker in workers) == sorted(node.id for node in cluster.nodes)
    assert_saved_plain_tables(finished, 17)


def test_a_run_folder_that_one_node_cannot_see_is_refused(cluster, tmp_path, config):
    cluster.nodes[0].kill()
    blind = cluster.add_node(hide=tmp_path / "run")
    with cluster.submit(tmp_path, config, "cluster.workers=2") as job:
        message = job.finish().refusal()
    assert f"run.dir: the node {blind.address} cannot see {tmp_path / 'run'}" in message
