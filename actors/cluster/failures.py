"""Classifies an actor's failure, from its exception or from the log that it left when it died.

A failure that a restart may cure (a killed process, a lost peer, a faulty GPU) becomes a
`WorkerLostError`. Any other would only happen again, and ends the run.
"""

import re
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any

import ray
import torch
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError

from trainer.checkpoint.manifest import CorruptCheckpointError
from trainer.core.errors import RunError, UserError, WorkerLostError
from trainer.io.masking import mask_credentials
from trainer.runtime.comm import is_lost_peer_message, without_frames

_GPU_ERROR = re.compile(r"CUDA error|Cuda failure|Triton Error \[CUDA\]")
# GPU errors that the program causes. Any other may be a fault of the hardware.
_SOFTWARE_GPU_ERROR = re.compile(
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


class FailureKind(IntEnum):
    """How an actor failed. When several fail together, the lowest kind is taken as the cause."""

    EXPLAINED = auto()  # it raised one of Shardline's own errors, with a message for the user
    ABORTED = auto()  # an uncaught C++ exception ended it, which only its log shows
    DIED = auto()  # its process or node is gone, after which its peers may raise anything
    RAISED = auto()  # it raised any other exception
    GPU_ERROR = auto()  # the hardware may be at fault
    STUCK = auto()  # it does not answer, or makes no progress
    LOST_PEER = auto()  # a collective broke, most likely because another actor failed


@dataclass(frozen=True)
class Failure:
    """One actor's failure. `error` is what the driver raises for it."""

    rank: int
    kind: FailureKind
    error: BaseException
    details: str = ""  # a stack, for the log


def is_explained(error: RayError) -> bool:
    """Return whether the actor raised an error that is already worded for the user."""
    cause = error.cause if isinstance(error, RayTaskError) else None
    if isinstance(cause, WorkerLostError):
        return False
    return isinstance(cause, UserError | RunError | CorruptCheckpointError)


def result_from_peer(call: Any, lost: str) -> Any:
    """Wait in one actor for a call to another. `lost` is the message if that one has gone."""
    try:
        return ray.get(call)
    except RayTaskError as error:
        if is_explained(error):
            raise error.cause from None
        raise
    except RayError:
        raise WorkerLostError(lost) from None


def classify_exception(role: str, rank: int, error: RayTaskError) -> Failure:
    """Classify an exception that one of the actor's methods has raised."""
    cause = error.cause
    if is_explained(error):
        return Failure(rank, FailureKind.EXPLAINED, type(cause)(*cause.args))
    trace = _cleaned(str(error))
    message = _cleaned(str(cause))
    lost = WorkerLostError(f"{role} {rank} failed. {message}")
    if isinstance(cause, WorkerLostError):
        return Failure(rank, FailureKind.LOST_PEER, lost, trace)
    from_gpu = isinstance(cause, torch.AcceleratorError | torch.distributed.DistBackendError)
    if (from_gpu or message.startswith("Triton Error")) and _may_be_hardware(message):
        return Failure(rank, FailureKind.GPU_ERROR, lost, trace)
    return Failure(rank, FailureKind.RAISED, RunError(f"{role} {rank} failed:\n{trace}"), trace)


def classify_death(role: str, rank: int, error: RayError, log: str) -> Failure:
    """Classify the death of an actor's process.

    NCCL's watchdog and Gloo's thread abort the process on an error, so the cause is often only in
    the `log`.
    """
    details = _cleaned(str(error))
    if isinstance(error, RayActorError) and error.actor_init_failed:
        return Failure(
            rank, FailureKind.RAISED, RunError(f"{role} {rank} failed:\n{details}"), details
        )
    # Without SIGABRT, an uncaught exception came from a child process, which shares the log.
    uncaught = _UNCAUGHT.findall(log) if "SIGABRT" in log else []
    if not uncaught:
        fatal = _FATAL.findall(log)
        cause = fatal[-1] if fatal else _cause_of_death(error)
        lost = WorkerLostError(f"{role} {rank} was lost: {cause}")
        return Failure(rank, FailureKind.DIED, lost, details)
    cause = _cleaned(uncaught[-1])
    lost = WorkerLostError(f"{role} {rank} was lost: {cause}")
    if is_lost_peer_message(cause):
        return Failure(rank, FailureKind.LOST_PEER, lost, details)
    if _may_be_hardware(cause):
        return Failure(rank, FailureKind.GPU_ERROR, lost, details)
    return Failure(rank, FailureKind.ABORTED, RunError(f"{role} {rank} aborted: {cause}"), details)


def _may_be_hardware(message: str) -> bool:
    return bool(_GPU_ERROR.search(message)) and not _SOFTWARE_GPU_ERROR.search(message)


def _cleaned(message: str) -> str:
    """Strip colour codes and C++ stack frames, and mask credentials."""
    return mask_credentials(without_frames(re.sub(r"\x1b\[\d+m", "", message)))


def _cause_of_death(error: RayError) -> str:
    """Pick the cause out of Ray's long message: the last line, or the first if memory ran out."""
    lines = _cleaned(str(error)).splitlines() or [type(error).__name__]
    if isinstance(error, OutOfMemoryError):
        return lines[0]
    return lines[-1].strip().partition(" Worker exit detail:")[0]
