"""The progressive metrics: how well the model scored the latest rows, before it learnt from them.

A step's logits are those of the weights before its update. If no row comes twice, training's own
metrics therefore say how the model does on rows that it has never seen. But one report may have
only a few rows, so these are added up over a window.
"""

import operator
from collections import deque
from dataclasses import replace
from functools import reduce

from trainer.monitoring.meter import Report

BLOCK_ROWS = 25_000  # the window moves on by at least so many
BLOCKS = 4


class Progressive:
    """Adds up the latest reports: `BLOCKS` whole blocks of them, and the one that is filling."""

    def __init__(self) -> None:
        self._blocks = deque[Report](maxlen=BLOCKS)
        self._filling: Report | None = None

    def add(self, report: Report) -> Report:
        """Take a training report, and return the sum of the window's."""
        own = replace(report, step=0, step_losses=None, times=[])
        block = self._filling + own if self._filling else own
        if block.samples.rows < BLOCK_ROWS:
            self._filling = block
            return reduce(operator.add, [*self._blocks, block])
        self._filling = None
        self._blocks.append(block)
        return reduce(operator.add, self._blocks)
