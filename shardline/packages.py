"""Guards against a user's module that has the name of one of Shardline's packages.

This is imported before any of them.
"""

from importlib.util import find_spec
from pathlib import Path


def check_not_hidden(package: str) -> None:
    """Raise if a user's module would be imported in place of the package.

    Python puts a script's folder first on its path, and `trainer.py` is a common name.
    """
    found = find_spec(package)
    ours = Path(__file__).parents[1] / package / "__init__.py"
    if found and found.origin and not ours.samefile(found.origin):
        raise ImportError(
            f"{found.origin} hides Shardline's own package {package!r}. Rename it, or start "
            "Python from another folder."
        )
