"""What a worker's NCCL and Gloo are told, and what the doctor reads back."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import ray
import torch

from actors.cluster.placement import Bundle
from actors.cluster.process_group import Member, use_in_every_thread
from actors.train import checkup
from trainer.core import network
from trainer.core.errors import RunError
from trainer.core.sections.cluster import ClusterConfig
from trainer.io.folder import Folder
from trainer.runtime.comm import Communicator

INTERFACES = "ens5", "ib0"


@pytest.fixture
def loopback(monkeypatch):
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")


def test_the_drivers_network_variables_win_except_those_for_a_nodes_hardware(loopback):
    drivers = {"NCCL_DEBUG": "INFO", "TORCH_NCCL_BLOCKING_WAIT": "1", "GLOO_X": "$HOME"}
    kept_back = {"NCCL_IB_HCA": "heads", "NCCL_HOSTID": "head", "AWS_SECRET_ACCESS_KEY": "x"}
    bundle = Bundle(0, 0, "a", 1, network=network.settings(drivers | kept_back))
    with patch.dict(os.environ, {"NCCL_DEBUG": "WARN", "NCCL_IB_HCA": "own"}, clear=True):
        Member(bundle, ClusterConfig(device="cpu"), None)
        assert dict(os.environ) == drivers | {"NCCL_IB_HCA": "own"}


@pytest.mark.parametrize(
    ("name", "value", "holds"),
    [
        ("NCCL_SOCKET_IFNAME", "eth0", False),
        ("NCCL_SOCKET_IFNAME", "eth,ens", True),
        ("NCCL_SOCKET_IFNAME", "=ens", False),
        ("NCCL_SOCKET_IFNAME", "=ens5", True),
        ("NCCL_SOCKET_IFNAME", "^docker,lo", True),
        ("NCCL_SOCKET_IFNAME", "^ens,ib", False),
        ("GLOO_SOCKET_IFNAME", "ens5,ib0", True),
        ("GLOO_SOCKET_IFNAME", "ens5,eth0", False),
    ],
)
def test_the_drivers_network_interface_is_used_only_on_a_node_that_has_it(name, value, holds):
    assert bool(network.adopted({name: value}, {}, INTERFACES)) == holds
    assert network.adopted({name: value}, {name: "ib0"}, INTERFACES) == {}


def test_a_new_thread_takes_the_workers_gpu_before_it_does_anything(monkeypatch):
    current = threading.local()
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: setattr(current, "gpu", gpu))
    use_in_every_thread(torch.device("cuda:3"))
    try:
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(lambda: current.gpu).result() == torch.device("cuda:3")
    finally:
        threading.setprofile(None)


def test_nccls_transports_are_read_from_its_log():
    lines = [
        "NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/RoCE [RO]; OOB eth0:192.0.2.1<0>",
        "NET/Socket : Using [0]eth0:192.0.2.1<0>",
        "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read",
        "Channel 01/0 : 0[0] -> 1[1] via P2P/CUMEM",
        "Channel 00 : 0[0] -> 2[2] via SHM/direct/direct",
        "Channel 00/0 : 0[0] -> 4[0] [send] via NET/IB/0/GDRDMA",
    ]
    log = "".join(f"node:1:2 [0] NCCL INFO {line}\n" for line in lines)
    expected = ["GPUDirect RDMA", "NET/IB over mlx5_0, mlx5_1", "P2P/CUMEM", "SHM"]
    assert checkup.nccl_transports(log) == expected


def test_bus_bandwidth_is_that_of_nccl_tests():
    assert checkup.Timing("all-to-all", 4, 800, 2).bus_bandwidth == 300
    assert checkup.Timing("all-reduce", 4, 800, 2).bus_bandwidth == 600


@pytest.fixture
def examiner(loopback, monkeypatch):
    monkeypatch.setattr("actors.train.worker.set_up_process", lambda *_: None)
    with patch.dict(os.environ):
        yield checkup.Examiner(Bundle(0, 0, "a", 1), ClusterConfig(device="cpu"), None)


def test_the_doctor_detects_an_all_to_all_that_delivers_nothing(examiner, monkeypatch):
    monkeypatch.setattr(Member, "join", lambda *_: Communicator(torch.device("cpu"), 0, 2))
    monkeypatch.setattr(Communicator, "all_to_all", lambda _, values, *splits: values)
    with pytest.raises(
        RunError, match=r"all-to-all gave worker 0, on 127\.0\.0\.1, 1,048,576 wrong"
    ):
        examiner.exchange(None, 2)


def test_a_node_that_does_not_see_the_drivers_probe_is_named(examiner, tmp_path, monkeypatch):
    monkeypatch.setattr("actors.train.worker.SHARING_SECONDS", 0.1)
    assert examiner.try_folder(Folder(tmp_path), "token") == "127.0.0.1 cannot see it"


def test_hardware_variables_come_from_the_node_then_the_submitter_then_the_head():
    job = {network.name_in_job(name): "laptops" for name in ("NCCL_IB_HCA", "NCCL_DEBUG")}
    drivers = network.settings({"NCCL_IB_HCA": "heads"} | job)
    assert network.adopted(drivers, job, []) == {"NCCL_IB_HCA": "laptops", "NCCL_DEBUG": "laptops"}
    assert network.adopted(drivers, {"NCCL_IB_HCA": "own"} | job, []) == {"NCCL_DEBUG": "laptops"}
