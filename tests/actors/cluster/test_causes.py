"""What the errors and logs of Gloo, NCCL and CUDA are taken to mean, without a cluster."""

import pytest
import torch
import torch.distributed as dist
from ray.exceptions import ActorDiedError, RayTaskError

from actors.cluster.failures import FailureKind, classify_death, classify_exception
from actors.cluster.log_files import read_tails
from trainer.core.errors import WorkerLostError
from trainer.io.masking import mask_credentials
from trainer.runtime.comm import detecting_lost_peers

GLOO = "/pytorch/third_party/gloo/gloo"
FRAMES = "Exception raised from check at /pytorch/NCCLUtils.cpp:1 (most recent call first):\n" + (
    "frame #0: c10::Error::Error() + 0x9d (0x7f in /lib/libc10.so)\n" * 20
)
SYSTEM = (
    "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device "
    "error. "
)
REMOTE = (
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting "
    "prematurely."
)
CUDA = "ncclUnhandledCudaError: Call to CUDA function failed."


def nccl(kind, cause):
    preamble = f"NCCL error in: /pytorch/{'torch/csrc/' * 20}NCCLUtils.cpp:94, NCCL version 2.28.9"
    return dist.DistBackendError(f"{preamble}\n{kind}\nLast error:\n{cause}")


LOST_PEER = [
    RuntimeError(f"[{GLOO}/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:750"),
    RuntimeError(f"[{GLOO}/transport/tcp/unbound_buffer.cc:78] Timed out waiting 3000ms for recv"),
    RuntimeError("Application timeout caused pair closure"),
    RuntimeError("Wait timeout"),
    dist.DistStoreError("Timed out after 4 seconds waiting for clients. 1/2 clients joined."),
    dist.DistNetworkError("Failed to recv, got 0 bytes. Connection was likely closed."),
    dist.DistBackendError("NCCL communicator was aborted on rank 1."),
    nccl(REMOTE, "NET/IB: Got completion from peer 10.0.0.2<4918> with status=12"),
    nccl(SYSTEM, "socketPollConnect: connect returned Connection refused"),
    nccl(SYSTEM, "NET/IB : mlx5_0:1 async fatal event on QP"),
    nccl(SYSTEM, "socketPollConnect: connect returned Software caused connection abort"),
    nccl("ncclInternalError: Internal check failed.", "Connection closed by remote peer b<5026>"),
]
OWN = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
    torch.AcceleratorError("CUDA error: out of memory"),
    torch.AcceleratorError("CUDA error: device-side assert triggered"),
    RuntimeError("[enforce fail at alloc_cpu.cpp:127] DefaultCPUAllocator: can't allocate memory"),
    RuntimeError("Triton Error [CUDA]: out of memory"),
    RuntimeError("Split sizes doesn't match total dim 0 size"),
    RuntimeError(f"[enforce fail at {GLOO}/transport/tcp/device.cc:84] Unable to find address"),
    nccl(CUDA, "Cuda failure 2 'out of memory'"),
    nccl(REMOTE, "Failed to CUDA calloc 6291456 bytes"),
    nccl(SYSTEM, "Error while creating shared memory segment /dev/shm/nccl-KWfVyt"),
    nccl("ncclInvalidUsage: This usually reflects invalid usage.", "Duplicate GPU detected"),
]
HARDWARE = [
    torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered"),
    RuntimeError("Triton Error [CUDA]: uncorrectable ECC error encountered"),
    nccl(CUDA, "Cuda failure 719 'unspecified launch failure'"),
]


def raised_in_exchange(error):
    with pytest.raises(RuntimeError) as caught, detecting_lost_peers():
        raise error
    trace = f'Traceback (most recent call last):\n  File "model.py", line 7\n{caught.value}'
    return classify_exception("Worker", 3, RayTaskError("train", trace, caught.value))


def aborted_by(error, signal="*** SIGABRT received at time=1 on cpu 5 ***"):
    log = (
        "[2026-01-01 E 3946 4620] logging.cc:118: Unhandled exception: N3c1016DistBackendErrorE. "
        f"what(): Process group watchdog thread terminated with exception: {error}\n{FRAMES}\n"
        f"{signal}\nFatal Python error: Aborted\n"
    )
    return classify_death(
        "Worker", 3, ActorDiedError(), log if signal else log.partition("Fatal")[0]
    )


def last_line(error):
    return str(error).splitlines()[-1]


@pytest.mark.parametrize("error", LOST_PEER + HARDWARE, ids=last_line)
def test_lost_peer_or_failing_gpu_is_a_lost_worker_with_the_whole_message(error):
    failure = raised_in_exchange(error)
    assert isinstance(failure.error, WorkerLostError)
    assert str(failure.error).endswith(str(error))


@pytest.mark.parametrize("error", OWN, ids=last_line)
def test_program_error_is_not_a_lost_worker_whether_it_raises_or_aborts(error):
    raised, aborted = raised_in_exchange(error), aborted_by(error)
    assert (raised.kind, aborted.kind) == (FailureKind.RAISED, FailureKind.ABORTED)
    assert "model.py" in str(raised.error)
    for failure in (raised, aborted):
        assert not isinstance(failure.error, WorkerLostError)
        assert str(failure.error).endswith(str(error))


@pytest.mark.parametrize(
    "error",
    [
        "[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=970)",
        nccl(REMOTE, "socketProgress: Connection closed by remote peer b<42830>"),
        *HARDWARE,
    ],
    ids=last_line,
)
def test_watchdog_abort_for_a_peer_or_gpu_is_a_lost_worker_with_the_logged_cause(error):
    lost = aborted_by(error).error
    assert isinstance(lost, WorkerLostError)
    assert str(lost).endswith(str(error))


def test_exception_in_the_log_of_a_worker_that_was_killed_is_not_its_cause():
    assert aborted_by("std::bad_alloc", signal="").kind == FailureKind.DIED


def test_error_message_after_a_cpp_stack_is_kept():
    failure = raised_in_exchange(dist.DistNetworkError(f"recv failed\n{FRAMES}rank 0 has crashed"))
    assert str(failure.error).endswith("recv failed\nrank 0 has crashed")


def test_credentials_are_masked_even_where_a_log_tail_would_cut_one(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    monkeypatch.setenv("HF_TOKEN", "0123456789abcdef-longer")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "enabled")
    text = "enabled 0123456789abcdef-longer http://me:hunter2@proxy:80 0123456789abcdef"
    assert (
        mask_credentials(text) == "enabled <HF_TOKEN> http://me:<password>@proxy:80 <WANDB_API_KEY>"
    )
    (tmp_path / "err").write_bytes(b"key 0123456789abcdef\nend \xff\n")
    tails = read_tails({"stderr": str(tmp_path / "err"), "stdout": str(tmp_path / "gone")}, 16)
    assert tails.startswith("--- stderr ---\nend \ufffd\n--- stdout ---\nThe file cannot be read")
