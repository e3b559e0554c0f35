"""Estimates the memory that each part of a training run takes, from shapes alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from trainer.config import Config
from trainer.core.sections.train import local_batch_size
from trainer.data.loader.windows import WindowShape
from trainer.data.transforms.encoder import Encoder
from trainer.embeddings.plan import CachePlan, Shard, padded
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.models.build import shapes_of
from trainer.models.sizes import model_sizes
from trainer.ops.jagged import index_type

# The weights, their gradient in pieces and in one, and the optimizer's state.
DENSE_COPIES = {"sgd": 3, "adagrad": 4, "adam": 5, "adamw": 5}
EMBEDDING_COPIES = 4  # of a batch's embeddings: looked up, exchanged, merged, and as gradients
BYTES_PER_ID = 128  # in all batches in flight, and in the sorts of an update and of a cache
BYTES_PER_POSITION = 40  # of a padded sequence, in all batches in flight
REPLICA_COPIES = 5  # the temporaries of a pass over a data-parallel table
BYTES_PER_SLOT = 36  # a cache's hash table and LRU ages
DISK_BUFFER_BYTES = 3 * 2**26  # for reading, writing and saving the rows of a worker's disk tables
BAG_MARGIN = 1.25  # a batch may have this many times the mean number of ids


@dataclass(frozen=True)
class Footprint:
    """Sizes for one config and number of workers: in bytes unless noted, with optimizer state."""

    config: Config
    workers: int
    on_gpu: bool
    bag_lengths: Mapping[str, float]  # the mean number of ids of each feature
    pipeline_depth: int  # the batches that hold slots of a cache at once
    train_rows: int | None = None  # None: as many as make the loader take the most

    def row_layout(self, shard: Shard) -> RowLayout:
        return RowLayout.of(self.config.embedding_spec, shard)

    def whole_table(self, name: str) -> Shard:
        """Return the table as a single shard."""
        table = self.config.tables[name]
        return Shard(name, 0, range(table.rows), range(table.dim))

    def table(self, name: str) -> int:
        """Return the size of a whole table that is resident on the devices."""
        return self.config.tables[name].rows * self.row_layout(self.whole_table(name)).device_bytes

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
        """Return what a worker needs for the dense model, activations and batches in flight."""
        config = self.config
        batch = local_batch_size(self.config.train.batch_size, self.workers)
        shapes = shapes_of(config.model_spec)
        weights, activations = model_sizes(config.model_spec, batch)
        activation_bytes = 2 if config.train.uses_bf16(self.on_gpu) else 4
        positions = sum(length for length, _ in shapes.sequences.values())
        unpooled_floats = sum(
            self.bag_lengths[column] * padded(config.tables[feature.table].dim)
            for column, feature in config.features.items()
            if feature.table in config.input_schema.unpooled
        )
        replicas = [t for t in config.tables.values() if t.sharding == "data_parallel"]
        sequence_values = sum(map(prod, shapes.sequences.values()))
        return int(
            4 * weights * DENSE_COPIES[config.optimizer.dense.name]
            + activation_bytes * activations
            + 4 * batch * (shapes.pooled + unpooled_floats) * EMBEDDING_COPIES
            + activation_bytes * batch * sequence_values * EMBEDDING_COPIES
            + BYTES_PER_POSITION * batch * positions
            + BYTES_PER_ID * batch * sum(self.bag_lengths.values())
            + 4 * REPLICA_COPIES * sum(table.rows * padded(table.dim) for table in replicas)
        )

    def loader(self) -> int:
        """Return the RAM of a worker's data loader. Readers take only the decoding from it."""
        spec = self.config.data_spec
        shape = WindowShape.of(Encoder.of(spec), spec.batch_size, self.bag_lengths)
        is_remote = any("://" in path for path in spec.data.train)
        in_order = not spec.data.shuffle
        return shape.memory(self.workers, self.train_rows, is_remote=is_remote, in_order=in_order)

    def slot(self, shard: Shard) -> int:
        """Return the size of one row in a device cache, with its bookkeeping."""
        return self.row_layout(shard).device_bytes + BYTES_PER_SLOT

    def host_slot(self, shard: Shard) -> int:
        """Return the size of one row in a disk table's host cache, with its 8-byte entry number."""
        return self.row_layout(shard).bytes + 8

    def host_index(self, rows: int) -> int:
        """Return what the device keeps for a host table: each row's index and its dirty level."""
        return rows * (index_type(rows).itemsize + 1)

    def on_device(self, cache: CachePlan) -> int:
        """Return the device memory of a cache, with the index of its host store if it has one."""
        index = self.host_index(cache.rows) if cache.storage == "host" else 0
        return cache.slots * self.slot(cache.shards[0]) + index

    def stored(self, shards: Sequence[Shard]) -> int:
        """Return the shards' size in the host or disk tier, once every row has been touched."""
        return sum(len(shard.rows) * self.row_layout(shard).bytes for shard in shards)

    def scratch_pad(self, cache: CachePlan) -> int:
        """Return the size of a disk cache's scratch pad, which holds the rows of two batches."""
        rows = min(int(BAG_MARGIN * sum(map(self.ids, cache.shards))), cache.rows)
        return 2 * rows * self.row_layout(cache.shards[0]).bytes
