"""The `storage` section of the config, and all else that the embeddings need of it."""

from dataclasses import dataclass

from trainer.core.schema import Schema
from trainer.core.section import Positive, Section, Text
from trainer.core.sections.optimizer import SparseOptimizerConfig
from trainer.core.sections.train import local_batch_size


class StorageConfig(Section):
    dir: Text | None = None
    """Where each node keeps the rows of `disk` tables, on a file system with direct I/O. If unset,
    the run folder or, if that is in S3, `~/shardline`."""
    host_gb: Positive | None = None
    """Each node's [budget](../guides/large-tables.md#memory) for `host` and `disk` tables. If
    unset, 70% of a GPU node's RAM and 50% on CPU. It is cut to what the node can spare."""
    preallocate: bool = False
    """Make every row of `host` tables at the start, so that no step pauses to pin memory."""


@dataclass(frozen=True)
class EmbeddingSpec(Schema):
    """All of a run's config that its tables are made, looked up and updated by."""

    optimizer: SparseOptimizerConfig
    batch_size: int  # of all workers together
    seed: int  # of the rows' initial values
    bf16_devices: frozenset[str]  # the types of device on which the dense model computes in bf16
    exchanges_bf16: bool
    storage_dir: str | None
    preallocates: bool
    negatives: int = 0  # the rows that a retrieval task adds to the global batch

    def local_rows(self, workers: int) -> int:
        """Return the rows of each worker's batch: its samples, and then any negatives."""
        return local_batch_size(self.batch_size, workers) + local_batch_size(
            self.negatives, workers
        )

    def optimizer_of(self, table: str) -> SparseOptimizerConfig:
        """Return a table's optimizer. A frozen table's has no state, and a rate of 0."""
        own = self.tables[table]
        if own.frozen:
            return self.optimizer.model_copy(update={"name": "sgd", "lr": 0.0})
        return self.optimizer.model_copy(update={"lr": own.lr}) if own.lr else self.optimizer
