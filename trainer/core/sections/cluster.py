"""The `cluster` section of the config."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trainer.core.section import Count, CountOrZero, Positive, Section, Text


class ClusterConfig(Section):
    """The Ray cluster, the workers to start on it, and what to do when one is late or lost."""

    address: Text | None = None
    """A Ray head's `HOST:PORT`. If unset, `RAY_ADDRESS`, or else an embedded cluster. `local`
    embeds one whatever `RAY_ADDRESS` says."""
    workers: Count | None = None
    """If unset, one for each GPU, or one on CPU."""
    readers: CountOrZero = 0
    """Actors that [decode the data](../guides/clusters.md#add-readers) for the workers, if possible
    on other nodes."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes the [GPUs that work](commands.md#gpus), if the cluster has any or its autoscaler
    can add them."""
    gpus_per_worker: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    """A fraction lets workers share a GPU, for testing."""
    wait_seconds: Positive = 20.0
    """How long to wait for a busy cluster. While an autoscaler starts its first machines, a run
    waits up to 30 minutes, or this if it is longer."""
    timeout_seconds: Positive = 600.0
    """How long a worker may wait for the others or make no progress, and a restart wait for
    `min_workers`. With S3, keep it well above the 300 s for which an outage is waited out."""
    heartbeat_seconds: Positive = 60.0
    """How long a worker may not answer before it counts as lost."""
    min_workers: Count | None = None
    """The fewest to train with, if `workers` cannot be had in `wait_seconds`. If unset, all at the
    start, and 1 after a failure."""
    max_restarts: CountOrZero = 3
    """How often to [replace lost workers](../guides/resuming.md#when-something-fails) with no new
    checkpoint in between."""

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.workers and (self.min_workers or 1) > self.workers:
            raise ValueError("cluster.min_workers: it may be at most cluster.workers. Lower it.")
        return self
