"""Collects finished steps, and tallies them away from the thread that issues the next ones."""

import operator
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.data.batch import Batch
from trainer.data.config import DataConfig
from trainer.monitoring.divergence import StepLosses
from trainer.pipeline.trace import Times
from trainer.runtime.memory_stats import Usage
from trainer.tasks.grouped_auc import Scored, gauc, joined
from trainer.tasks.metrics import EVALUATION_SCORES, TRAINING_SCORES, AucState

MAX_HELD_ROWS = 2**20


@dataclass(frozen=True)
class Report:
    """The batches since the last report, on one worker or added up over all."""

    step: int
    seconds: float
    tallies: list[AucState]  # of each label
    grouped: list[Scored]  # every sample, in an evaluation with `data.group`
    diverged_at: int | None  # the first step whose loss was not finite
    step_losses: StepLosses | None  # of each step, in training
    memory: Usage
    tiers: Counter[str]  # what `tier_metrics` reads; empty if all tables are on the device
    times: list[Times]  # each worker's, in training

    def __add__(self, other: "Report") -> "Report":
        assert self.step == other.step
        steps = [step for step in (self.diverged_at, other.diverged_at) if step is not None]
        tiers = self.tiers.copy()
        tiers.update(other.tiers)
        losses = None
        if self.step_losses and other.step_losses:
            losses = self.step_losses + other.step_losses
        return Report(
            self.step,
            max(self.seconds, other.seconds),
            list(map(operator.add, self.tallies, other.tallies)),
            self.grouped + other.grouped,
            min(steps, default=None),
            losses,
            self.memory + other.memory,
            tiers,
            self.times + other.times,
        )

    @property
    def tally(self) -> AucState:
        """That of the first label."""
        return self.tallies[0]

    def metrics(self, labels: Sequence[str]) -> dict[str, Any]:
        """Return the first label's and, if there are several, each one's under `labels`."""
        each = [tally.metrics() for tally in self.tallies]
        if self.grouped:
            scored = joined(self.grouped)
            each = [metrics | {"gauc": gauc(scored, n)} for n, metrics in enumerate(each)]
        return each[0] | {"labels": dict(zip(labels, each, strict=True))} if each[1:] else each[0]

    def loss(self, weights: Sequence[float]) -> float | None:
        """Return the labels' mean log losses, added up by these weights."""
        total = float(self.tally.counts.sum())
        losses = (weight * tally.loss for weight, tally in zip(weights, self.tallies, strict=True))
        return sum(losses) / total if total else None


class Meter:
    """Turns one worker's logits and labels into reports."""

    def __init__(self, data: DataConfig, device: torch.device, *, training: bool) -> None:
        self._thread = ThreadPoolExecutor(1, "meter")
        self._device = device
        self._limit = TRAINING_SCORES if training else EVALUATION_SCORES
        self._weighted = bool(data.sample_weight)
        self._groups = bool(data.group) and not training
        self._training = training
        self._label_weights = data.loss_weights
        self._since = time.perf_counter()
        self._held: list[tuple[int, Scored]] = []
        self._held_rows = 0
        self.tiers = Counter[str]()  # since the last report
        self._folding: Future[None] | None = None
        # These four belong to the meter's thread.
        self._tallies = [AucState(self._limit) for _ in data.label]
        self._grouped: list[Scored] = []
        self._diverged_at: int | None = None
        self._step_losses: list[StepLosses] = []

    def add(self, step: int, batch: Batch, logits: Tensor) -> None:
        real = int(batch.real)
        # Copies, so that the pinned buffers go back to their pool.
        scored = Scored(
            logits.numpy()[:real].copy(),
            batch.labels.numpy()[:real] != 0,
            batch.sample_weights.numpy()[:real].copy() if self._weighted else None,
            batch.groups.numpy() if self._groups and batch.groups is not None else None,
        )
        self._held.append((step, scored))
        self._held_rows += len(logits)
        if self._held_rows >= MAX_HELD_ROWS:
            self._hand_over()

    def report(self, step: int, times: Sequence[Times] = ()) -> Future[Report]:
        """Start on the report of all that was added since the last one."""
        now = time.perf_counter()
        seconds = now - self._since
        self._since = now
        self._hand_over()
        memory = Usage.read(self._device)
        tiers = self.tiers
        self.tiers = Counter()
        return self._thread.submit(
            self._close, step, seconds, memory, tiers, [*times], self._folding
        )

    def _hand_over(self) -> None:
        if not self._held:
            return
        if self._folding:
            self._folding.result()  # bounds the backlog, should tallying ever be the slower
        self._folding = self._thread.submit(self._fold, self._held)
        self._held = []
        self._held_rows = 0

    def _fold(self, held: list[tuple[int, Scored]]) -> None:
        scored = joined([part for _, part in held])
        if self._diverged_at is None and not np.isfinite(scored.logits).all():
            self._diverged_at = next(step for step, x in held if not np.isfinite(x.logits).all())
        for n, (logits, labels) in enumerate(zip(scored.logits.T, scored.labels.T, strict=True)):
            self._tallies[n] += AucState.of(logits, labels, self._limit, scored.weights)
        if self._training:
            sizes = [len(part.logits) for _, part in held]
            self._step_losses.append(StepLosses.of(scored, sizes, self._label_weights))
        if self._groups:
            self._grouped.append(scored)

    def _close(
        self,
        step: int,
        seconds: float,
        memory: Usage,
        tiers: Counter[str],
        times: list[Times],
        folding: Future[None] | None,
    ) -> Report:
        if folding:
            folding.result()
        tallies = self._tallies
        self._tallies = [AucState(self._limit) for _ in self._tallies]
        grouped = self._grouped
        self._grouped = []
        losses = StepLosses.in_turn(self._step_losses) if self._step_losses else None
        self._step_losses = []
        return Report(
            step, seconds, tallies, grouped, self._diverged_at, losses, memory, tiers, times
        )
