"""The `wandb` section of the config, and the checks of the names that W&B will be given."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BeforeValidator

from trainer.core.errors import UserError, suggest
from trainer.core.section import Section, Text, listed


class WandbConfig(Section):
    """Where a run is logged in Weights & Biases."""

    project: Text = "shardline"
    """The run's project in [W&B](../guides/monitoring.md#wb)."""
    entity: Text | None = None
    """If unset, your default one."""
    name: Text | None = None
    """If unset, W&B makes one up."""
    group: Text | None = None
    """Shows related runs together, such as those of one search. If unset, `WANDB_RUN_GROUP`."""
    tags: Annotated[list[Text], BeforeValidator(listed)] = []
    """Words to find the run by, of up to 64 characters each. If unset, `WANDB_TAGS`."""
    mode: Literal["online", "offline", "disabled"] | None = None
    """If unset, `WANDB_MODE`, or else `online`. Without a key, `online` runs offline and says
    so."""

    def mode_in(self, environment: Mapping[str, str]) -> str:
        """Return the mode in force: the config's, or else the environment's, or else online."""
        return self.mode or environment.get("WANDB_MODE") or "online"

    def check(self, environment: Mapping[str, str]) -> None:
        """Refuse the names that W&B would refuse, here and in the variables that it reads.

        This is not a validator, as a checkpoint that was saved with such a name must still open.
        """
        if self.mode_in(environment) == "disabled":
            return
        modes = ["online", "offline", "disabled"]
        mode = environment.get("WANDB_MODE")
        if mode and mode not in (*modes, "dryrun"):
            raise UserError(f"WANDB_MODE: {mode!r:.60} is not a choice. {suggest(mode, modes)}")
        _check_name("wandb.project", self.project)
        _check_name("wandb.entity", self.entity or "")
        for variable in ("WANDB_PROJECT", "WANDB_ENTITY"):
            _check_name(variable, environment.get(variable, ""))
        if len(self.group or "") > 128:
            raise UserError("wandb.group: W&B takes at most 128 characters. Shorten it.")
        if any(len(tag) > 64 for tag in self.tags):
            raise UserError("wandb.tags: W&B takes at most 64 characters in each. Shorten them.")
        tags = environment["WANDB_TAGS"].split(",") if "WANDB_TAGS" in environment else []
        if not all(0 < len(tag) <= 64 for tag in tags):
            raise UserError("WANDB_TAGS: W&B takes tags of 1 to 64 characters, between commas.")
        if len(environment.get("WANDB_JOB_TYPE", "")) > 64:
            raise UserError("WANDB_JOB_TYPE: W&B takes at most 64 characters. Shorten it.")


def _check_name(key: str, name: str) -> None:
    if len(name) > 128:
        raise UserError(f"{key}: W&B takes at most 128 characters. Shorten it.")
    if found := re.search(r"[/\\#?%:]", name):
        remedy = "Choose one without / \\ # ? % and :."
        if path := re.fullmatch(r"([\w.-]+)/([\w.-]+)", name):
            unset = f"unset {key} and " if key.isupper() else ""
            remedy = (
                f"For a team's project, {unset}set wandb.entity={path[1]} wandb.project={path[2]}."
            )
        raise UserError(f"{key}: W&B takes no name with a {found[0]} in it. {remedy}")
