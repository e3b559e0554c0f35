"""Which GPUs can be used, asked of a stand-in for the driver's library."""

import re
import subprocess
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import shardline
from tests.support.fake_gpus import H100, L40S, T4, fake_gpus, uuid_of
from trainer.inference.memory_model import devices_here
from trainer.inference.options import Options
from trainer.runtime import gpus


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(*listed, **driver):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setenv(*fake_gpus(tmp_path / "driver", *listed, **driver).popitem())

    return install


def test_a_server_that_embeds_python_asks_the_driver_itself(monkeypatch):
    expected = gpus.survey()
    monkeypatch.setattr("sys.executable", "")
    assert gpus._survey.__wrapped__() == expected


def test_the_supported_gpus_are_those_of_fbgemms_wheel():
    site = Path(find_spec("fbgemm_gpu").origin).parent
    tool = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/cuobjdump"
    library = site / "fbgemm_gpu_sparse_async_cumsum.so"
    dump = subprocess.check_output([tool, "--dump-elf", "--dump-ptx", library], text=True)
    assert "Fatbin ptx code" not in dump
    built = set(re.findall(r"^arch = sm_(\d+)(\d)(a?)$", dump, re.MULTILINE))
    for major in range(5, 14):
        for minor in range(10):
            runs = any(
                major == int(x) and (minor == int(y) if exact else minor >= int(y))
                for x, y, exact in built
            )
            assert gpus.has_kernels(major, minor) == runs


def test_each_kind_of_unusable_gpu_is_named_once(install):
    install(T4, H100, T4, ("NVIDIA GeForce RTX 5090", 12, 0), L40S)
    found = gpus.survey()
    assert [(gpu.index, gpu.uuid) for gpu in found.usable] == [(1, uuid_of(1)), (4, uuid_of(4))]
    named = [fault.partition(",")[0] for fault in found.faults]
    assert named == [
        "Tesla T4 has compute capability 7.5",
        "NVIDIA GeForce RTX 5090 has compute capability 12.0",
    ]
    assert devices_here(Options(gpus=2)) == [torch.device("cuda:1"), torch.device("cuda:4")]


@pytest.mark.parametrize(
    ("driver", "fault"),
    [
        ({"version": 12080}, "is for CUDA 12, not 13"),
        ({"error": 803}, "does not start, with CUDA error 803"),
        ({"error": 100}, None),
    ],
)
def test_an_old_broken_or_idle_driver_offers_no_gpu(install, driver, fault):
    install(H100, **driver)
    found = gpus.survey()
    assert found.usable == ()
    assert [fault in text for text in found.faults] == [True] * bool(fault)


def test_a_loaded_model_skips_or_refuses_an_unusable_gpu(install, notated):
    install(T4)
    with pytest.warns(UserWarning, match="Using the CPU. Tesla T4") as caught:
        shardline.load(notated.checkpoint)
    assert caught[0].filename == __file__
    for demand in ({"device": "cuda"}, {"gpus": 2}):
        with pytest.raises(shardline.UserError, match=r"device: no GPU can be used\. Tesla T4"):
            shardline.load(notated.checkpoint, **demand)


def test_missing_headers_are_named_with_their_package(tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    assert re.search(r"Python's headers.* Install python3\.\d+-dev", gpus.missing_build_tool())
    (tmp_path / "Python.h").touch()
    assert gpus.missing_build_tool() is None


@pytest.mark.gpu
def test_the_real_driver_agrees_with_torch():
    found = gpus.survey()
    assert (found.faults, gpus.missing_build_tool()) == ((), None)
    assert len(found.usable) == torch.cuda.device_count()
    for gpu in found.usable:
        properties = torch.cuda.get_device_properties(gpu.index)
        assert (gpu.name, gpu.uuid) == (properties.name, f"GPU-{properties.uuid}")
