"""Makes a run's `Task` from its config, or from an export's spec."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from trainer.core.sections.tasks import DEFAULT_POWER, TaskConfig
from trainer.tasks.binary import BinaryHead
from trainer.tasks.head import Head
from trainer.tasks.multiclass import MulticlassHead
from trainer.tasks.regression import RegressionHead
from trainer.tasks.retrieval.head import RetrievalHead
from trainer.tasks.task import Task


class LabelConfig(Protocol):
    """What a task is made from, of a run's config."""

    @property
    def label_tasks(self) -> dict[str, TaskConfig]: ...

    @property
    def loss_weights(self) -> list[float]: ...


def build_task(config: LabelConfig) -> Task:
    """The config must have been completed from the data, as that of a checkpoint is."""
    tasks = config.label_tasks
    return Task(
        labels=tuple(tasks),
        heads=tuple(map(_head, tasks.values())),
        loss_weights=tuple(config.loss_weights),
        optional=tuple(label for label, task in tasks.items() if task.missing == "skip"),
    )


def exported_task(labels: Sequence[str], entries: Sequence[Mapping[str, Any]] | None) -> Task:
    """Return a task that scores as the one did whose `export_spec` has these `tasks`."""
    heads = [BinaryHead()] * len(labels) if entries is None else map(_exported_head, entries)
    by_label = dict(zip(labels, heads, strict=True))
    return Task(tuple(by_label), tuple(by_label.values()), (1,) * len(labels))


def _exported_head(entry: Mapping[str, Any]) -> Head:
    match entry:
        case {"kind": "retrieval"}:
            return RetrievalHead()
        case {"kind": "multiclass", "classes": classes}:
            return MulticlassHead(tuple(map(str, classes)))
        case {"kind": "binary", "offset": offset}:
            return BinaryHead(offset=float(offset))
        case {"kind": "regression", "link": "identity", "offset": offset, "scale": scale}:
            return RegressionHead(float(offset), float(scale))
        case {"kind": "regression", "link": "log", "offset": offset, "scale": scale}:
            return RegressionHead(math.exp(offset), scale * math.exp(offset), power=1)
    raise ValueError(f"{entry!r:.200} is no task")


def _head(task: TaskConfig) -> Head:
    assert not task.unfitted, task
    if task.kind == "retrieval":
        return RetrievalHead()
    if task.kind == "multiclass":
        return MulticlassHead(tuple(task.classes))
    if task.kind == "binary":
        return BinaryHead(task.soft, math.log(task.negative_rate or 1), tuple(task.ndcg_at))
    assert task.center is not None and task.scale
    return RegressionHead(
        center=task.center,
        scale=task.scale,
        delta=(task.delta or task.scale) if task.loss == "huber" else None,
        power={"poisson": 1, "tweedie": task.power or DEFAULT_POWER}.get(task.loss),
        cutoffs=tuple(task.ndcg_at),
    )
