"""Each fault gets its remedy. test_readme.py runs the whole command on this, sound, machine."""

import re
import tomllib

import pytest
from pyarrow import fs

from launch.doctor import checks
from tests.support.command import ROOT, by_process, environment, shardline
from tests.support.fake_gpus import H100, T4, fake_gpus
from tests.support.s3 import s3_bucket
from trainer.io.disks import Disk


def faults(findings, level="fault"):
    return [f"{text} | {remedy}" for kind, text, remedy in findings if kind == level]


def test_the_doctors_pins_are_those_of_the_package():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    least = dict(re.findall(r"([\w-]+)(?:\[\w+])?[=>]=([\d.]+)", " ".join(needed)))
    assert checks.PINNED.items() <= least.items()


def test_a_wrong_missing_or_clashing_package_is_a_fault(monkeypatch):
    found = checks.PINNED | {"torch": "2.11.0+cu130", "ray": "2.610.0", "fbgemm-gpu-cpu": "1.6.0"}
    monkeypatch.setattr(checks, "_version", (found | {"wandb": ""}).get)
    ray, wandb, clash = faults(checks.check_packages())
    assert ray == "ray is 2.610.0, not 2.61 | Run: pip install 'ray==2.61.*'"
    assert wandb.startswith("wandb is missing")
    assert "new virtual environment" in clash


def test_a_gpu_without_kernels_is_a_warning_and_an_old_driver_a_fault(tmp_path, monkeypatch):
    monkeypatch.setenv(*fake_gpus(tmp_path / "t4", T4).popitem())
    ((level, text, remedy),) = checks.check_driver()
    assert (level, remedy) == ("warning", "Training here is on the CPU.")
    assert text.startswith("Tesla T4 has compute capability 7.5")
    monkeypatch.setenv(*fake_gpus(tmp_path / "old", H100, version=12040).popitem())
    (fault,) = faults(checks.check_driver())
    assert "driver 580 or later" in fault


@pytest.mark.parametrize("gpus", [[], [H100]])
def test_a_missing_compiler_is_a_fault(tmp_path, monkeypatch, gpus):
    monkeypatch.setenv(*fake_gpus(tmp_path / "driver", *gpus).popitem())
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    (fault,) = faults(checks.check_compiler())
    assert "Install gcc or clang." in fault


def test_a_full_or_unwritable_disk_is_a_fault_and_a_ram_disk_a_warning(tmp_path, monkeypatch):
    assert "cannot write to /proc" in faults(checks.check_disk("/proc/runs"))[0]
    monkeypatch.setattr(checks, "disk_of", lambda _: Disk(tmp_path, 10**6, "tmpfs"))
    assert ["1.0 MB free" in text for text in faults(checks.check_disk("runs"))] == [True, True]
    tables, shared = faults(checks.check_disk("runs"), "warning")
    assert ("storage.dir" in tables, "--shm-size" in shared) == (True, True)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("raise ImportError('a planted fault')", "a planted fault"),
        ("__import__('os')._exit(9)", "code 9"),
    ],
)
def test_a_torch_that_cannot_be_imported_is_a_fault_and_no_traceback(
    tmp_path, monkeypatch, source, said
):
    (tmp_path / "torch.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    done = shardline("doctor", "--dir", tmp_path)
    assert (done.code, done.stderr) == (1, "")
    assert re.search(rf"fault +Kernels .*{said}\n +Install Shardline", done.stdout)


def test_a_probe_that_hangs_is_a_fault(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import time; time.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    monkeypatch.setattr(checks, "PROBE_SECONDS", 0.5)
    ((_, finding),) = checks.probe("Kernels", "", "kernels")
    assert finding[:2] == ("fault", "there was no answer in 0.5 s")


def test_no_password_and_no_odd_folder_gets_into_the_command_for_a_job():
    odd = "--address", "http://me:secret@127.0.0.1:8265", "--dir", "$(touch x)", "--workers", 8
    expected = "ray job submit --address URL -- python -m launch doctor --workers 8 --dir FOLDER\n"
    assert shardline("doctor", *odd).refusal().endswith(expected)
    assert "secret" not in shardline("doctor", "--dir", "s3://me:secret@bucket/runs").refusal()


@pytest.mark.slow
def test_the_doctors_workers_try_a_folder_in_s3_and_leave_nothing(tmp_path):
    with s3_bucket() as (bucket, variables):
        env = environment(tmp_path / "home", **variables)
        said = by_process(tmp_path, env, "doctor", "--dir", f"{bucket}/new/run").output()
        store = fs.S3FileSystem(
            access_key=variables["AWS_ACCESS_KEY_ID"],
            secret_key=variables["AWS_SECRET_ACCESS_KEY"],
            region=variables["AWS_REGION"],
            endpoint_override=variables["AWS_ENDPOINT_URL"],
        )
        left = store.get_file_info(fs.FileSelector(bucket.removeprefix("s3://"), recursive=True))
    assert f"reads and writes the same {bucket}/new/run" in said
    assert left == []


@pytest.mark.gpu
def test_the_doctor_checks_two_nccl_ranks_on_one_gpu(tmp_path):
    flags = "--workers", 2, "--gpus-per-worker", 0.5, "--device", "cuda"
    said = by_process(tmp_path, environment(tmp_path / "home"), "doctor", *flags).stdout
    assert re.search("ok +Kernels +FBGEMM and Triton work", said), said
    assert len(re.findall("ok +Network +all-.* is right", said)) == 2, said
    assert "the transport is NET/Socket over lo" in said
