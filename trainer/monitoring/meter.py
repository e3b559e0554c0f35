"""Turns a worker's logits and labels into reports, which the driver adds up over all workers.

The metrics are computed on a thread of their own, so that they do not hold up the next steps.
"""

import operator
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.data.batch import Batch
from trainer.embeddings.keyed.stats import IdCounts
from trainer.models.objective import LOSS
from trainer.monitoring.divergence import StepLosses
from trainer.pipeline.trace import Times
from trainer.runtime.memory_stats import MemoryUsage
from trainer.tasks.head import MetricState, Scored, joined
from trainer.tasks.retrieval.metrics import RetrievalMetricState
from trainer.tasks.task import Task

MAX_PENDING_ROWS = 2**20  # samples that may collect before the meter's thread gets them
MAX_PENDING_LOGITS = 2**24  # and their logits, of which many classes make many


@dataclass(frozen=True)
class Totals:
    """What is counted over all samples, whichever labels they have. It adds up with `+`."""

    rows: int = 0
    weight: float = 0
    # For each column of a user's model: its weighted sum, and the weight of the samples in it.
    own: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, scored: Scored, columns: Mapping[str, np.ndarray]) -> "Totals":
        """`columns` are [samples]. A sample whose value is NaN is left out of that one."""
        own = {}
        for name, values in columns.items():
            counts = ~np.isnan(values)
            own[name] = np.array([scored.total(np.where(counts, values, 0)), scored.total(counts)])
        return cls(len(scored.labels), scored.weight, own)

    def __add__(self, other: "Totals") -> "Totals":
        added = {name: sums + self.own.get(name, 0) for name, sums in other.own.items()}
        return Totals(self.rows + other.rows, self.weight + other.weight, self.own | added)

    def own_means(self, *, of_loss: bool) -> dict[str, float | None]:
        """Return the means of the model's own metrics, or else of its loss and that one's terms."""
        return {
            name: float(total / weight) if weight and np.isfinite(total) else None
            for name, (total, weight) in self.own.items()
            if (name.partition("/")[0] == LOSS) == of_loss
        }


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
    samples: Totals = field(default_factory=Totals)

    @classmethod
    def of_retrieval(
        cls, step: int, seconds: float, state: RetrievalMetricState, ids: IdCounts | None = None
    ) -> "Report":
        """Return the report of an evaluation that ranked items, which no `Meter` has seen."""
        return cls(
            step=step,
            seconds=seconds,
            metric_states=[state],
            diverged_at=None if state.is_finite else step,
            step_losses=None,
            memory=MemoryUsage(resident=0),
            tiers=Counter(),
            times=[],
            ids=ids or IdCounts(),
            samples=Totals(state.rows, state.weight),
        )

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
            samples=self.samples + other.samples,
        )

    @property
    def totals(self) -> MetricState:
        """The first label's metric state."""
        return self.metric_states[0]

    @property
    def watched_loss(self) -> float | None:
        """The first label's mean loss, on the scale of a binary label's log loss."""
        return self.totals.watched_loss / self.totals.weight if self.totals.weight else None

    def metrics(self, labels: Sequence[str]) -> dict[str, Any]:
        """Return the first label's metrics and the model's own, and several under `labels`."""
        each = [state.metrics() for state in self.metric_states]
        first = each[0] | self.samples.own_means(of_loss=False)
        return first | {"labels": dict(zip(labels, each, strict=True))} if each[1:] else first

    def evaluated(self, labels: Sequence[str]) -> dict[str, Any]:
        """Return `metrics`, with the share of unknown ids of each feature of a keyed table."""
        shares = self.ids.unknown_shares()
        return self.metrics(labels) | ({"unknown_share": shares} if shares else {})

    def loss(self, weights: Sequence[float]) -> float | None:
        """Return the mean loss: the model's own, or the labels' by these weights, or None."""
        if LOSS in self.samples.own:
            return self.samples.own_means(of_loss=True)[LOSS]
        total = self.samples.weight
        pairs = zip(weights, self.metric_states, strict=True)
        summed = sum(weight * state.loss for weight, state in pairs)
        # A Poisson loss overflows while its logits are still finite.
        return summed / total if total and np.isfinite(summed) else None


class Meter:
    """Collects one worker's finished batches, and reports on them when asked."""

    def __init__(
        self,
        task: Task,
        device: torch.device,
        *,
        training: bool,
        weighted: bool,
        own_columns: Sequence[str] = (),
    ) -> None:
        """Unless the data is `weighted`, every sample counts as 1, which is faster to measure.

        `own_columns` names what a user's model puts after its logits, as in `Objective`.
        """
        self._thread = ThreadPoolExecutor(1, "meter")
        self._task = task
        self._device = device
        self._training = training
        self._weighted = weighted
        self._own_columns = own_columns
        self._max_pending_rows = min(MAX_PENDING_ROWS, MAX_PENDING_LOGITS // task.outputs)
        self._since = time.perf_counter()
        self._pending: list[tuple[int, Scored]] = []  # each with its step
        self._pending_rows = 0
        self.tiers = Counter[str]()  # these two are since the last report
        self.ids = IdCounts()
        self._accumulating: Future[None] | None = None
        # These four belong to the meter's thread.
        self._metric_states = task.empty_states(training=training)
        self._samples = Totals()
        self._diverged_at: int | None = None
        self._step_losses: list[StepLosses] = []

    def add(self, step: int, batch: Batch, logits: Tensor) -> Scored:
        """Take a batch and its logits [batch, outputs], both on the host. Return its samples."""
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
        if self._pending_rows >= self._max_pending_rows:
            self._flush()
        return scored

    def measure(self, step: int, scored: Scored) -> Report:
        """Return a report on these samples alone, which are among those that `add` has returned."""
        scored, columns = self._separated(scored)
        return Report(
            step=step,
            seconds=0,
            metric_states=self._task.metric_states(scored, training=self._training),
            diverged_at=None,
            step_losses=None,
            memory=MemoryUsage(resident=0),
            tiers=Counter(),
            times=[],
            samples=Totals.of(scored, columns),
        )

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

    def _separated(self, scored: Scored) -> tuple[Scored, dict[str, np.ndarray]]:
        """Split a user's model's own columns off the logits."""
        logits, rest = np.hsplit(scored.logits, [self._task.outputs])
        columns = dict(zip(self._own_columns, rest.T, strict=False))  # scoring gives no loss
        return scored._replace(logits=logits), columns

    def _accumulate(self, pending: list[tuple[int, Scored]]) -> None:
        scored, columns = self._separated(joined([part for _, part in pending]))
        logits = scored.logits
        sizes = [len(part.logits) for _, part in pending]
        checked = np.column_stack([logits, columns[LOSS]]) if LOSS in columns else logits
        if self._diverged_at is None and not np.isfinite(checked).all():
            first = np.isfinite(checked).all(axis=1).argmin()
            self._diverged_at = pending[np.cumsum(sizes).searchsorted(first, "right")][0]
        self._samples += Totals.of(scored, columns)
        states = self._task.metric_states(scored, training=self._training)
        self._metric_states = list(map(operator.add, self._metric_states, states))
        if self._training:
            judge = None if LOSS in self._own_columns else self._task
            self._step_losses.append(StepLosses.of(scored, sizes, judge))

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
        samples = self._samples
        self._samples = Totals()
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
            samples=samples,
        )
