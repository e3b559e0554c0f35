"""Timestamps in a lane's work. On a GPU they are events, which the host can read only later."""

import time

import torch
from torch import Tensor

# On a CPU it is a scalar tensor of seconds, so that a buffer may hold it.
Moment = torch.cuda.Event | Tensor


def now(device: torch.device) -> Moment:
    """Return the moment at which the current stream finishes the work issued so far."""
    if device.type == "cpu":
        return torch.tensor(time.perf_counter(), dtype=torch.float64)
    event = torch.cuda.Event(enable_timing=True, external=True)  # each replay records it anew
    event.record()
    return event


def seconds_between(start: Moment, end: Moment) -> float:
    """Return the time between two moments, both of which must have been reached."""
    if isinstance(start, torch.cuda.Event) and isinstance(end, torch.cuda.Event):
        return start.elapsed_time(end) / 1000
    assert isinstance(start, Tensor) and isinstance(end, Tensor)
    return float(end - start)
