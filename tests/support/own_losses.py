"""Users' models with their own loss or metrics, and one on TorchRec's jagged tensors."""

import torch
import torch.nn.functional as F
from torch import nn


class Linear(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.head = nn.Linear(shapes.dense + shapes.pooled, shapes.outputs)

    def forward(self, inputs):
        return self.head(torch.cat([inputs.dense, inputs.pooled], dim=1))


class Auxiliary(Linear):
    """For the labels `stars` and `bought`. Its terms are by sample, a mean, and a penalty."""

    def __init__(self, shapes):
        super().__init__(shapes)
        self.decoder = nn.Linear(shapes.pooled, shapes.dense)

    def forward(self, inputs):
        return {"logits": super().forward(inputs), "decoded": self.decoder(inputs.pooled)}

    def loss(self, outputs, batch):
        errors = (outputs["decoded"] - batch.inputs.dense).square().sum(dim=1)
        return {
            "task": batch.task_loss,
            "stars": F.smooth_l1_loss(
                outputs["logits"][:, 0], batch.labels[:, 0], reduction="none"
            ),
            "decoding": 0.1 * (errors * batch.weights).sum() / batch.weights.sum(),
            "decay": 0.01 * self.head.weight.square().sum(),
        }

    def metrics(self, outputs, batch):
        stars, bought = outputs["logits"].unbind(dim=1)
        is_positive = batch.known[:, 1] & (batch.labels[:, 1] == 1)
        return {
            "error": (stars - batch.labels[:, 0]).abs(),
            "recall": torch.where(is_positive, bought > 0, torch.nan),
        }


class Uncalibrated(Linear):
    """Its logits are far from log odds, as those of a ranking loss may be."""

    def forward(self, inputs):
        return super().forward(inputs) + 300

    def loss(self, outputs, batch):
        errors = (outputs - 300 - batch.labels).square().sum(dim=1)
        return 0.1 * (errors * batch.mask).sum() / batch.mask.sum()


class Mistaken(Linear):
    def __init__(self, shapes, mistake):
        super().__init__(shapes)
        self.mistake = mistake

    def loss(self, outputs, batch):
        losses = {
            "shape": outputs - batch.labels[:, 0],
            "float": 1.0,
            "detached": batch.task_loss.detach(),
            "empty": batch.task_loss.sum() / batch.known.sum(),
        }
        return losses.get(self.mistake, batch.task_loss)

    def metrics(self, outputs, batch):
        return {"auc" if self.mistake == "name" else "mine": outputs}


class Jagged(Linear):
    """Adds the sum of each history, by TorchRec's own padding or else by Shardline's."""

    def __init__(self, shapes, torchrec: bool):
        super().__init__(shapes)
        self.length, dim = shapes.features["history"]
        self.history = nn.Linear(self.length * dim, shapes.outputs)
        self.torchrec = torchrec

    def forward(self, inputs):
        padded = inputs.features["history"]
        if self.torchrec:
            padded = inputs.jagged_tensors["history"].to_padded_dense(self.length)
        return super().forward(inputs) + self.history(padded.flatten(1))
