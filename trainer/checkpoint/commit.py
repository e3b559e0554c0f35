"""The driver's part of a checkpoint: its folder, its manifest, and removing older ones."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from trainer.checkpoint.manifest import MANIFEST, Chunk, Manifest, Table
from trainer.config import Config
from trainer.data.scaling import Scaling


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
    partial = folder / f"{MANIFEST}.partial"
    with partial.open("w", encoding="utf-8") as file:
        file.write(manifest.model_dump_json(indent=2))
        file.flush()
        os.fsync(file.fileno())
    partial.replace(folder / MANIFEST)

    for old in committed(root)[: -config.checkpoint.keep]:
        (old / MANIFEST).unlink()  # first, so that a half-removed one is not taken for whole
        shutil.rmtree(old)
    return folder
