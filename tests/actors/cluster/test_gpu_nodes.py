"""Placement on real Ray nodes whose GPUs are only listed, by a stand-in for the driver."""

import json
import shutil
import tempfile

import pytest

from tests.support.command import environment
from tests.support.fake_gpus import H100, T4, fake_gpus, uuid_of
from tests.support.loopback import cluster_environment, drive

pytestmark = pytest.mark.slow

PRELUDE = """
    import json, os, ray
    from actors.cluster import connection
    from actors.cluster import placement
    from trainer.core.sections.cluster import ClusterConfig
    from trainer.core.errors import UserError

    class Witness:
        def __init__(self, bundle):
            self.bundle = bundle

        def tell(self):
            with open("/proc/self/environ") as file:
                born_with = dict(pair.split("=", 1) for pair in file.read().split("\\0") if pair)
            visible = os.environ["CUDA_VISIBLE_DEVICES"]
            return [born_with.get("CUDA_VISIBLE_DEVICES"), visible, self.bundle.gpu]

    def witnessed(room):
        return ray.get([actor.tell.remote() for actor in room.start(Witness, {})])

    found = {"said": []}
    def resolved(**asked):
        config = ClusterConfig(wait_seconds=120, **asked)
        return placement.resolve_on_cluster(config, found["said"].append)
"""


def test_workers_avoid_faulty_nodes_and_see_each_others_gpus_but_not_another_jobs(tmp_path):
    # As under Slurm, the second node offers only some of its GPUs.
    good = fake_gpus(tmp_path / "good", *[H100] * 3) | {"CUDA_VISIBLE_DEVICES": "5,9,10"}
    nodes = json.dumps({"old": fake_gpus(tmp_path / "old", *[T4] * 4), "good": good})
    program = """
    from unittest.mock import patch
    from ray.cluster_utils import Cluster

    nodes = Cluster()
    def add(name, gpus):
        with patch.dict(os.environ, json.loads(os.environ["NODES"])[name]):
            nodes.add_node(num_cpus=8, num_gpus=gpus, include_dashboard=False)

    add("old", 4)
    os.environ["RAY_ADDRESS"] = nodes.address
    with connection.connect(ClusterConfig()):
        try:
            resolved(device="cuda")
        except UserError as error:
            found["refusal"] = str(error)
        found["device"] = resolved().device
        add("good", 3)
        found["workers"] = resolved().workers
        with placement.reserve(resolved(workers=4, gpus_per_worker=0.5), False) as room:
            found["halves"] = [[len(bundle.visible), bundle.gpu] for bundle in room.bundles]
        with placement.reserved({"CPU": 1, "GPU": 1}, 1, 120, as_peers=False) as another_job:
            with placement.reserve(resolved(workers=2), recovering=False) as room:
                found["peers"] = witnessed(room)
            found["other"] = witnessed(another_job)
    print(json.dumps(found))
    """
    with tempfile.TemporaryDirectory(prefix="ray-") as short:
        env = cluster_environment(tmp_path / "home") | {"NODES": nodes, "RAY_TMPDIR": short}
        found = drive(env, PRELUDE + program)

    why = "On 127.0.0.1: Tesla T4 has compute capability 7.5"
    assert found["refusal"].startswith(f"cluster.device: no GPU can be used. {why}")
    assert found["device"] == "cpu"
    assert found["said"][0].startswith(f"Using the CPU. {why}")

    assert found["said"][1].startswith(f"Some GPUs are left out. {why}")
    assert found["workers"] == 3
    ((_, taken, _),) = found["other"]
    rest = ",".join(gpu for gpu in ("5", "9", "10") if gpu != taken)
    assert found["peers"] == [[rest, rest, 0], [rest, rest, 1]]
    assert found["halves"] == [[2, 0], [2, 0], [2, 1], [2, 1]]


def test_the_embedded_cluster_offers_only_usable_gpus_and_names_missing_build_tools(tmp_path):
    program = """
    with connection.connect(ClusterConfig(workers=4)):
        with placement.reserve(resolved(), recovering=False) as room:
            found["bundles"] = [[bundle.visible, bundle.gpu] for bundle in room.bundles]
        with placement.reserve(resolved(workers=4, gpus_per_worker=0.5), False) as room:
            found["halves"] = [[len(bundle.visible), bundle.gpu] for bundle in room.bundles]
        with placement.reserve(resolved(workers=1), False) as one:
            with placement.reserve(resolved(workers=1), False) as other:
                found["apart"] = [room.bundles[0].visible for room in (one, other)]
        os.remove(os.environ["CC"])
        try:
            with placement.reserve(resolved(), recovering=False):
                pass
        except UserError as error:
            found["refusal"] = str(error)
    print(json.dumps(found))
    """
    (compiler := tmp_path / "compiler").symlink_to(shutil.which("true"))
    gpus = fake_gpus(tmp_path / "driver", T4, H100, H100)
    found = drive(environment(tmp_path / "home", CC=str(compiler), **gpus), PRELUDE + program)
    assert found["bundles"] == [[[uuid_of(1), uuid_of(2)], gpu] for gpu in (0, 1)]
    assert found["said"][0].startswith("Some GPUs are left out. Tesla T4")
    assert found["halves"] == [[2, 0], [2, 0], [2, 1], [2, 1]]
    (first,), (second,) = found["apart"]
    assert {first, second} == {uuid_of(1), uuid_of(2)}
    assert "cluster.device: Triton's GPU kernels need a C compiler" in found["refusal"]
