"""The driver's part of a checkpoint: its folder, its manifest, and removing older ones."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from trainer.checkpoint.manifest import MANIFEST, Chunk, Manifest, Table
from trainer.config import Config
from trainer.data.scaling import Scaling
from trainer.errors import RunError


def committed(root: Path) -> list[Path]:
    """List the whole checkpoints under `root`, oldest first."""
    return sorted(manifest.parent for manifest in root.glob(f"step-*/{MANIFEST}"))


def save_checkpoint(
    root: Path,
    config: Config,
    scaling: Scaling | None,
    step: int,
    samples: int,
    write: Callable[[Path], list[Chunk]],
) -> Path:
    """Have `write` fill a new folder, then commit it."""
    folder = root / f"step-{step:012}"
    try:
        if folder.exists():  # left by a save that was cut short
            shutil.rmtree(folder)
        folder.mkdir(parents=True)
        manifest = Manifest(
            step=step,
            samples=samples,
            seed=config.run.seed,
            tables={
                name: Table(rows=table.rows, dim=table.dim, init_scale=table.init_scale)
                for name, table in config.tables.items()
            },
            chunks=write(folder),
            scaling=scaling,
            config=config.model_dump(mode="json"),
        )
        _commit(folder, manifest)
    except (OSError, RunError) as error:
        shutil.rmtree(folder, ignore_errors=True)  # it may be what has filled the disk
        raise (cannot_save(folder, error) if isinstance(error, OSError) else error) from None

    for old in committed(root)[: -config.checkpoint.keep]:
        (old / MANIFEST).unlink()  # first, so that a half-removed one is not taken for whole
        shutil.rmtree(old)
    return folder


def cannot_save(folder: Path, error: Exception) -> RunError:
    return RunError(
        f"run.dir: cannot write the checkpoint {folder}: {error}. "
        "Free some space, or choose another disk. Earlier checkpoints are unharmed."
    )


def _commit(folder: Path, manifest: Manifest) -> None:
    partial = folder / f"{MANIFEST}.partial"
    with partial.open("w", encoding="utf-8") as file:
        file.write(manifest.model_dump_json(indent=2))
        file.flush()
        os.fsync(file.fileno())
    partial.replace(folder / MANIFEST)
