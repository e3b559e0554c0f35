"""The least time that a step could take, if each part ran at the device's best measured rate."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch.utils.flop_counter import FlopCounterMode

from trainer.config import Config
from trainer.data.batch import Batch
from trainer.models.build import blank_batch, build_model, shapes_of, try_out

ROW_PASSES = 3  # a row is read for its lookup, and read and written for its update
TRIES = 10


@dataclass(frozen=True)
class Rates:
    flops: float  # a second, in a large matrix product
    bytes: float  # a second, read and written in a large copy

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> Self:
        side, size = (8192, 2**31) if device.type == "cuda" else (1024, 2**28)
        square = torch.randn(side, side, device=device).to(dtype)  # zeros would run faster
        source, target = torch.ones(2, size, dtype=torch.uint8, device=device)
        product, copy = lambda: square @ square, lambda: target.copy_(source)
        return cls(2 * side**3 / _seconds(product, device), 2 * size / _seconds(copy, device))

    def milliseconds(self, config: Config, distinct: Mapping[str, float]) -> float:
        """Return the time for the matrix products, and for each table's `distinct` rows."""
        tables = config.tables.items()
        rows = sum(distinct[n] * t.dim * (2 if t.precision == "fp16" else 4) for n, t in tables)
        return 1000 * (matrix_flops(config) / self.flops + ROW_PASSES * rows / self.bytes)


def matrix_flops(config: Config) -> int:
    """Of a batch's forward and backward passes."""
    model, samples = build_model(config.model_spec), 2
    with FlopCounterMode(display=False) as counter:
        try_out(
            model, config.model_spec, blank_batch(shapes_of(config.model_spec), samples)
        ).sum().backward()
    return counter.get_total_flops() // samples * config.train.batch_size


def distinct_rows(config: Config, batch: Batch) -> dict[str, int]:
    """Return how many of each table's rows the batch touches."""
    parts = list(
        zip(config.features.values(), batch.ids.long().split(batch.counts.tolist()), strict=True)
    )
    return {
        name: len(torch.cat([ids for feature, ids in parts if feature.table == name]).unique())
        for name in config.tables
    }


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    def once() -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    return min(once() for _ in range(TRIES))
