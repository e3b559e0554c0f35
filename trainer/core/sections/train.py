"""The `train` section of the config, and its subsections."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from trainer.core.section import Count, CountOrZero, Section, switched

ENDLESS = 2**53  # the steps of an epoch under `data.follow`; JSON's readers hold no more exactly


class SemiSyncConfig(Section):
    """The options of the `semi_sync` schedule, which trains on embeddings one update old."""

    warmup_steps: CountOrZero = 0
    """Train as `sync` up to this step. Refused under the other schedules."""
    delay_dense: bool = False
    """The dense weights [miss an update](../internals/pipeline.md#semi_sync) too."""


class EarlyStoppingConfig(Section):
    """When to stop a run whose validation metric no longer improves."""

    patience: Count = 3
    """Validations without a better one."""


class ProfileConfig(Section):
    """Which steps the profiler traces."""

    after_steps: CountOrZero = 20
    """Since the start or the resume. A shorter run has its last steps traced."""
    steps: Annotated[Count, Field(le=1000)] = 20
    """How many are traced."""


class TrainConfig(Section):
    """How long a run trains, how each step is executed, and how often it logs and validates."""

    batch_size: Annotated[Count, Field(le=2**24)] = 512
    """Over all workers. It need not divide by their number."""
    epochs: Count = 1
    """Passes over the data."""
    max_steps: Count | None = None
    """Stops early."""
    pipeline: Literal["serial", "sync", "semi_sync"] = "sync"
    """The [schedule](../internals/pipeline.md#schedules). `serial` has no overlap, and `semi_sync`
    trains on embeddings that are one update old."""
    semi_sync: SemiSyncConfig = SemiSyncConfig()
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The dense model's. `auto` is `bf16` on a GPU and `fp32` on CPU. Its weights are always
    fp32."""
    exchange: Literal["exact", "bf16"] = "exact"
    """The [type](../guides/training.md#narrow-types) of the embeddings and gradients that workers
    exchange."""
    compile: bool = True
    """On a GPU, compile the dense model and replay whole steps as
    [CUDA graphs](../internals/pipeline.md#graphs)."""
    log_every_steps: Count = 50
    """Between two reports of [metrics](metrics.md)."""
    eval_every_steps: Count | None = None
    """Validate this often, as well as after epochs."""
    eval_every_epochs: Count | None = Field(None, exclude_if=lambda epochs: epochs is None)
    """Validate after every so many epochs, and at the end. If unset, after each."""
    early_stopping: Annotated[EarlyStoppingConfig | None, BeforeValidator(switched)] = None
    """`true`, or any key below it, [stops](../guides/training.md#early-stopping) a run that no
    longer improves."""
    profile: Annotated[ProfileConfig | None, BeforeValidator(switched)] = None
    """`true`, or any key below it, writes a [trace](../guides/monitoring.md#the-trace)."""

    def last_step(self, epoch_steps: int) -> int:
        """Return the step at which training ends, given the steps in one epoch."""
        steps = self.epochs * epoch_steps
        return min(steps, self.max_steps or steps)

    def profiled(self, done: int, epoch_steps: int) -> range:
        """Return the steps to trace, for a run that starts or resumes after step `done`.

        A run that ends too soon for `profile.after_steps` has its last steps traced.
        """
        if not self.profile:
            return range(0)
        end = min(done + self.profile.after_steps + self.profile.steps, self.last_step(epoch_steps))
        return range(max(end - self.profile.steps, done) + 1, end + 1)

    def is_graphed(self, on_gpu: bool) -> bool:
        """On a CPU, compiling gains a few percent, which is not worth a slow start."""
        return self.compile and on_gpu

    def uses_bf16(self, on_gpu: bool) -> bool:
        return self.precision == "bf16" or (self.precision == "auto" and on_gpu)


def local_batch_size(batch_size: int, workers: int) -> int:
    """Return the most samples that one worker gets of a global batch."""
    return -(-batch_size // workers)
