"""Shardline from Python: load a run, and score a table.

model = shardline.load("runs/movies")
scores = model.predict(table)
"""

from importlib.util import find_spec
from pathlib import Path


def _check_not_hidden(package: str) -> None:
    """Raise if a user's module would be imported in place of one of Shardline's packages.

    Python puts a script's folder first on its path, and `trainer.py` is a common name.
    """
    found = find_spec(package)
    ours = Path(__file__).parents[1] / package / "__init__.py"
    if found and found.origin and not ours.samefile(found.origin):
        raise ImportError(
            f"{found.origin} hides Shardline's own package {package!r}. Rename it, or start "
            "Python from another folder."
        )


_check_not_hidden("trainer")

from shardline.model import Model, load  # noqa: E402
from trainer.core.errors import UserError  # noqa: E402
from trainer.models.interface import Inputs, Shapes  # noqa: E402

__all__ = ["Inputs", "Model", "Shapes", "UserError", "load"]
