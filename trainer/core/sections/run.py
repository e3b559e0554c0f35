"""The config's `run`, `checkpoint` and `publish` sections: where a model goes, and how often."""

import math
from typing import Annotated

from pydantic import Field

from trainer.core.section import Count, CountOrZero, Positive, Section, Text

DEFAULT_CHECKPOINT_MINUTES = 30


class RunConfig(Section):
    """A run's folder, its seed, and the checkpoint that it starts from."""

    dir: Text | None = None
    """The [run folder](formats.md#the-run-folder): a path or an `s3://` URI. If unset, a new one
    under `runs/`. If it holds a checkpoint, the run [resumes](../guides/resuming.md)."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Fixes the initial weights, the shuffle and generated data."""
    init_from: Text | None = None
    """A run or checkpoint to [start from](../guides/resuming.md#warm-starts). What matches by name
    is loaded, and the rest starts fresh. A relative path is taken as for `dir`."""


class CheckpointConfig(Section):
    """When checkpoints are saved, and which of them are kept."""

    every_steps: Count | None = None
    """Save at each multiple of this step."""
    every_minutes: Positive | None = None
    """Counted from the last save. With neither key, it is 30."""
    keep: Count = 2
    """Older [checkpoints](../guides/resuming.md#checkpoints) are removed, except for a
    [fallback](../guides/resuming.md#the-fallback). With 1, there is none."""
    best: Text = "auto"
    """Also keep the checkpoint with the best such [metric](../guides/tasks.md#the-best-checkpoint)
    in validation, or `none`. `auto` is the first label's `auc`, `rmse`, `logloss` or `ndcg@10`."""
    max_deltas: CountOrZero = 16
    """The longest chain of [deltas](formats.md#deltas). 0 makes every save a full one."""
    buffer_gb: Positive | None = None
    """Each node's RAM for snapshots that [wait to be written](../guides/resuming.md#checkpoints),
    beside its GPUs' spare memory. If unset, 10% of a GPU node's RAM and 2% on CPU. It is cut to 40%
    of the RAM, and to about two full saves."""

    @property
    def every_seconds(self) -> float:
        """The time between two saves. It is infinite if only `every_steps` is set."""
        if self.every_minutes:
            return 60 * self.every_minutes
        return math.inf if self.every_steps else 60 * DEFAULT_CHECKPOINT_MINUTES


class PublishConfig(Section):
    """Where and when the model is published for servers."""

    dir: Text | None = None
    """The [publishing folder](../guides/publishing.md): a path that all nodes share, or an `s3://`
    URI. It gets a version at the run's end, and as the next two keys say."""
    every_steps: Count | None = None
    """Publish at each multiple of this step."""
    every_seconds: Positive | None = None
    """Counted from the last version. With neither key, it is 60 under `data.follow`."""
    max_deltas: CountOrZero = 100
    """After so many deltas, a version also gets a full export. With 0, all are full exports."""
