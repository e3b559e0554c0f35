"""What an actor's failure means: a loss, which a restart may mend, or an error that would recur."""

import re
from dataclasses import dataclass
from enum import IntEnum, auto

import torch
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError

from actors.cluster.log_files import masked
from trainer.checkpoint.manifest import CorruptCheckpointError
from trainer.core.errors import RunError, UserError, WorkerLostError
from trainer.runtime.comm import tells_of_lost_peer, without_frames

_GPU_ERROR = re.compile(r"CUDA error|Cuda failure|Triton Error \[CUDA\]")
# Any other error of a GPU may be the hardware's.
_OWN_GPU_ERROR = re.compile(
    r"out of memory|device-side assert|no kernel image|invalid (argument|configuration)"
    r"|too many resources|captur"
)
# A C++ exception that no thread has caught, up to the next entry in the log or a stack.
_UNCAUGHT = re.compile(
    r"what\(\): +(.+?)"
    r"(?=\n(?:\[|\*\*\*|Exception raised from|Fatal Python)|\s\S+\(\S*\+0x\w+\) \[0x|\Z)",
    re.DOTALL,
)
_FATAL = re.compile(r"^Fatal Python error: (.+)", re.MULTILINE)


class Kind(IntEnum):
    """One failure brings on others. Of several, the first in this order is taken for the cause."""

    EXPLAINED = auto()  # by a message of ours
    ABORTED = auto()  # by an error of its own, which only its log has
    DIED = auto()  # after which its peers may raise anything
    RAISED = auto()
    GPU_ERROR = auto()
    STUCK = auto()
    LOST_PEER = auto()


@dataclass(frozen=True)
class Failure:
    """One actor's failure. `error` is what the driver raises for it."""

    rank: int
    kind: Kind
    error: BaseException
    details: str = ""  # a stack, for the log


def is_explained(error: RayError) -> bool:
    cause = error.cause if isinstance(error, RayTaskError) else None
    return isinstance(cause, UserError | RunError | CorruptCheckpointError) and not isinstance(
        cause, WorkerLostError
    )


def of_exception(role: str, rank: int, error: RayTaskError) -> Failure:
    """Judge an exception that one of the actor's methods has raised."""
    cause = error.cause
    if is_explained(error):
        return Failure(rank, Kind.EXPLAINED, type(cause)(*cause.args))
    trace = _plain(str(error))
    message = _plain(str(cause))
    lost = WorkerLostError(f"{role} {rank} failed. {message}")
    if isinstance(cause, WorkerLostError):
        return Failure(rank, Kind.LOST_PEER, lost, trace)
    from_gpu = isinstance(cause, torch.AcceleratorError | torch.distributed.DistBackendError)
    if (from_gpu or message.startswith("Triton Error")) and _may_be_hardware(message):
        return Failure(rank, Kind.GPU_ERROR, lost, trace)
    return Failure(rank, Kind.RAISED, RunError(f"{role} {rank} failed:\n{trace}"), trace)


def of_death(role: str, rank: int, error: RayError, log: str) -> Failure:
    """Judge the end of an actor's process. NCCL's watchdog, and Gloo's thread, abort it."""
    details = _plain(str(error))
    if isinstance(error, RayActorError) and error.actor_init_failed:
        return Failure(rank, Kind.RAISED, RunError(f"{role} {rank} failed:\n{details}"), details)
    # Without the signal, the exception was that of a child process, which shares the log.
    if not ("SIGABRT" in log and (uncaught := _UNCAUGHT.findall(log))):
        cause = fatal[-1] if (fatal := _FATAL.findall(log)) else _gist(error)
        return Failure(
            rank, Kind.DIED, WorkerLostError(f"{role} {rank} was lost: {cause}"), details
        )
    cause = _plain(uncaught[-1])
    lost = WorkerLostError(f"{role} {rank} was lost: {cause}")
    if tells_of_lost_peer(cause):
        return Failure(rank, Kind.LOST_PEER, lost, details)
    if _may_be_hardware(cause):
        return Failure(rank, Kind.GPU_ERROR, lost, details)
    return Failure(rank, Kind.ABORTED, RunError(f"{role} {rank} aborted: {cause}"), details)


def _may_be_hardware(message: str) -> bool:
    return bool(_GPU_ERROR.search(message)) and not _OWN_GPU_ERROR.search(message)


def _plain(message: str) -> str:
    return masked(without_frames(re.sub(r"\x1b\[\d+m", "", message)))


def _gist(error: RayError) -> str:
    """Ray's message has the actor's every detail, and the cause last, but for lack of memory."""
    lines = _plain(str(error)).splitlines() or [type(error).__name__]
    if isinstance(error, OutOfMemoryError):
        return lines[0]
    return lines[-1].strip().partition(" Worker exit detail:")[0]
