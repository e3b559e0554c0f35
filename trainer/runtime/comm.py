"""The collectives between workers, and how a lost peer is told from a fault of our own.

A run restarts after losing a worker, but not after an error that would only recur. Gloo and NCCL
raise the same types for both, so their messages have to decide.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trainer.core.errors import WorkerLostError

TRADED_BYTES = 2**24  # that a worker sends, or receives, in one all-to-all of `trade`

_LOST_PEER = re.compile(
    # Gloo. A check that fails begins with "[enforce fail at", and so does not match.
    r"\[\S*gloo/transport/\S+:\d+\]|Application timeout caused pair closure"
    # A rendezvous through a file, and NCCL's through any store.
    r"|^Wait timeout|via c10d key-value store"
    # NCCL reports any fault of the network as a system error, and some as internal ones.
    r"|ncclRemoteError|ncclSystemError|remote process exited"
    r"|closed by remote peer|Socket recv failed"
    r"|Connection (refused|reset|timed out)|Broken pipe|No route to host|Network is unreachable"
    # torch's watchdog over NCCL.
    r"|collective operation timeout|NCCL communicator was aborted|watchdog got stuck"
    r"|dump signal|remote error detected"
)
# NCCL appends its last error to a message. If that shows a local cause, no peer is lost, whatever
# kind of error NCCL calls it.
_OWN_FAULT = re.compile(
    r"out of memory|Cannot allocate memory|Failed to (CUDA|malloc)|[Mm]essage truncated"
    r"|shared memory segment|Too many open files|no socket interface found"
)
_FRAME = re.compile(r"^(Exception raised from |frame #\d+: |<omitting python frames>).*\n?", re.M)


@dataclass(frozen=True)
class Communicator:
    """One worker's rank and process group. Its collectives run on the current stream.

    With one worker they do nothing, and need no group.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None

    def all_to_all(
        self, values: Tensor, send: list[int], receive: list[int], in_bf16: bool = False
    ) -> Tensor:
        """Send `send[w]` elements of a flat tensor to each worker w, and get `receive[w]` back.

        `values` is [sum(send)], and the result is [sum(receive)], of the same type. With `in_bf16`
        they travel as bf16.
        """
        if self.size == 1:
            return values
        sent = values.bfloat16() if in_bf16 else values
        received = sent.new_empty(sum(receive))
        with detecting_lost_peers():
            dist.all_to_all_single(received, sent, receive, send, self.group)
        return received.to(values.dtype)

    def all_to_all_on_host(
        self, values: np.ndarray, send: np.ndarray, receive: np.ndarray
    ) -> np.ndarray:
        """`all_to_all` for an array, which passes through the device. The host waits for it."""
        if self.size == 1:
            return values
        sent = torch.tensor(values, device=self.device)
        return self.all_to_all(sent, send.tolist(), receive.tolist()).cpu().numpy()

    def trade(self, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Send worker w the next `counts[w]` rows of an array on the host. Return those that come.

        They come by rank, and then in their order. The host waits for them, and they pass through
        the device a bounded number of bytes at a time.
        """
        row_bytes = rows.itemsize * math.prod(rows.shape[1:])
        outgoing = np.split(rows.ravel().view(np.uint8), row_bytes * np.cumsum(counts)[:-1])
        # Each worker learns what it will get, and the most that any two exchange.
        told = np.array([[len(x), row_bytes * counts.max()] for x in outgoing])
        pairs = np.full(self.size, 2)
        heard = self.all_to_all_on_host(told.ravel(), pairs, pairs)
        received = np.empty(heard[::2].sum(), np.uint8)
        incoming = np.split(received, np.cumsum(heard[::2])[:-1])
        step = max(TRADED_BYTES // self.size, 1)
        for start in range(0, heard[1::2].max(), step):
            sources = [x[start : start + step] for x in outgoing]
            targets = [x[start : start + step] for x in incoming]
            send, receive = (np.array([*map(len, parts)]) for parts in (sources, targets))
            came = self.all_to_all_on_host(np.concatenate(sources), send, receive)
            for target, part in zip(targets, np.split(came, receive.cumsum()[:-1]), strict=True):
                target[:] = part
        return received.view(rows.dtype).reshape(-1, *rows.shape[1:])

    def all_gather(self, values: Tensor) -> Tensor:
        """Join every worker's [n, ...], all of one shape, by rank: [workers * n, ...]."""
        if self.size == 1:
            return values
        gathered = values.new_empty(self.size * len(values), *values.shape[1:])
        with detecting_lost_peers():
            dist.all_gather_into_tensor(gathered, values.contiguous(), self.group)
        return gathered

    def all_gather_on_host(self, rows: np.ndarray) -> np.ndarray:
        """Join every worker's rows, however many each has, by rank. The host waits for them."""
        if self.size == 1:
            return rows
        return self.trade(np.concatenate([rows] * self.size), np.full(self.size, len(rows)))

    def all_reduce(self, values: Tensor) -> None:
        """Sum over the workers, in place."""
        if self.size > 1:
            with detecting_lost_peers():
                dist.all_reduce(values, group=self.group)

    def all_reduce_max(self, values: Tensor) -> None:
        """Take the largest of the workers' values, in place."""
        if self.size > 1:
            with detecting_lost_peers():
                dist.all_reduce(values, dist.ReduceOp.MAX, self.group)

    def broadcast(self, values: Tensor) -> Tensor:
        """Broadcast rank 0's tensor, of any type and layout, and return it. `values` is kept."""
        if self.size == 1 or not values.numel():
            return values
        copy = values.clone(memory_format=torch.contiguous_format)
        with detecting_lost_peers():
            dist.broadcast(copy.view(-1).view(torch.uint8), group=self.group, group_src=0)
        return copy


@contextmanager
def detecting_lost_peers() -> Iterator[None]:
    """Raise `WorkerLostError` if a peer has gone. Any other error is ours, and stays as it is."""
    try:
        yield
    except RuntimeError as error:
        is_rendezvous = isinstance(error, dist.DistNetworkError | dist.DistStoreError)
        if not (is_rendezvous or is_lost_peer_message(str(error))):
            raise
        raise WorkerLostError(
            f"An exchange between workers failed: {without_frames(str(error))}"
        ) from error


def is_lost_peer_message(message: str) -> bool:
    """Return whether an error's message means that a peer has gone.

    Its type does not tell: Gloo raises RuntimeError for everything, and NCCL DistBackendError.
    """
    return bool(_LOST_PEER.search(message)) and not _OWN_FAULT.search(message)


def without_frames(message: str) -> str:
    """Drop the C++ stack from one of torch's messages. The cause may come before or after it."""
    return _FRAME.sub("", message).strip()
