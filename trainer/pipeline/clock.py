"""When a lane reached a point in its work, which the host may learn only later."""

import time

import torch
from torch import Tensor

Moment = torch.Event | Tensor


def now(device: torch.device) -> Moment:
    if device.type == "cpu":
        return torch.tensor(time.perf_counter(), dtype=torch.float64)
    event = torch.Event(device, enable_timing=True)
    event.record()
    return event


def seconds_between(start: Moment, end: Moment) -> float:
    """Both must have been reached."""
    if isinstance(start, torch.Event) and isinstance(end, torch.Event):
        return start.elapsed_time(end) / 1000
    assert isinstance(start, Tensor) and isinstance(end, Tensor)
    return float(end - start)
