import subprocess
import sys

import pytest
import torch

from trainer.memory import Usage, settle


def test_workers_report_the_fullest_one_and_all_retries():
    both = Usage(3e9, 1e9, 6e9, retries=1) + Usage(2e9, 4e9, 5e9, retries=2)
    assert both.metrics() == {
        "resident_gb": 3,
        "allocated_gb": 4,
        "reserved_gb": 6,
        "allocator_retries": 3,
    }


def test_a_cpu_reports_no_allocator():
    usage = Usage.read(torch.device("cpu"))
    assert (usage + usage).metrics().keys() == {"resident_gb"}


@pytest.mark.gpu
def test_a_reading_has_the_peaks_since_the_last_and_counts_retries():
    device, size = torch.device("cuda:0"), 2**28
    torch.zeros(1, device=device)  # starts the allocator
    settle(device)
    before = Usage.read(device)
    torch.empty(size, dtype=torch.uint8, device=device)
    peak, after = Usage.read(device), Usage.read(device)
    assert (peak.allocated, after.allocated) == (before.allocated + size, before.allocated)
    assert peak.reserved == after.reserved == before.reserved + size

    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**42, dtype=torch.uint8, device=device)
    assert Usage.read(device).retries > before.retries


def test_a_worker_reuses_the_pages_of_a_threads_freed_temporaries():
    """In a process of its own, as the setting cannot be undone."""
    script = """
import resource, threading
from trainer.memory import keep_freed_memory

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
