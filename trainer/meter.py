"""Collects finished steps, and tallies them away from the thread that issues the next ones."""

import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainer.data.reader import Batch
from trainer.memory import Usage
from trainer.metrics import Tally

MAX_HELD_ROWS = 2**20


@dataclass(frozen=True)
class Report:
    """The batches since the last report, on one worker or added up over all."""

    step: int
    seconds: float
    tally: Tally
    diverged_at: int | None  # the first step whose loss was not finite
    memory: Usage
    tiers: Counter[str]  # what `tier_metrics` reads; empty if all tables are on the device

    def __add__(self, other: "Report") -> "Report":
        assert self.step == other.step
        steps = [step for step in (self.diverged_at, other.diverged_at) if step is not None]
        seconds = max(self.seconds, other.seconds)
        tally, memory = self.tally + other.tally, self.memory + other.memory
        tiers = self.tiers.copy()
        tiers.update(other.tiers)
        return Report(self.step, seconds, tally, min(steps, default=None), memory, tiers)


class Meter:
    def __init__(self, limit: int, device: torch.device) -> None:
        self._thread = ThreadPoolExecutor(1, "meter")
        self._limit, self._device = limit, device
        self._since = time.perf_counter()
        self._held: list[tuple[int, np.ndarray, np.ndarray]] = []
        self._held_rows = 0
        self.tiers = Counter[str]()  # since the last report
        self._folding: Future[None] | None = None
        # These two belong to the meter's thread.
        self._tally = Tally(limit)
        self._diverged_at: int | None = None

    def add(self, step: int, batch: Batch, logits: Tensor) -> None:
        real = np.count_nonzero(batch.mask.numpy())
        # Copies, so that the pinned buffers go back to their pool.
        self._held.append((step, logits.numpy()[:real].copy(), batch.labels.numpy()[:real].copy()))
        self._held_rows += len(logits)
        if self._held_rows >= MAX_HELD_ROWS:
            self._hand_over()

    def report(self, step: int) -> Future[Report]:
        """Start on the report of all that was added since the last one."""
        now = time.perf_counter()
        seconds, self._since = now - self._since, now
        self._hand_over()
        memory, tiers, self.tiers = Usage.read(self._device), self.tiers, Counter()
        return self._thread.submit(self._close, step, seconds, memory, tiers, self._folding)

    def _hand_over(self) -> None:
        if not self._held:
            return
        if self._folding:
            self._folding.result()  # bounds the backlog, should tallying ever be the slower
        self._folding = self._thread.submit(self._fold, self._held)
        self._held, self._held_rows = [], 0

    def _fold(self, held: list[tuple[int, np.ndarray, np.ndarray]]) -> None:
        steps, logits, labels = zip(*held, strict=True)
        tally = Tally.of(np.concatenate(logits), np.concatenate(labels), self._limit)
        if self._diverged_at is None and not np.isfinite(tally.loss):
            finite = [np.isfinite(part).all() for part in logits]
            self._diverged_at = steps[finite.index(False)]
        self._tally += tally

    def _close(
        self,
        step: int,
        seconds: float,
        memory: Usage,
        tiers: Counter[str],
        folding: Future[None] | None,
    ) -> Report:
        if folding:
            folding.result()
        tally, self._tally = self._tally, Tally(self._limit)
        return Report(step, seconds, tally, self._diverged_at, memory, tiers)
