"""Shardline from Python: train a model, load it, and score a table.

run = shardline.train("movies.yaml", {"optimizer.sparse.lr": 0.1})
scores = run.load().predict(table)
"""

from shardline.packages import check_not_hidden

check_not_hidden("trainer")

from shardline.driver_process import shutdown  # noqa: E402
from shardline.model import Model, load  # noqa: E402
from shardline.training import Run, train  # noqa: E402
from trainer.core.errors import DivergedError, RunError, UserError  # noqa: E402
from trainer.models.interface import Inputs, Shapes, Targets  # noqa: E402

__all__ = [
    "DivergedError",
    "Inputs",
    "Model",
    "Run",
    "RunError",
    "Shapes",
    "Targets",
    "UserError",
    "load",
    "shutdown",
    "train",
]
