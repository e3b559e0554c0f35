"""Builds a job's working directory: Shardline itself, the config and the user's model code."""

import ast
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import yaml

from trainer.config import Config
from trainer.core.errors import UserError
from trainer.io.paths import absolute
from trainer.models.config import OwnModelConfig

SHARDLINE_PACKAGES = ("launch", "actors", "trainer", "configs", "shardline")
CONFIG = "shardline-job.yaml"
MAX_BYTES = 100 * 2**20


def bundle(config: Config, included: Iterable[str], folder: Path) -> list[str]:
    """Fill the folder, and return the names of the user's files and folders that went into it.

    `included` has the paths given with `--include`.
    """
    user_paths = dict.fromkeys([*_model_code(config), *map(_included_path, included)])
    shardline_root = Path(__file__).parents[2]
    sources = [(shardline_root, Path(name)) for name in SHARDLINE_PACKAGES]
    sources += [(Path(), path) for path in user_paths]
    size = 0
    for base, path in sources:
        for file in _files(base / path):
            size += file.stat().st_size
            if size > MAX_BYTES:
                raise UserError(
                    f"With {path}, the job's files are over 100 MiB, the limit. Keep data where "
                    "the cluster can read it, outside the model's package."
                )
            target = folder / file.relative_to(base)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
    _write_config(config, folder / CONFIG)
    return list(map(str, user_paths))


def _write_config(config: Config, path: Path) -> None:
    """Write the config for the job, which runs in another folder and on its own cluster."""
    tree = config.with_inputs(absolute).model_dump(mode="json")
    tree["cluster"]["address"] = None
    path.write_text(yaml.safe_dump(tree, sort_keys=False))


def _model_code(config: Config) -> list[Path]:
    """Return the package of the user's own model, and each local one that it imports in turn.

    The imports are found by parsing, so none of that code is run.
    """
    if not isinstance(config.model, OwnModelConfig):
        return []
    modules = [config.model.name.partition(":")[0]]
    found: list[Path] = []
    while modules:
        package = modules.pop().partition(".")[0]
        path = _local_code(package)
        if not path or path in found or package in SHARDLINE_PACKAGES:
            continue
        found.append(path)
        for file in _files(path):
            if file.suffix == ".py":
                modules += _imports(file)
    return found


def _local_code(name: str) -> Path | None:
    """Return the module or package of that name in the working directory, if there is one."""
    if not name:
        return None
    return next((path for path in (Path(f"{name}.py"), Path(name)) if _has_code(path)), None)


def _has_code(path: Path) -> bool:
    return any(file.suffix == ".py" for file in _files(path))


def _imports(file: Path) -> Iterator[str]:
    """Yield the modules that a file imports by their absolute names."""
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError) as error:
        raise UserError(f"model.name: {file} is not valid Python: {error}.") from None
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def _included_path(name: str) -> Path:
    """Check a path given with `--include`, and make it relative to the working directory."""
    path = Path(name).absolute()
    if not path.exists() or ".." in path.parts or Path.cwd() not in path.parents:
        raise UserError(f"--include: {name} is no file or folder within the working directory.")
    path = path.relative_to(Path.cwd())
    if path.parts[0] in SHARDLINE_PACKAGES:
        raise UserError(f"--include: the name {path.parts[0]!r} is taken by Shardline. Rename it.")
    return path


def _files(path: Path) -> Iterator[Path]:
    """Yield a file, or all files below a folder. Hidden ones may hold credentials, and stay."""
    if path.is_file():
        yield path
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            if not child.name.startswith(".") and child.name != "__pycache__":
                yield from _files(child)
