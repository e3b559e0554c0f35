"""Refuses a run's folder in which the run would replace or remove someone else's files."""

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
# W&B's client removes this as any run ends. It is written for `resume="auto"`, which ours are not.
WANDB_RESUME = "wandb/wandb-resume.json"


def check_folder(folder: Folder, config: Config, uses_wandb: bool) -> None:
    """Raise unless the folder is a run's, or has room for a new one. This only reads."""
    _refuse_if_within_a_run(folder)
    taken = [] if is_run(folder) else _in_the_way_of_a_new_run(folder, config, uses_wandb)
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
    files = GENERATED_FILES.items()
    return [name for split, name in files if wanted and getattr(wanted, f"{split}_rows")]


def _in_the_way_of_a_new_run(folder: Folder, config: Config, uses_wandb: bool) -> list[str]:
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
    if not is_own(folder, name):
        return False
    if name == METRICS:
        return not folder.read(name)
    if name == LOCK and folder.is_remote:  # a lease is never empty
        return bool(folder.read(name))
    return True


def _refuse_if_within_a_run(folder: Folder) -> None:
    """That is meant as a resume, and would start a new run."""
    checkpoints = folder.parent if is_checkpoint(folder) else folder
    if checkpoints.name == CHECKPOINTS and is_run(checkpoints.parent):
        raise UserError(
            f"run.dir: {folder} is part of a run. To resume that, name {checkpoints.parent}. To "
            "start a new run from one checkpoint, name it in run.init_from."
        )
