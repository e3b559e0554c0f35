"""Turns a worker's logits and labels into reports, which the driver adds up over all workers.

The metrics are computed on a thread of their own, so that they do not hold up the next steps.
"""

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

MAX_PENDING_ROWS = 2**20  # samples that may collect before the meter's thread gets them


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
        """The first label's `AucState`."""
        return self.tallies[0]

    def metrics(self, labels: Sequence[str]) -> dict[str, Any]:
        """Return the first label's metrics and, if there are several, all under `labels`."""
        each = [tally.metrics() for tally in self.tallies]
        if self.grouped:
            scored = joined(self.grouped)
            each = [metrics | {"gauc": gauc(scored, n)} for n, metrics in enumerate(each)]
        if len(each) == 1:
            return each[0]
        return each[0] | {"labels": dict(zip(labels, each, strict=True))}

    def loss(self, weights: Sequence[float]) -> float | None:
        """Return the labels' mean log losses, added up by these weights. None without samples."""
        total = float(self.tally.counts.sum())
        losses = (weight * tally.loss for weight, tally in zip(weights, self.tallies, strict=True))
        return sum(losses) / total if total else None


class Meter:
    """Collects one worker's finished batches, and reports on them when asked."""

    def __init__(self, data: DataConfig, device: torch.device, *, training: bool) -> None:
        self._thread = ThreadPoolExecutor(1, "meter")
        self._device = device
        self._score_limit = TRAINING_SCORES if training else EVALUATION_SCORES
        self._weighted = bool(data.sample_weight)
        self._groups = bool(data.group) and not training
        self._training = training
        self._label_weights = data.loss_weights
        self._since = time.perf_counter()
        self._pending: list[tuple[int, Scored]] = []  # each with its step
        self._pending_rows = 0
        self.tiers = Counter[str]()  # since the last report
        self._accumulating: Future[None] | None = None
        # These four belong to the meter's thread.
        self._auc_states = [AucState(self._score_limit) for _ in data.label]
        self._grouped: list[Scored] = []
        self._diverged_at: int | None = None
        self._step_losses: list[StepLosses] = []

    def add(self, step: int, batch: Batch, logits: Tensor) -> None:
        """Take a batch and its logits [batch, labels], both on the host. Padding is left out."""
        real = int(batch.real)
        # Copies, so that the pinned buffers go back to their pool.
        scored = Scored(
            logits.numpy()[:real].copy(),
            batch.labels.numpy()[:real] != 0,
            batch.sample_weights.numpy()[:real].copy() if self._weighted else None,
            batch.groups.numpy() if self._groups and batch.groups is not None else None,
        )
        self._pending.append((step, scored))
        self._pending_rows += len(logits)
        if self._pending_rows >= MAX_PENDING_ROWS:
            self._flush()

    def report(self, step: int, times: Sequence[Times] = ()) -> Future[Report]:
        """Start on the report of all that was added since the last one."""
        now = time.perf_counter()
        seconds = now - self._since
        self._since = now
        self._flush()
        memory = Usage.read(self._device)
        tiers = self.tiers
        self.tiers = Counter()
        return self._thread.submit(
            self._finish_report, step, seconds, memory, tiers, [*times], self._accumulating
        )

    def _flush(self) -> None:
        if not self._pending:
            return
        if self._accumulating:
            self._accumulating.result()  # bounds the backlog, should the thread fall behind
        self._accumulating = self._thread.submit(self._accumulate, self._pending)
        self._pending = []
        self._pending_rows = 0

    def _accumulate(self, pending: list[tuple[int, Scored]]) -> None:
        scored = joined([part for _, part in pending])
        if self._diverged_at is None and not np.isfinite(scored.logits).all():
            self._diverged_at = next(step for step, x in pending if not np.isfinite(x.logits).all())
        for n, (logits, labels) in enumerate(zip(scored.logits.T, scored.labels.T, strict=True)):
            self._auc_states[n] += AucState.of(logits, labels, self._score_limit, scored.weights)
        if self._training:
            sizes = [len(part.logits) for _, part in pending]
            self._step_losses.append(StepLosses.of(scored, sizes, self._label_weights))
        if self._groups:
            self._grouped.append(scored)

    def _finish_report(
        self,
        step: int,
        seconds: float,
        memory: Usage,
        tiers: Counter[str],
        times: list[Times],
        accumulating: Future[None] | None,
    ) -> Report:
        if accumulating:
            accumulating.result()
        tallies = self._auc_states
        self._auc_states = [AucState(self._score_limit) for _ in self._auc_states]
        grouped = self._grouped
        self._grouped = []
        losses = StepLosses.in_turn(self._step_losses) if self._step_losses else None
        self._step_losses = []
        return Report(
            step, seconds, tallies, grouped, self._diverged_at, losses, memory, tiers, times
        )
