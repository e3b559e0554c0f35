"""Retrieval models as a user would write them."""

import torch
from torch import nn


class Towers(nn.Module):
    def __init__(self, shapes, width: int = 8):
        super().__init__()
        self.query = nn.Linear(shapes.query.dense + shapes.query.pooled, width)
        self.item = nn.Linear(shapes.item.dense + shapes.item.pooled, width)

    def query_tower(self, inputs):
        history = inputs.features["history"].sum(dim=1)
        return self.query(torch.cat([inputs.dense, inputs.pooled], dim=1)) + history

    def item_tower(self, inputs):
        return self.item(torch.cat([inputs.dense, inputs.pooled], dim=1))


class Markov(nn.Module):
    """Predicts each item from the one before it."""

    def __init__(self, shapes):
        super().__init__()
        self.history = shapes.history
        self.step = nn.Linear(shapes.item.pooled, shapes.item.pooled)

    def query_tower(self, inputs):
        history = inputs.jagged[self.history]
        before = history.values.roll(1, 0) * (history.places().positions > 0)[:, None]
        return self.step(history.last(history.values)), self.step(before)

    def item_tower(self, inputs):
        return inputs.pooled


class Unequal(Towers):
    def item_tower(self, inputs):
        return super().item_tower(inputs)[:, 1:]


class Halved(Towers):
    item_tower = None
