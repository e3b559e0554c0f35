"""The memory that each part of a run takes, worked out from shapes alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from trainer.config import Config
from trainer.core.ranges import local_batch_size
from trainer.embeddings.plan import CachePlan, Shard, padded
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.models.build import shapes_of
from trainer.models.sizes import model_sizes
from trainer.ops.jagged import index_type

# The weights, their gradient in pieces and in one, and the optimizer's state.
DENSE_COPIES = {"sgd": 3, "adagrad": 4, "adam": 5, "adamw": 5}
EMBEDDING_COPIES = 4  # of a batch's embeddings: looked up, exchanged, merged, and as gradients
BYTES_PER_ID = 128  # in all batches in flight, and in the sorts of an update and of a cache
BYTES_PER_PLACE = 40  # of a sequence, in all batches in flight
REPLICA_COPIES = 5  # the temporaries of a pass over a data-parallel table
BYTES_PER_SLOT = 36  # a cache's directory and ages
DISK_BUFFER_BYTES = 3 * 2**26  # for reading, writing and saving the rows of a worker's disk tables
BAG_MARGIN = 1.25  # over the mean length


@dataclass(frozen=True)
class Footprint:
    """All in bytes, with optimizer state."""

    config: Config
    workers: int
    on_gpu: bool
    bag_lengths: Mapping[str, float]
    pipeline_depth: int  # the batches that hold slots of a cache at once

    def record(self, shard: Shard) -> RowLayout:
        return RowLayout.of(self.config.embedding_spec, shard)

    def whole(self, name: str) -> Shard:
        table = self.config.tables[name]
        return Shard(name, 0, range(table.rows), range(table.dim))

    def table(self, name: str) -> int:
        return self.config.tables[name].rows * self.record(self.whole(name)).device_bytes

    def ids(self, shard: Shard) -> float:
        """Return how many ids of a global batch go to a shard."""
        features = self.config.features.items()
        length = sum(self.bag_lengths[column] for column, f in features if f.table == shard.table)
        share = len(shard.rows) / self.config.tables[shard.table].rows
        return self.config.train.batch_size * length * share

    def rows_in_flight(self, shards: Sequence[Shard]) -> int:
        """Return the slots that the batches in flight need, if none of their ids repeats."""
        ids = self.pipeline_depth * sum(map(self.ids, shards))
        return min(int(BAG_MARGIN * ids) + 1, sum(len(shard.rows) for shard in shards))

    def step(self) -> int:
        """A worker's dense model, its activations, and the batches in flight."""
        config = self.config
        batch = local_batch_size(self.config.train.batch_size, self.workers)
        shapes, (weights, activations) = (
            shapes_of(config.model_spec),
            model_sizes(config.model_spec, batch),
        )
        activation = 2 if config.train.uses_bf16(self.on_gpu) else 4
        places = sum(length for length, _ in shapes.sequences.values())
        rows = sum(
            self.bag_lengths[column] * padded(config.tables[feature.table].dim)
            for column, feature in config.features.items()
            if feature.table in config.inputs.unpooled
        )
        replicas = [t for t in config.tables.values() if t.sharding == "data_parallel"]
        return int(
            4 * weights * DENSE_COPIES[config.optimizer.dense.name]
            + activation * activations
            + 4 * batch * (shapes.pooled + rows) * EMBEDDING_COPIES
            + activation * batch * sum(map(prod, shapes.sequences.values())) * EMBEDDING_COPIES
            + BYTES_PER_PLACE * batch * places
            + BYTES_PER_ID * batch * sum(self.bag_lengths.values())
            + 4 * REPLICA_COPIES * sum(table.rows * padded(table.dim) for table in replicas)
        )

    def slot(self, shard: Shard) -> int:
        return self.record(shard).device_bytes + BYTES_PER_SLOT

    def host_slot(self, shard: Shard) -> int:
        return self.record(shard).bytes + 8

    def places(self, rows: int) -> int:
        """The device keeps each row's place in a host store, and its stamp."""
        return rows * (index_type(rows).itemsize + 1)

    def on_device(self, cache: CachePlan) -> int:
        places = self.places(cache.rows) * (cache.storage == "host")
        return cache.slots * self.slot(cache.shards[0]) + places

    def stored(self, shards: Sequence[Shard]) -> int:
        """The shards in a store, once every row has been touched."""
        return sum(len(shard.rows) * self.record(shard).bytes for shard in shards)

    def scratch_pad(self, cache: CachePlan) -> int:
        """It serves two batches at a time."""
        rows = min(int(BAG_MARGIN * sum(map(self.ids, cache.shards))), cache.rows)
        return 2 * rows * self.record(cache.shards[0]).bytes
