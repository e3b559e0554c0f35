"""`load`, which opens a run, a checkpoint or an export. An export needs no training code."""

import os
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Literal

import torch

from trainer.core.errors import UserError
from trainer.core.schema import Tier
from trainer.inference.options import Options
from trainer.io.paths import absolute
from trainer.serving.export import Export
from trainer.serving.spec import is_export

if TYPE_CHECKING:
    from shardline.model import Model

_EXPORT_OPTIONS = ("device", "precision")


def load(
    run: str | os.PathLike[str],
    *,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    gpus: float = 1,
    batch_size: int | None = None,
    precision: Literal["fp32", "bf16"] | None = None,
    compile: bool = False,
    storage: Mapping[str, Tier] | None = None,
    storage_dir: str | os.PathLike[str] | None = None,
    host_gb: float | None = None,
    verify: bool = False,
) -> "Model | Export":
    """Load a run's model, one checkpoint, or an export.

    The options are those of `shardline predict`. An export takes only `device` and `precision`.
    `verify` checks all of its tables against their checksums, as a checkpoint's always are.
    """
    options = Options.checked(
        str,
        device=device,
        gpus=gpus,
        batch_size=batch_size,
        precision=precision,
        compile=compile,
        storage=storage,
        storage_dir=storage_dir and absolute(os.fspath(storage_dir)),
        host_gb=host_gb,
    )
    location = absolute(os.fspath(run).removeprefix("file://"))
    _rebuild_thread_pool()
    loaded: Model | Export
    if is_export(location):
        loaded = _load_export(location, options, verify)
    else:
        from shardline.model import load_checkpoint  # it imports FBGEMM

        loaded = load_checkpoint(location, options)
    _LOADED.add(loaded)
    return loaded


def _load_export(location: str, options: Options, verify: bool) -> Export:
    for name in options.model_dump(exclude_defaults=True):
        if name not in _EXPORT_OPTIONS:
            raise UserError(f"{name} is an option for a checkpoint, and {location} is an export.")
    device = "cuda" if options.uses_gpu(torch.cuda.device_count()) else "cpu"
    return Export.open(location, device, precision=options.precision, verify=verify)


def _rebuild_thread_pool() -> None:
    """Have torch rebuild its thread pool now, in case this process is a fork.

    It would do so at a new thread's first call, which may fail if two threads start at once.
    """
    with ThreadPoolExecutor(1) as new_thread:
        new_thread.submit(torch.get_num_threads).result()


def _after_fork() -> None:
    """Keep OpenMP from waiting forever for threads that a child does not have."""
    if _LOADED:
        torch.set_num_threads(1)  # this rebuilds the pool too


_LOADED = weakref.WeakSet[Any]()
os.register_at_fork(after_in_child=_after_fork)
