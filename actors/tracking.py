"""The run's one W&B run."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from actors.run_folder import RunFolder
from actors.terminal import Terminal
from trainer.config import Config
from trainer.data.files import absolute
from trainer.errors import UserError

Log = Callable[[dict[str, Any]], None]


@contextmanager
def track(config: Config, folder: RunFolder, terminal: Terminal) -> Iterator[Log]:
    """Yield a function that sends W&B a line of metrics."""
    mode = config.wandb.mode or os.environ.get("WANDB_MODE") or "online"
    if mode == "disabled":
        yield lambda line: None
        return
    # An offline run must not call out, even to report an error. W&B reads these as it is imported.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    import wandb

    try:
        online = mode == "online" and wandb.login(prompt=False, verify=False)
        run = wandb.init(
            project=config.wandb.project,
            entity=config.wandb.entity,
            name=config.wandb.name,
            id=folder.wandb_id(),
            resume="allow" if online else None,
            allow_val_change=True,  # a resumed run may have more epochs, or other workers
            dir=absolute(str(config.local_dir)),
            config=config.model_dump(mode="json"),
            mode="online" if online else "offline",
            settings=wandb.Settings(console="off"),
        )
    except wandb.Error as error:
        raise UserError(f"wandb: {error}\nMend that, or set wandb.mode=offline.") from None
    no_key = ", as there is no key" if mode == "online" else ""
    terminal.say(f"W&B: {run.url}" if online else f"W&B: offline{no_key}")
    # W&B's own step cannot take two lines for one step, nor go back.
    run.define_metric("*", step_metric="step")
    exit_code = 1
    try:
        yield run.log
        exit_code = 0
    finally:
        run.finish(exit_code)  # as a context manager, the run would print a traceback
        wandb.teardown()
