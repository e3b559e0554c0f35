"""Turns a worker's logits and labels into reports, which the driver adds up over all workers.

The metrics are computed on a thread of their own, so that they do not hold up the next steps.
"""

import operator
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.data.batch import Batch
from trainer.embeddings.keyed.stats import IdCounts
from trainer.monitoring.divergence import StepLosses
from trainer.pipeline.trace import Times
from trainer.runtime.memory_stats import MemoryUsage
from trainer.tasks.task import MetricState, Scored, Task, joined

MAX_PENDING_ROWS = 2**20  # samples that may collect before the meter's thread gets them


@dataclass(frozen=True)
class Report:
    """The batches since the last report, on one worker or added up over all."""

    step: int
    seconds: float
    metric_states: Sequence[MetricState]  # of each label
    diverged_at: int | None  # the first step whose loss was not finite
    step_losses: StepLosses | None  # of each step, in training
    memory: MemoryUsage
    tiers: Counter[str]  # what `tier_metrics` reads; empty if all tables are on the device
    times: list[Times]  # each worker's, in training
    ids: IdCounts = field(default_factory=IdCounts)  # of keyed tables

    def __add__(self, other: "Report") -> "Report":
        assert self.step == other.step
        steps = [step for step in (self.diverged_at, other.diverged_at) if step is not None]
        tiers = self.tiers.copy()
        tiers.update(other.tiers)
        losses = None
        if self.step_losses and other.step_losses:
            losses = self.step_losses + other.step_losses
        return Report(
            step=self.step,
            seconds=max(self.seconds, other.seconds),
            metric_states=list(map(operator.add, self.metric_states, other.metric_states)),
            diverged_at=min(steps, default=None),
            step_losses=losses,
            memory=self.memory + other.memory,
            tiers=tiers,
            times=self.times + other.times,
            ids=self.ids + other.ids,
        )

    @property
    def totals(self) -> MetricState:
        """The first label's metric state. Its `rows` and its `weight` are those of every label."""
        return self.metric_states[0]

    def metrics(self, labels: Sequence[str]) -> dict[str, Any]:
        """Return the first label's metrics and, if there are several, all under `labels`."""
        each = [state.metrics() for state in self.metric_states]
        if len(each) == 1:
            return each[0]
        return each[0] | {"labels": dict(zip(labels, each, strict=True))}

    def evaluated(self, labels: Sequence[str]) -> dict[str, Any]:
        """Return `metrics`, with the share of unknown ids of each feature of a keyed table."""
        shares = self.ids.unknown_shares()
        return self.metrics(labels) | ({"unknown_share": shares} if shares else {})

    def loss(self, weights: Sequence[float]) -> float | None:
        """Return the labels' mean losses, added up by these weights. None without samples."""
        total = self.totals.weight
        pairs = zip(weights, self.metric_states, strict=True)
        return sum(weight * state.loss for weight, state in pairs) / total if total else None


class Meter:
    """Collects one worker's finished batches, and reports on them when asked."""

    def __init__(self, task: Task, device: torch.device, *, training: bool, weighted: bool) -> None:
        """Unless the data is `weighted`, every sample counts as 1, which is faster to measure."""
        self._thread = ThreadPoolExecutor(1, "meter")
        self._task = task
        self._device = device
        self._training = training
        self._weighted = weighted
        self._since = time.perf_counter()
        self._pending: list[tuple[int, Scored]] = []  # each with its step
        self._pending_rows = 0
        self.tiers = Counter[str]()  # these two are since the last report
        self.ids = IdCounts()
        self._accumulating: Future[None] | None = None
        # These three belong to the meter's thread.
        self._metric_states = task.empty_states(training=training)
        self._diverged_at: int | None = None
        self._step_losses: list[StepLosses] = []

    def add(self, step: int, batch: Batch, logits: Tensor) -> None:
        """Take a batch and its logits [batch, labels], both on the host. Padding is left out."""
        real = batch.real
        # A metric by groups keeps every sample, so only an evaluation has one.
        groups = None if self._training else batch.groups
        # Copies, so that the pinned buffers go back to their pool.
        scored = Scored(
            logits=logits.numpy()[:real].copy(),
            labels=batch.array("labels")[:real].copy(),
            weights=batch.array("sample_weights")[:real].copy() if self._weighted else None,
            groups=None if groups is None else groups.numpy(),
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
        memory = MemoryUsage.read(self._device)
        tiers = self.tiers
        self.tiers = Counter()
        ids = self.ids
        self.ids = IdCounts()
        return self._thread.submit(
            self._finish_report, step, seconds, memory, tiers, ids, [*times], self._accumulating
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
        states = self._task.metric_states(scored, training=self._training)
        self._metric_states = list(map(operator.add, self._metric_states, states))
        if self._training:
            sizes = [len(part.logits) for _, part in pending]
            self._step_losses.append(StepLosses.of(scored, sizes, self._task))

    def _finish_report(
        self,
        step: int,
        seconds: float,
        memory: MemoryUsage,
        tiers: Counter[str],
        ids: IdCounts,
        times: list[Times],
        accumulating: Future[None] | None,
    ) -> Report:
        if accumulating:
            accumulating.result()
        states = self._metric_states
        self._metric_states = self._task.empty_states(training=self._training)
        losses = StepLosses.concatenate(self._step_losses) if self._step_losses else None
        self._step_losses = []
        return Report(
            step=step,
            seconds=seconds,
            metric_states=states,
            diverged_at=self._diverged_at,
            step_losses=losses,
            memory=memory,
            tiers=tiers,
            times=times,
            ids=ids,
        )
