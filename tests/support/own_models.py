"""Models as users might write them, well or badly."""

from __future__ import annotations

import os
import random
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import nn

if TYPE_CHECKING:
    from numbers import Real


class Linear(nn.Module):
    def __init__(self, shapes, outputs: int = 1):
        super().__init__()
        self.head = nn.Linear(shapes.pooled, outputs)

    def forward(self, inputs):
        return self.head(inputs.pooled)


class Untidy(Linear):
    """It ignores its sequences, and has weights that are frozen, unused or tied."""

    def __init__(self, shapes):
        super().__init__(shapes)
        self.unused, self.tied = nn.Linear(2, 2), self.head
        self.frozen = nn.Parameter(torch.rand(shapes.pooled), requires_grad=False)

    def forward(self, inputs):
        return self.tied(inputs.pooled * self.frozen).squeeze(1)


class Normalised(Linear):
    def __init__(self, shapes):
        super().__init__(shapes)
        self.norm, self.dropout = nn.BatchNorm1d(shapes.pooled), nn.Dropout(0.2)

    def forward(self, inputs):
        return self.head(self.dropout(self.norm(inputs.pooled)))


class Branching(Linear):
    def forward(self, inputs):
        return self.head(inputs.pooled if inputs.dense.sum() > 0 else 2 * inputs.pooled)


class Waiting(Linear):
    """It compiles, but the host has to learn a count."""

    def forward(self, inputs):
        return self.head(inputs.pooled) + 0 * inputs.dense[inputs.dense > 0].sum()


class Counting(Linear):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return self.head(inputs.pooled) + 0 * self.calls


class Options(Linear):
    def __init__(self, shapes, widths: list[int], code: str = "", name_of="", rate=1, **others):
        super().__init__(shapes)
        self.given = widths, code, name_of, rate, others


class Annotated(Linear):
    def __init__(
        self,
        shapes,
        a: dict[str, Any] | None,
        b: int | str,
        c: tuple,
        d: Literal[1, 2],
        e: Real,
        f: list[str],
    ):
        super().__init__(shapes)
        self.given = a, b, c, d, e, f


class Recurrent(nn.Module):
    """Its weights are lazy, drawn by numpy, sparse in their gradient, or moved at every call."""

    def __init__(self, shapes):
        super().__init__()
        self.gru, self.head = nn.GRU(10, 4, batch_first=True), nn.LazyLinear(1)
        self.by_length = nn.Embedding(5, 1, sparse=True)
        self.scale = nn.Parameter(torch.tensor(np.random.rand() + random.random()))

    def forward(self, inputs):
        self.gru.flatten_parameters()
        self.scale.data = self.scale.data.clamp(max=9)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            last = self.gru(inputs.features["history"])[1][0]
        logits = self.head(torch.cat([last, inputs.pooled], dim=1))
        return self.scale * logits + self.by_length(inputs.lengths["history"])


class Unseeded(Linear):
    def __init__(self, shapes):
        super().__init__(shapes)
        self.head.bias.data.fill_(np.random.default_rng().random())


class Averaging(Linear):
    def __init__(self, shapes):
        super().__init__(shapes)
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, inputs):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1
        return self.head(inputs.pooled) + self.mean


class Dividing(Linear):
    def forward(self, inputs):
        return self.head(inputs.pooled) / inputs.lengths["history"][:, None]


class PairedInEvaluation(Linear):
    def forward(self, inputs):
        return self.head(inputs.pooled) if self.training else (self.head(inputs.pooled), 0)


class Transposed(Linear):
    def forward(self, inputs):
        return self.head(inputs.pooled).T


class Paired(Linear):
    def forward(self, inputs):
        return self.head(inputs.pooled), 0


class Detached(Linear):
    def forward(self, inputs):
        return self.head(inputs.pooled).detach()


class Mistyped(Linear):
    def forward(self, inputs):
        return self.head(inputs.features["histroy"])


class Double(Linear):
    def __init__(self, shapes):
        super().__init__(shapes)
        self.scale = nn.Parameter(torch.ones(1, dtype=torch.float64))


class Shapeless(nn.Module):
    def __init__(self):
        super().__init__()


class Sized(Linear):
    """`len` makes the batch size a constant of any traced graph."""

    def forward(self, inputs):
        return self.head(inputs.pooled).view(len(inputs.pooled))


class Squeezed(Linear):
    def forward(self, inputs):
        return self.head(inputs.pooled).squeeze()


class Masked(Linear):
    def __init__(self, shapes):
        super().__init__(shapes)
        self.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))


class Deadly(Linear):
    """A negative dense value kills its process, once for each `*.trap` file in a folder.

    It first waits for the file `spring` there.
    """

    def __init__(self, shapes, folder: str):
        super().__init__(shapes)
        self.folder = Path(folder)

    def forward(self, inputs):
        if (traps := list(self.folder.glob("*.trap"))) and (inputs.dense < 0).any():
            while not (self.folder / "spring").exists():
                time.sleep(0.05)
            traps[0].unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return self.head(inputs.pooled)
