import subprocess
import sys

import pytest
import torch

from trainer.runtime.memory_stats import MemoryUsage, cgroup_limits, synchronize_and_release


def test_summed_usage_has_the_fullest_workers_sizes_and_all_retries():
    both = MemoryUsage(3e9, 1e9, 6e9, retries=1) + MemoryUsage(2e9, 4e9, 5e9, retries=2)
    assert both.metrics() == {
        "resident_gb": 3,
        "allocated_gb": 4,
        "reserved_gb": 6,
        "allocator_retries": 3,
    }


def test_a_cpu_reports_no_allocator():
    usage = MemoryUsage.read(torch.device("cpu"))
    assert (usage + usage).metrics().keys() == {"resident_gb"}


@pytest.mark.gpu
def test_a_memory_reading_has_the_peaks_since_the_last_and_counts_retries():
    device = torch.device("cuda:0")
    torch.zeros(1, device=device)  # starts the allocator
    synchronize_and_release(device)
    before = MemoryUsage.read(device)
    size = before.reserved + 2**28  # more than any gap that earlier tests have left
    torch.empty(size, dtype=torch.uint8, device=device)
    peak, after = MemoryUsage.read(device), MemoryUsage.read(device)
    assert (peak.allocated, after.allocated) == (before.allocated + size, before.allocated)
    assert peak.reserved == after.reserved == before.reserved + size

    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**42, dtype=torch.uint8, device=device)
    assert MemoryUsage.read(device).retries > before.retries


def test_a_worker_reuses_the_pages_of_a_threads_freed_temporaries():
    """In a process of its own, as the setting cannot be undone."""
    script = """
import resource, threading
from trainer.runtime.memory_stats import keep_freed_memory

def faults():
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        len([bytearray(2**22) for _ in range(24)])
    print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)

for _ in range(2):
    (thread := threading.Thread(target=faults)).start()
    thread.join()
    keep_freed_memory()
"""
    before, after = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert after < before / 10


V1_UNLIMITED = 2**63 - 4096
V2_MOUNT = "30 24 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1_MOUNTS = """\
37 36 0:33 {0} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
40 36 0:36 {0} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory
46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"""
JOB = "system.slice/slurmstepd.scope/job_7"

# /proc/self/cgroup, the cgroups' mounts, and the files under /sys/fs/cgroup. Each limit is 64.
CGROUP_TREES = {
    "Slurm's job on v2": (
        f"0::/{JOB}/step_0/user/task_0",
        V2_MOUNT.format("/"),
        {
            f"{JOB}/memory.max": 64,
            f"{JOB}/step_0/user/memory.max": 128,
            f"{JOB}/step_0/user/task_0/memory.max": "max",
            f"{JOB}/step_1/memory.max": 1,
        },
    ),
    "Slurm's step on v1": (
        "5:cpu,cpuacct:/other\n4:memory:/slurm/uid_1/job_7/step_0/task_0\n0::/",
        V1_MOUNTS.format("/"),
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/other/memory.limit_in_bytes": 1,
            "memory/slurm/uid_1/job_7/memory.limit_in_bytes": 128,
            "memory/slurm/uid_1/job_7/step_0/memory.limit_in_bytes": 64,
            "memory/slurm/uid_1/job_7/step_0/task_0/memory.limit_in_bytes": V1_UNLIMITED,
        },
    ),
    "a container with a namespace": ("0::/", V2_MOUNT.format("/"), {"memory.max": 64}),
    "a container without one, on v2": (
        "0::/pods/a:b/worker",
        V2_MOUNT.format("/pods/a:b"),
        {"memory.max": 128, "worker/memory.max": 64},
    ),
    "a container without one, on v1": (
        "4:memory:/docker/abc",
        V1_MOUNTS.format("/docker/abc"),
        {"memory/memory.limit_in_bytes": 64, "memory/docker/abc/memory.limit_in_bytes": 1},
    ),
    "a pod above the container's mount, on v1": (
        "4:memory:/pod/abc",
        V1_MOUNTS.format("/pod/abc"),
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/memory.stat": "cache 1\nhierarchical_memory_limit 64\ntotal_rss 2",
        },
    ),
    "systemd's MemoryHigh, with an escaped name": (
        "0::/a\\x2db.slice/run.scope",
        V2_MOUNT.format("/a\\134x2db.slice"),
        {"run.scope/memory.max": "max", "run.scope/memory.high": 64},
    ),
}


def write_cgroup_tree(root, own, mounts, files):
    files = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    files["proc/self/cgroup"] = own
    files["proc/self/mountinfo"] = f"24 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mounts}"
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


@pytest.mark.parametrize("tree", CGROUP_TREES)
def test_the_memory_limit_is_the_lowest_of_the_own_cgroup_and_its_ancestors(tmp_path, tree):
    write_cgroup_tree(tmp_path, *CGROUP_TREES[tree])
    assert min(cgroup_limits(tmp_path)) == 64


def test_no_limit_comes_from_a_missing_proc_or_the_mount_of_another_cgroup(tmp_path):
    assert cgroup_limits(tmp_path) == []
    write_cgroup_tree(tmp_path, "0::/ours", V2_MOUNT.format("/theirs"), {"memory.max": 1})
    assert cgroup_limits(tmp_path) == []
