import os

import pyarrow as pa
import pytest
import ray
import torch

from actors.placement import Seat, resolve, seats, take_seat, variables
from trainer.config import ClusterConfig


def test_a_nodes_workers_get_consecutive_ranks():
    assert seats(["b", "a", "b", "c", "a"]) == [
        Seat(0, 1, "a", 2),
        Seat(1, 4, "a", 2),
        Seat(2, 0, "b", 2),
        Seat(3, 2, "b", 2),
        Seat(4, 3, "c", 1),
    ]


def test_torch_and_arrow_get_an_actors_share_of_the_cores(monkeypatch):
    monkeypatch.setattr(ray, "nodes", lambda: [{"NodeID": "a", "Resources": {"CPU": 64}}])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(14))
    before = torch.get_num_threads(), pa.cpu_count()
    take_seat(Seat(0, 0, "a", 2), None)
    found = torch.get_num_threads(), pa.cpu_count()
    torch.set_num_threads(before[0])
    pa.set_cpu_count(before[1])
    assert found == (7, 7)


def test_an_actors_threads_spin_only_if_the_user_says_so(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    assert variables() == {"OMP_WAIT_POLICY": "PASSIVE"}
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    assert variables() == {"OMP_WAIT_POLICY": "ACTIVE"}


@pytest.mark.parametrize(
    ("asked", "gpus", "expected"),
    [
        ({}, 0, ("cpu", 1)),
        ({}, 16, ("cuda", 16)),
        ({"workers": 3}, 0, ("cpu", 3)),
        ({"workers": 3}, 1, ("cuda", 3)),
        ({"device": "cpu"}, 8, ("cpu", 1)),
        ({"device": "cuda"}, 0, ("cuda", 1)),
    ],
)
def test_the_default_is_a_worker_for_each_gpu_or_else_one_on_cpu(asked, gpus, expected):
    resolved = resolve(ClusterConfig(**asked), gpus)
    assert (resolved.device, resolved.workers) == expected
