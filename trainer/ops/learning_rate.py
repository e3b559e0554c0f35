"""A learning rate that follows its schedule on the device, so that a replayed graph does too."""

import torch
from torch import Tensor

from trainer.core.sections.optimizer import Rates


class DeviceRates:
    """Continues `rates` from a step counter on the device."""

    def __init__(self, rates: Rates, device: torch.device) -> None:
        self._rates = rates
        self._step = torch.full((), rates.done, dtype=torch.float64, device=device)
        self._constant = torch.full_like(self._step, rates.lr)

    def advance(self) -> Tensor:
        """Count a step, and return its rate as a float64 []. A constant rate takes no kernel."""
        rates = self._rates
        if rates.schedule.is_constant:
            return self._constant
        self._step += 1
        return rates.lr * rates.schedule.share(self._step, rates.run_steps, torch.clamp, torch.cos)
