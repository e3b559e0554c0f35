"""The least time that a step could take, if each part ran at the device's best measured rate."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import torch

from trainer.config import Config
from trainer.embeddings.tables.row_layout import DTYPES
from trainer.planner.costs.dense import sample_flops

TRIES = 10
ROW_PASSES = 3  # a row is read for its lookup, and read and written for its update


@dataclass(frozen=True)
class PeakRates:
    """What a device does in a second, at its best."""

    flops: float  # in a large matrix product
    bytes: float  # read and written in a large copy

    @classmethod
    def measure(cls, device: torch.device, dtype: torch.dtype) -> Self:
        on_gpu = device.type == "cuda"
        side = 8192 if on_gpu else 1024
        size = 2**31 if on_gpu else 2**28
        square = torch.randn(side, side, device=device).to(dtype)  # zeros would run faster
        source, target = torch.ones(2, size, dtype=torch.uint8, device=device)
        product_seconds = _least_seconds(lambda: square @ square, device)
        copy_seconds = _least_seconds(lambda: target.copy_(source), device)
        return cls(flops=2 * side**3 / product_seconds, bytes=2 * size / copy_seconds)

    def limit_ms(
        self,
        config: Config,
        distinct_ids: Mapping[str, float],
        lengths: Mapping[str, float] | None = None,
    ) -> float:
        """Return the time for a step's matrix products, and for each table's distinct rows.

        `lengths` has each sequence's mean, as its padding needs no work.
        """
        flops = config.train.batch_size * sample_flops(config.model_spec, lengths)
        row_bytes = sum(
            distinct_ids[name] * table.dim * DTYPES[table.precision].itemsize
            for name, table in config.tables.items()
        )
        return 1000 * (flops / self.flops + ROW_PASSES * row_bytes / self.bytes)


def _least_seconds(work: Callable[[], object], device: torch.device) -> float:
    def once() -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    return min(once() for _ in range(TRIES))
