"""Carries what was measured on a checkpoint's labels over to the run that starts from it."""

from trainer.checkpoint.catalog import find_catalog
from trainer.checkpoint.warm_start.changes import ConfigChanges
from trainer.config import Config
from trainer.core.sections.tasks import TaskConfig
from trainer.io.folder import Folder, failure


def resumed_tasks(config: Config, earlier: Config) -> dict[str, TaskConfig]:
    """Return the config's tasks, with the run's `earlier` values for the keys that are open."""
    saved = earlier.label_tasks
    return {
        label: task.model_copy(update=saved.get(label, task).model_dump(include={*task.unfitted}))
        for label, task in config.tasks.items()
    }


def warm_started_tasks(config: Config, fitted: dict[str, TaskConfig]) -> dict[str, TaskConfig]:
    """Return the tasks that were `fitted` to the new data, as `run.init_from` has them continue."""
    if fitted == config.tasks or not (saved := warm_start_config(config)):
        return fitted
    return ConfigChanges(saved, config.model_copy(update={"tasks": fitted})).tasks(config.tasks)


def warm_start_config(config: Config) -> Config | None:
    """Return the config of the checkpoint that `run.init_from` leads to, if there is one."""
    if not config.run.init_from:
        return None
    try:
        catalog = find_catalog(Folder(config.run.init_from), lambda _: None, "run.init_from")
    except OSError as error:
        raise failure("Cannot read the checkpoints", error) from None
    # With none that is intact, the run will say what is damaged.
    return Config.model_validate(catalog.result().config) if catalog.intact else None
