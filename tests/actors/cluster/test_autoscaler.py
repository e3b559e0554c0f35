"""`device: auto` against Ray's real autoscalers, whose machines are processes on this one."""

import json
from contextlib import contextmanager

import pytest
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

from benchmarks.harness.nodes import free_ports, ray_node
from tests.support.fake_gpus import L40S, fake_gpus
from tests.support.loopback import cluster_environment, drive

pytestmark = pytest.mark.slow

RESOLVE = """
    import json
    from actors.cluster import connection
    from actors.cluster import placement
    from trainer.core.sections.cluster import ClusterConfig

    found = []
    with connection.connect(ClusterConfig()):
        for asked in {asked}:
            said = []
            config = ClusterConfig(wait_seconds=0.1, **asked)
            config = placement.resolve_on_cluster(config, said.append)
            found.append([config.device, config.workers, connection.ray.cluster_resources(), said])
    print(json.dumps(found))
"""


@contextmanager
def autoscaling(folder, version, resources):
    """Yield a driver's environment. The head has a CPU, and may add two such machines."""
    (port,) = free_ports(1)
    address = f"127.0.0.1:{port}"
    provider = {"type": "external", "module": "tests.support.slow_cloud.SlowCloud"}
    provider |= {"gcs_address": address, "use_node_id_as_ip": True, "launch_multiple": True}
    provider |= {"disable_node_updaters": True, "disable_launch_config_check": True}
    machine = resources | {"object_store_memory": 80 * 2**20}
    config = {
        "cluster_name": "test",
        "max_workers": 2,
        "idle_timeout_minutes": 60,
        "provider": provider,
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
            "machine": {
                "resources": machine,
                "node_config": {},
                "min_workers": 0,
                "max_workers": 2,
            },
        },
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
    }
    for when in ("initialization", "setup", "head_setup", "worker_setup"):
        config[f"{when}_commands"] = []
    config |= {"head_start_ray_commands": [], "worker_start_ray_commands": []}
    (folder / "cluster.json").write_text(json.dumps(config))

    env = cluster_environment(folder / "home")
    heads = env | fake_gpus(folder / "driver", L40S, L40S)
    heads |= {
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_FAKE_CLUSTER": "1",
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "RAY_enable_autoscaler_v2": str(version == 2).lower(),
    }
    options = ["--head", f"--port={port}", "--include-dashboard=false"]
    options += ["--num-cpus=1", "--num-gpus=0"]
    with ray_node(heads, *options, f"--autoscaling-config={folder / 'cluster.json'}"):
        yield env | {"RAY_ADDRESS": address}


@pytest.mark.parametrize("version", [1, 2])
def test_device_auto_has_the_autoscaler_start_gpu_nodes_and_waits_for_them(tmp_path, version):
    with autoscaling(tmp_path, version, {"CPU": 2, "GPU": 2}) as env:
        unset, too_many = drive(env, RESOLVE.format(asked=[{}, {"workers": 6}]))
    device, workers, resources, said = unset
    assert (device, workers, resources["GPU"]) == ("cuda", 2, 2)
    assert said[0].startswith("Waiting for the autoscaler to start GPU nodes")
    # It gets the four that there can be, and does not wait for the rest.
    assert (too_many[0], too_many[2]["GPU"]) == ("cuda", 4)


@pytest.mark.parametrize("version", [1, 2])
def test_a_cluster_that_can_have_no_gpu_trains_on_the_cpu(tmp_path, version):
    with autoscaling(tmp_path, version, {"CPU": 2}) as env:
        ((device, workers, resources, said),) = drive(env, RESOLVE.format(asked=[{}]))
    assert (device, workers, resources["CPU"], said) == ("cpu", 1, 1, [])
