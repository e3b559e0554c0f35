"""A job's working directory: Shardline itself, the config and the user's model code."""

import ast
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import yaml

from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data.config import SPLITS
from trainer.io.paths import absolute
from trainer.models.config import OwnModelConfig

OURS = ("launch", "actors", "trainer", "configs", "shardline")
CONFIG = "shardline-job.yaml"
MAX_BYTES = 100 * 2**20


def bundle(config: Config, included: Iterable[str], folder: Path) -> list[str]:
    """Fill the folder, and return the names of what it has of the user's."""
    theirs = dict.fromkeys([*_model_code(config), *map(_inside_here, included)])
    root = Path(__file__).parents[2]
    size = 0
    for base, path in (*((root, Path(name)) for name in OURS), *((Path(), x) for x in theirs)):
        for file in _files(base / path):
            if (size := size + file.stat().st_size) > MAX_BYTES:
                raise UserError(
                    f"With {path}, the job's files are over 100 MiB, the limit. Keep data where "
                    "the cluster can read it, outside the model's package."
                )
            (target := folder / file.relative_to(base)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)

    tree = config.model_dump(mode="json")
    tree["data"] |= {split: list(map(absolute, tree["data"][split])) for split in SPLITS}
    tree["cluster"]["address"] = None  # the job's own cluster
    (folder / CONFIG).write_text(yaml.safe_dump(tree, sort_keys=False))
    return list(map(str, theirs))


def _model_code(config: Config) -> list[Path]:
    """Return the model's package, and each one here that it imports. None of it is run."""
    is_own = isinstance(config.model, OwnModelConfig)
    waiting = [config.model.name.partition(":")[0]] * is_own
    found = list[Path]()
    while waiting:
        name = waiting.pop().partition(".")[0]
        path = next((x for x in (Path(f"{name}.py"), Path(name)) if name and _has_code(x)), None)
        if path and path not in found and name not in OURS:
            found.append(path)
            waiting += [n for file in _files(path) if file.suffix == ".py" for n in _imports(file)]
    return found


def _has_code(path: Path) -> bool:
    return any(file.suffix == ".py" for file in _files(path))


def _imports(file: Path) -> Iterator[str]:
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError) as error:
        raise UserError(f"model.name: {file} is not valid Python: {error}.") from None
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def _inside_here(name: str) -> Path:
    path = Path(name).absolute()
    if not path.exists() or ".." in path.parts or Path.cwd() not in path.parents:
        raise UserError(f"--include: {name} is no file or folder within the working directory.")
    if (path := path.relative_to(Path.cwd())).parts[0] in OURS:
        raise UserError(f"--include: the name {path.parts[0]!r} is taken by Shardline. Rename it.")
    return path


def _files(path: Path) -> Iterator[Path]:
    """Hidden files stay behind, as they may hold credentials."""
    if path.is_file():
        yield path
    for child in sorted(path.iterdir()) if path.is_dir() else ():
        if not child.name.startswith(".") and child.name != "__pycache__":
            yield from _files(child)
