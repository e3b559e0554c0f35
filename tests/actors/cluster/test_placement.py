import os

import pyarrow as pa
import pytest
import ray
import torch

from actors.cluster.gpu_nodes import AssignedGpu
from actors.cluster.placement import Bundle, actor_environment, bundles, resolve, set_up_process
from trainer.core.sections.cluster import ClusterConfig


def test_a_nodes_workers_get_consecutive_ranks():
    assert bundles(["b", "a", "b", "c", "a"]) == [
        Bundle(0, 1, "a", 2),
        Bundle(1, 4, "a", 2),
        Bundle(2, 0, "b", 2),
        Bundle(3, 2, "b", 2),
        Bundle(4, 3, "c", 1),
    ]


def numbered(*gpus):
    return [AssignedGpu(gpu, str(gpu)) for gpu in gpus]


def devices(nodes, gpus):
    """By rank: the bundle, what CUDA_VISIBLE_DEVICES is set to, and the index within that."""
    found = bundles(nodes, gpus)
    assert [bundle.rank for bundle in found] == list(range(len(gpus)))
    assert [bundle.visible[bundle.gpu] for bundle in found] == [
        gpus[bundle.index].id for bundle in found
    ]
    return [(s.index, actor_environment(s)["CUDA_VISIBLE_DEVICES"], s.gpu) for s in found]


def test_a_nodes_workers_see_the_same_gpus_and_are_ranked_in_gpu_order():
    assert devices("babab", numbered(2, 1, 0, 0, 1)) == [
        (3, "0,1", 0),
        (1, "0,1", 1),
        (2, "0,1,2", 0),
        (4, "0,1,2", 1),
        (0, "0,1,2", 2),
    ]


def test_another_jobs_gpus_stay_hidden_and_gpu_10_comes_after_gpu_2():
    assert devices("aa", numbered(10, 2)) == [(1, "2,10", 0), (0, "2,10", 1)]


@pytest.mark.parametrize(("first", "second"), [("7", "4"), ("GPU-f3", "GPU-0a")])
def test_gpus_keep_the_order_of_a_preset_cuda_visible_devices(first, second):
    both = f"{first},{second}"
    assert devices("aa", [AssignedGpu(1, second), AssignedGpu(0, first)]) == [
        (1, both, 0),
        (0, both, 1),
    ]


def test_workers_that_share_a_gpu_list_it_once():
    found = devices("aaa", numbered(3, 1, 3))
    assert found == [(1, "1,3", 0), (0, "1,3", 1), (2, "1,3", 1)]


def test_torch_and_arrow_get_an_actors_share_of_the_cores(monkeypatch):
    monkeypatch.setattr(ray, "nodes", lambda: [{"NodeID": "a", "Resources": {"CPU": 64}}])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(14))
    before = torch.get_num_threads(), pa.cpu_count()
    assert set_up_process("a", 2, None) == 7
    found = torch.get_num_threads(), pa.cpu_count()
    torch.set_num_threads(before[0])
    pa.set_cpu_count(before[1])
    assert found == (7, 7)


def test_an_actors_threads_spin_only_if_the_user_says_so(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.delenv("MIMALLOC_PURGE_DELAY", raising=False)
    arrow = {"MIMALLOC_PURGE_DELAY": "10000"}
    assert actor_environment(Bundle(0, 0, "a", 1)) == arrow | {"OMP_WAIT_POLICY": "PASSIVE"}
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    assert actor_environment(Bundle(0, 0, "a", 1)) == arrow | {"OMP_WAIT_POLICY": "ACTIVE"}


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
