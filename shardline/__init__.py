"""Shardline from Python: train a model, load it, and score a table.

run = shardline.train("movies.yaml", {"optimizer.sparse.lr": 0.1})
scores = run.load().predict(table)
"""

from typing import TYPE_CHECKING, Any

from shardline.packages import check_not_hidden

check_not_hidden("trainer")

from shardline.driver_process import shutdown  # noqa: E402
from shardline.loading import load  # noqa: E402
from shardline.training import Run, train  # noqa: E402
from trainer.core.errors import DivergedError, RunError, UserError  # noqa: E402
from trainer.models.interface import Inputs, Shapes, Targets  # noqa: E402
from trainer.serving.export import Export  # noqa: E402

if TYPE_CHECKING:
    from shardline.model import Model

__all__ = [
    "DivergedError",
    "Export",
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


def __getattr__(name: str) -> Any:
    """Import `Model` only when it is asked for, as it needs FBGEMM and an `Export` does not."""
    if name != "Model":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from shardline.model import Model

    return Model
