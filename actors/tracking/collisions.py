"""Refuses a `run.dir` in which the run would replace or remove someone else's files.

`RunFolder` calls this before it takes the lock, so a refused folder is left untouched.
"""

from actors.tracking.run_cache import RunCache
from trainer.checkpoint.catalog import is_checkpoint
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.io.folder import Folder
from trainer.io.run_files import (
    CACHE,
    CHECKPOINT_MANIFEST,
    CHECKPOINTS,
    CONFIG,
    GENERATED,
    LOCK,
    METRICS,
    PLAN,
    SUMMARY,
    TRACE,
    WANDB_ID,
)
from trainer.outputs.ownership import GENERATED_FILES, is_own, is_run

MAX_SHOWN = 10
# W&B's client removes this file when any run ends. Only `resume="auto"` writes it, which Shardline
# does not use, so it always belongs to someone else's run.
WANDB_RESUME = "wandb/wandb-resume.json"


def check_folder(folder: Folder, config: Config, uses_wandb: bool) -> None:
    """Raise unless the folder is a run's, or a new run would collide with nothing in it."""
    _refuse_if_within_a_run(folder)
    taken = [] if is_run(folder) else _colliding_names(folder, config, uses_wandb)
    if uses_wandb and not folder.is_remote and folder.has(WANDB_RESUME):
        taken.append(WANDB_RESUME)
    if taken:
        listed = ", ".join(taken[:MAX_SHOWN]) + ", ..." * (len(taken) > MAX_SHOWN)
        raise UserError(
            f"run.dir: a run in {folder} would replace files that are not its own: {listed}. "
            f"Choose a new folder, such as run.dir={folder.path('runs/first')}, or move them away."
        )


def generated_files(config: Config) -> list[str]:
    """Return the names under which this config's data is generated."""
    wanted = config.data.generate
    if not wanted:
        return []
    return [name for split, name in GENERATED_FILES.items() if getattr(wanted, f"{split}_rows")]


def _colliding_names(folder: Folder, config: Config, uses_wandb: bool) -> list[str]:
    """Return what the folder holds under the names that a new run would write."""
    results = [CONFIG, PLAN, SUMMARY]
    if config.train.profile:
        results.append(TRACE)
    taken = [name for name in results if folder.is_taken(name)]

    # An attempt that ended before its first step may have left these.
    early = [LOCK, METRICS, *generated_files(config)]
    if uses_wandb:
        early.append(WANDB_ID)
    taken += [name for name in early if folder.is_taken(name) and not _is_left_over(folder, name)]

    subfolders = [CHECKPOINTS, GENERATED] if config.data.generate else [CHECKPOINTS]
    taken += filter(folder.has, subfolders)
    if not folder.has(CHECKPOINTS):
        names = filter(CHECKPOINT_MANIFEST.fullmatch, (folder / CHECKPOINTS).sizes())
        taken += (f"{CHECKPOINTS}/{name}" for name in names)
    if not config.data.cache_dir:
        taken += (f"{CACHE}/{name}" for name in RunCache(folder / CACHE).foreign())
    return sorted(taken)


def _is_left_over(folder: Folder, name: str) -> bool:
    """Return whether the file is as an attempt that never trained would have left it."""
    if not is_own(folder, name):
        return False
    if name == METRICS:
        return not folder.read(name)
    if name == LOCK and folder.is_remote:  # a lease is never empty
        return bool(folder.read(name))
    return True


def _refuse_if_within_a_run(folder: Folder) -> None:
    """Refuse a checkpoint as `run.dir`: the user means to resume, but would start a new run."""
    checkpoints = folder.parent if is_checkpoint(folder) else folder
    if checkpoints.name == CHECKPOINTS and is_run(checkpoints.parent):
        raise UserError(
            f"run.dir: {folder} is part of a run. To resume that, name {checkpoints.parent}. To "
            "start a new run from one checkpoint, name it in run.init_from."
        )
