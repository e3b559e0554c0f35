"""Clicks with a label of every kind, and the plain model's losses and scores for them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch.nn.functional as F

from tests.support.plain import Plain
from tests.support.samples import click_tree, clicks, found, merged
from trainer.config import Config
from trainer.tasks.build import build_task
from trainer.training.dense import Dense

TASKS = {
    "minutes": {"kind": "regression", "loss": "huber", "delta": 900, "missing": "skip"},
    "label": {"negative_rate": 0.25},
    "bought": {"missing": "skip"},
    "share": {"soft": True},
    "stars": {"kind": "regression"},
    "views": {"kind": "regression", "loss": "poisson"},
    "spend": {"kind": "regression", "loss": "tweedie", "power": 1.3},
    "reaction": {"kind": "multiclass", "missing": "skip"},
    "level": {"kind": "multiclass"},
}
WEIGHTS = {"bought": 2, "spend": 0.5, "reaction": 0.7}


def outcomes(rows, seed=0):
    """Each label follows the item, and some the price."""
    table = clicks(rows, seed)
    rng = np.random.default_rng(seed + 100)
    item = np.array([int(name[5:]) for name in table["item"].to_pylist()])
    price = table["price"].fill_null(50).to_numpy() / 100
    kind = np.where(rng.random(rows) < 0.8, item % 3, rng.integers(3, size=rows))
    labels = {
        "minutes": pa.array(
            2000 * (1 + item % 2) + 500 * rng.random(rows), mask=rng.random(rows) < 0.2
        ),
        "bought": pa.array(rng.random(rows) < price, mask=table["label"].to_numpy() == 0),
        "share": (item % 2 + rng.random(rows)) / 2,
        "stars": 1 + item % 3 + rng.integers(3, size=rows),
        "views": rng.poisson(1 + 9 * (item % 2)),
        "spend": (rng.random(rows) < 0.1 + 0.4 * (item % 2)) * rng.gamma(2, 40, rows),
        "reaction": pa.array(np.array(["wow", "none", "like"])[kind], mask=rng.random(rows) < 0.1),
        "level": np.array([10, -1, 2])[kind],
    }
    for name, column in labels.items():
        table = table.append_column(name, pa.array(column))
    return table


def task_tree(folder, labels=tuple(TASKS), rows=400, **changes):
    for seed, (split, count) in enumerate({"train": rows, "valid": 150}.items()):
        if not (folder / f"{split}.parquet").exists():
            pq.write_table(outcomes(count, seed), folder / f"{split}.parquet")
    data = {
        "valid": str(folder / "valid.parquet"),
        "label": list(labels),
        "label_weights": {name: WEIGHTS[name] for name in labels if name in WEIGHTS},
    }
    tasks = {name: TASKS[name] for name in labels if name in TASKS}
    return click_tree(folder / "train.parquet", **merged({"data": data, "tasks": tasks}, changes))


def task_config(*arguments, **changes):
    """The config as a run completes it from the data."""
    config = Config.model_validate(task_tree(*arguments, **changes))
    return config.model_copy(update={"tasks": found(config, lambda _: None).spec.tasks})


def dense_of(config, comm):
    return Dense(config, build_task(config), comm, config.optimizer.dense.rates(0, 1))


class PlainTasks(Plain):
    """The oracle for any tasks, by torch's own losses on the rows that have each label."""

    def loss(self, dense, bags, labels, sample_weights):
        total = 0
        heads = zip(self._heads(self.logits(dense, bags)), self.config.loss_weights, strict=True)
        for ((task, logits), weight), label in zip(heads, labels.T, strict=True):
            has = ~label.isnan()
            total += weight * sample_weights[has] @ _losses(task, logits[has], label[has])
        return total

    def predictions(self, split):
        """Return each label's values or probabilities: [rows], or [rows, classes]."""
        logits, labels = self.score(split)
        each = []
        for task, own in self._heads(logits.view(len(labels), -1).double()):
            if task.kind == "multiclass":
                each.append(own.softmax(dim=1))
            elif task.kind == "binary":
                sampled, rate = own.sigmoid(), task.negative_rate or 1
                each.append(sampled / (sampled + (1 - sampled) / rate))
            else:
                each.append(_mean(task, own))
        return {name: x.numpy() for name, x in zip(self.config.data.label, each, strict=True)}

    def _heads(self, logits):
        tasks = self.config.label_tasks.values()
        parts = logits.split([len(task.classes) or 1 for task in tasks], dim=1)
        return zip(tasks, (part.squeeze(1) for part in parts), strict=True)


def _mean(task, outputs):
    if task.has_log_link:
        return task.center * (outputs * min(task.scale / task.center, 1)).exp()
    return task.center + task.scale * outputs


def _losses(task, logits, labels):
    if task.kind == "binary":
        return F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    if task.kind == "multiclass":
        return F.cross_entropy(logits, labels.long(), reduction="none")
    means = _mean(task, logits)
    if task.loss == "squared":
        return F.mse_loss(means, labels, reduction="none") / 2 / task.scale**2
    if task.loss == "huber":
        delta = task.delta or task.scale
        return F.huber_loss(means, labels, reduction="none", delta=delta) / task.scale**2
    # Negative log likelihoods, which lack the deviances' constants.
    unit = min(task.scale / task.center, 1) ** 2
    means, labels, power = means / task.center, labels / task.center, task.power or 1.5
    if task.loss == "poisson":
        return F.poisson_nll_loss(means, labels, log_input=False, eps=0, reduction="none") / unit
    return (means ** (2 - power) / (2 - power) - labels * means ** (1 - power) / (1 - power)) / unit
