"""Estimates the memory that each part of a training run takes, from shapes alone."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from trainer.config import Config
from trainer.core.schema import ShardingType
from trainer.core.sections.train import local_batch_size
from trainer.data.id_statistics import IdStatistics
from trainer.data.loader.windows import WindowShape
from trainer.data.transforms.encoder import Encoder
from trainer.embeddings.plan import CachePlan, Shard, padded
from trainer.embeddings.storage.disk.ram_cache import BYTES_PER_RECORD
from trainer.embeddings.storage.table_group import GROWTH
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.models.build import shapes_of
from trainer.models.config import HstuConfig, OwnModelConfig
from trainer.models.sizes import model_sizes
from trainer.ops.attention.hstu import FAST_TILING, SCORE_GRAD_BYTES
from trainer.ops.jagged import index_type
from trainer.ops.sampled_softmax import block_rows
from trainer.pipeline.capacities import margin_of
from trainer.planner.cuts import Cut

FLOAT_BYTES = 4
ID_BYTES = 8
ROW_ID_BYTES = 4  # of a distinct id in its message, in a stack of fewer than 2^31 rows
LENGTH_BYTES = 4  # of a bag's length
# The weights, their gradient in pieces and in one, and the optimizer's state. A weight's copy in
# bf16 halves its piece.
DENSE_COPIES = {"sgd": 3, "adagrad": 4, "adam": 5, "adamw": 5}
EMBEDDING_COPIES = 4  # of a batch's embeddings: looked up, exchanged, merged, and as gradients
BYTES_PER_ID = 128  # in all batches in flight, and in the sorts of an update and of a cache
BYTES_PER_KEYED_ID = 256  # more: its spare entries, and its answers in all batches in flight
BYTES_PER_ID_AHEAD = 40  # in a batch that waits for the disk; as many again in a cache, for moves
BYTES_PER_TOKEN = 40  # of a sequence: its row, and where it lies, in all batches in flight
BYTES_PER_TIME = 128  # of a token, in the buffers of all batches in flight
BYTES_PER_SCORE = 9  # of a query and a negative: in fp32, twice in bf16, and its mask
REPLICA_COPIES = 3  # of a data-parallel table in a step: its gradient, and what its update reads
BYTES_PER_SLOT = 36  # a cache's hash table and ages
# For a worker's disk tables: a third is the read queues', and the rest for writing and saving.
DISK_BUFFER_BYTES = 3 * 2**25
BAG_MARGIN = 1.25  # a batch may have this many times the mean number of ids

# A plan has room for so many rows of a keyed table or, once it has those, for the next rung up.
FIRST_PLANNED_ROWS = 2**16
PLANNED_GROWTH = 1.5
# It starts lower if `max_rows` is, or if the first samples have few distinct ids.
UNSEEN_FACTOR = 32
LEAST_PLANNED_ROWS = 1024
BYTES_PER_KEY = 100  # for each row: its id's entry, and that of about one id without a row


def planned_rows(config: Config, statistics: IdStatistics, name: str) -> int:
    """Return a table's rows or, if it is keyed, those to make room for."""
    table = config.tables[name]
    if table.rows:
        return table.rows
    rows = min(FIRST_PLANNED_ROWS, table.max_rows or FIRST_PLANNED_ROWS)
    if seen := statistics.repeats.get(name):
        rows = min(rows, UNSEEN_FACTOR * seen.distinct)
    rows = max(rows, LEAST_PLANNED_ROWS)
    while rows < statistics.held.get(name, 0):
        rows = int(PLANNED_GROWTH * rows)
    return rows


def planned_counts(statistics: IdStatistics, name: str) -> int:
    """Return the ids without rows to make room for, beyond the one that each row allows for."""
    needed = statistics.counted.get(name, 0) - statistics.held.get(name, 0)
    counts = 0
    while counts < needed:
        counts = max(int(PLANNED_GROWTH * counts), FIRST_PLANNED_ROWS)
    return counts


class Footprint:
    """Sizes for one config and number of workers: in bytes unless noted, with optimizer state.

    `pipeline_depth` is the number of batches that hold slots of a cache at once. Without
    `train_rows`, there are taken to be as many as make the loader take the most.
    """

    def __init__(
        self,
        config: Config,
        workers: int,
        on_gpu: bool,
        statistics: IdStatistics,
        pipeline_depth: int,
        train_rows: int | None = None,
    ) -> None:
        self.config = config
        self.workers = workers
        self.rows = {name: planned_rows(config, statistics, name) for name in config.tables}
        self._counts = {name: planned_counts(statistics, name) for name in config.tables}
        self.on_gpu = on_gpu
        self.batch = local_batch_size(config.train.batch_size, workers)
        self.unpooled = set(config.input_schema.unpooled)
        # The tokens that a sequence's buffers have room for, for each sample.
        self.lengths = {
            name: min(BAG_MARGIN * statistics.bag_lengths[name], feature.max_length or 0)
            for name, feature in config.input_schema.sequences.items()
        }
        retrieval = config.retrieval
        # A worker's rows beyond its samples, which have only the item's features.
        self.negatives = config.embedding_spec.local_rows(workers) - self.batch
        rows = self.batch + self.negatives
        per_row = {name: mean * self.batch / rows for name, mean in self.lengths.items()}
        self.model_sizes = model_sizes(config.model_spec, rows, per_row)
        self.activation_bytes = 2 if config.train.uses_bf16(on_gpu) else FLOAT_BYTES
        self._statistics = statistics
        self._pipeline_depth = pipeline_depth
        self._train_rows = train_rows
        self._has_margins = config.train.is_graphed(on_gpu)
        # The expected largest of so many normal deviates, by Blom's formula.
        self._largest_deviation = NormalDist().inv_cdf((workers - 0.375) / (workers + 0.25))
        self._spec = config.embedding_spec
        self._layouts: dict[tuple[str, int], RowLayout] = {}  # by table and width
        # By table, in one sample:
        self._bags = dict.fromkeys(config.tables, 0)
        self._ids = dict.fromkeys(config.tables, 0.0)
        for name, feature in config.features.items():
            self._bags[feature.table] += 1
            self._ids[feature.table] += statistics.bag_lengths[name]
        # By table, the negatives' ids for each sample. Unlike a sample's own, they hardly repeat.
        self._drawn = dict.fromkeys(config.tables, 0.0)
        for name in retrieval.item_features if retrieval else ():
            ids = statistics.bag_lengths[name] * self.negatives / self.batch
            self._drawn[config.features[name].table] += ids
            self._ids[config.features[name].table] += ids

    def cut(self, name: str, sharding: ShardingType, node_size: int, by_rows: bool = False) -> Cut:
        """Cut a table. Its config may ask for `by_rows` too. An unpooled one needs no mark."""
        table = self.config.tables[name]
        cut = Cut.of(name, table, self.rows[name], sharding, self.workers, node_size)
        by_rows = (by_rows or table.exchange == "rows") and name not in self.unpooled
        return replace(cut, by_rows=by_rows)

    def row_layout(self, shard: Shard) -> RowLayout:
        key = shard.table, len(shard.columns)
        if key not in self._layouts:
            self._layouts[key] = RowLayout.of(self._spec, shard)
        return self._layouts[key]

    def whole_table(self, name: str) -> Shard:
        """Return the table as a single shard."""
        return Shard(name, 0, range(self.rows[name]), range(self.config.tables[name].dim))

    def table(self, name: str) -> int:
        """Return the size of a whole table that is resident on the devices."""
        return self.resident(self.whole_table(name))

    def resident(self, shard: Shard) -> int:
        """Return the size of a shard that is resident on its device."""
        size = len(shard.rows) * self.row_layout(shard).device_bytes
        if not self.config.tables[shard.table].is_keyed:
            return size
        # Its ids lie beside it. On a CPU, rows take no memory until they are used.
        return int((GROWTH if self.on_gpu else 1) * size) + self._index(shard)

    def vocabularies(self) -> int:
        """Return the most RAM that the keyed tables' ids can take, as one worker's even share."""
        tables = map(self.whole_table, self.config.input_schema.keyed)
        return sum(map(self._index, tables)) // self.workers

    def _index(self, shard: Shard) -> int:
        counts = self._counts[shard.table] * len(shard.rows) // self.rows[shard.table]
        return BYTES_PER_KEY * (len(shard.rows) + counts)

    def ids(self, shard: Shard) -> float:
        """Return how many ids of a global batch go to a shard."""
        share = len(shard.rows) / self.rows[shard.table]
        return self.config.train.batch_size * self._ids[shard.table] * share

    def local_ids(self, name: str) -> float:
        """Return how many ids one worker's batch has for a table."""
        return self.batch * self._ids[name]

    def local_bags(self, name: str) -> int:
        """Return how many bags one worker's batch has for a table."""
        return (self.batch + self.negatives) * self._bags[name]

    def distinct_rows(self, name: str, samples: float) -> float:
        """Return how many of a table's rows so many samples look up."""
        drawn = samples * self._drawn[name]
        own = self._statistics.distinct(name, self.rows[name], samples * self._ids[name] - drawn)
        return min(own + drawn, self.rows[name])

    def returns_rows(self, cut: Cut) -> bool:
        """Return whether these shards get distinct ids and return single rows."""
        return cut.by_rows or cut.name in self.unpooled

    def asked_rows(self, cut: Cut) -> float:
        """Return how many distinct ids one worker's batch has for one of these shards."""
        return self.distinct_rows(cut.name, self.batch) / cut.row_blocks

    def hottest_shard(self, cut: Cut) -> tuple[int, float]:
        """Return which row shard has a table's hottest row, and that row's share of its ids.

        The share is 0 unless the table is cut by rows. A keyed table's is taken to be the first.
        """
        seen = self._statistics.repeats.get(cut.name)
        if not seen or cut.row_blocks == 1:
            return 0, 0
        return (
            0 if cut.table.is_keyed else seen.hottest_row // cut.rows,
            seen.hottest_ids / seen.ids,
        )

    def padding(self, ids: float | np.ndarray) -> np.ndarray:
        """Return the factor by which padding lengthens messages of so many `ids` on average.

        All workers' messages for a target are as long as the longest. Their lengths are taken to
        vary as independent counts do. Under graphs, `Capacities` adds its margin.
        """
        mean = np.maximum(ids, 1)
        longest = mean + self._largest_deviation * np.sqrt(mean)
        return np.asarray((longest + self._has_margins * margin_of(longest)) / mean)

    def rows_in_flight(self, shards: Sequence[Shard]) -> int:
        """Return the slots that the batches in flight need, if none of their ids repeats.

        A cache makes room for its messages' padding too, as the host knows only their capacity.
        """
        ids = sum(map(self.ids, shards))
        margin = max(BAG_MARGIN, float(self.padding(ids / self.workers)))
        slots = int(margin * self._pipeline_depth * ids) + 1
        return min(slots, sum(len(shard.rows) for shard in shards))

    def sequence_values(self) -> float:
        """Return how many values one worker's sequences have. A user's model gets them padded."""
        is_padded = isinstance(self.config.model, OwnModelConfig)
        return self.batch * sum(
            dim * (max_length if is_padded else self.lengths[name])
            for name, (max_length, dim) in shapes_of(self.config.model_spec).sequences.items()
        )

    def softmax_shape(self) -> tuple[float, int, int]:
        """Return a retrieval loss's queries on one worker, its negatives, and about their width."""
        retrieval = self.config.retrieval
        if not retrieval:
            return 0, 1, 0
        queries = self.batch * (1 + self.lengths.get(retrieval.history or "", 0))
        dim = self.config.tables[self.config.features[retrieval.target].table].dim
        return queries, self.workers * (self.batch + self.negatives), dim

    def _softmax(self) -> float:
        queries, negatives, dim = self.softmax_shape()
        scores = min(queries, block_rows(negatives, self.on_gpu)) * negatives
        return (
            BYTES_PER_SCORE * scores + FLOAT_BYTES * EMBEDDING_COPIES * (queries + negatives) * dim
        )

    def _attention_pairs(self) -> float:
        """HSTU's kernels keep a bias for each pair of tokens that its histories may have."""
        model = self.config.model
        if not (self.on_gpu and isinstance(model, HstuConfig)):
            return 0
        pairs = sum(
            self.batch
            * min(self.lengths[name] + FAST_TILING.block, x.max_length or 0)
            * (x.max_length or 0)
            / 2
            for name, x in self.config.input_schema.histories.items()
        )
        each = self.activation_bytes * pairs
        return model.layers * each + min(model.heads * each, max(SCORE_GRAD_BYTES, each))

    def step(self) -> int:
        """Return what a worker needs for the dense model, activations and batches in flight."""
        config = self.config
        batch = self.batch
        bag_lengths = self._statistics.bag_lengths
        shapes = shapes_of(config.model_spec)
        weights, activations = self.model_sizes
        unpooled_floats = sum(
            bag_lengths[column] * padded(config.tables[feature.table].dim)
            for column, feature in config.features.items()
            if feature.table in self.unpooled
        )
        replicas = [name for name, t in config.tables.items() if t.sharding == "data_parallel"]
        return int(
            4 * weights * DENSE_COPIES[config.optimizer.dense.name]
            + self.activation_bytes * activations
            + 4 * batch * (shapes.pooled + unpooled_floats) * EMBEDDING_COPIES
            + 4 * self.negatives * shapes.pooled * EMBEDDING_COPIES
            + self._softmax()
            + self._attention_pairs()
            + self.activation_bytes * self.sequence_values() * EMBEDDING_COPIES
            + BYTES_PER_TOKEN * batch * sum(self.lengths.values())
            + BYTES_PER_TIME * batch * sum(self.lengths[name] for name in shapes.times)
            + BYTES_PER_ID * batch * sum(bag_lengths.values())
            + BYTES_PER_KEYED_ID * sum(map(self.local_ids, config.input_schema.keyed))
            + sum(map(self._replica_temporaries, replicas))
        )

    def step_on_shard(self, cut: Cut) -> int:
        """Return what a step takes on the worker of each of these shards, beyond `step`.

        That is the other workers' padded ids, and their embeddings and gradients.
        """
        name = cut.name
        if cut.sharding == "data_parallel":
            return self._replica_temporaries(name) if cut.table.sharding == "auto" else 0
        row = 2 * FLOAT_BYTES * padded(cut.columns)
        if self.returns_rows(cut):
            each = self._padded(self.asked_rows(cut)) * (BYTES_PER_ID + row)
            return int((self.workers - (not cut.by_rows)) * each)  # `step` has a sequence's own
        ids = self._padded(self.local_ids(name) / cut.row_blocks)
        each = BYTES_PER_ID * ids + (LENGTH_BYTES + row) * self.local_bags(name)
        return int((self.workers - 1) * each)

    def step_everywhere(self, cut: Cut) -> int:
        """Return what a step takes on every worker, beyond `step`: the rows that it asks for."""
        rows = self._padded(self.asked_rows(cut)) * cut.shards if cut.by_rows else 0
        return int(2 * FLOAT_BYTES * padded(cut.columns) * rows)

    def _padded(self, ids: float) -> float:
        """Return a shard's `ids` with their padding, were they a message of their own.

        They usually share one with other tables', so they count for at most twice their number.
        """
        return ids * min(float(self.padding(ids)), 2)

    def _replica_temporaries(self, name: str) -> int:
        dim = self.config.tables[name].dim
        return FLOAT_BYTES * REPLICA_COPIES * self.rows[name] * padded(dim)

    def loader(self) -> int:
        """Return the RAM of a worker's data loader. Readers take only the decoding from it."""
        spec = self.config.data_spec
        sizes = self._statistics.bag_lengths, self._statistics.text_bytes
        shape = WindowShape.of(Encoder.of(spec), spec.batch_size, *sizes)
        is_remote = any("://" in path for path in spec.data.train)
        in_order = not spec.data.shuffle
        return shape.memory(self.workers, self._train_rows, is_remote=is_remote, in_order=in_order)

    def slot(self, shard: Shard) -> int:
        """Return the size of one row in a device cache, with its bookkeeping."""
        return self.row_layout(shard).device_bytes + BYTES_PER_SLOT

    def host_slot(self, shard: Shard) -> int:
        """Return the size of one row in a disk table's host cache, with its bookkeeping."""
        return self.row_layout(shard).bytes + BYTES_PER_RECORD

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
        """Return the size of a disk cache's scratch pad, which holds the rows of one batch."""
        rows = min(int(BAG_MARGIN * self.batch_rows(cache)), cache.rows)
        return rows * self.row_layout(cache.shards[0]).bytes

    def batch_rows(self, cache: CachePlan) -> float:
        """Return how many distinct rows a global batch looks up in a cache."""
        batch_size = self.config.train.batch_size
        return sum(
            self.distinct_rows(x.table, batch_size) * len(x.rows) / self.rows[x.table]
            for x in cache.shards
        )

    def batch_ahead(self, shards: Sequence[Shard]) -> int:
        """Return what a further batch of lookahead takes on a worker that caches these shards."""
        ids = sum(map(self.local_ids, self.config.tables)) + sum(map(self.ids, shards))
        dense = FLOAT_BYTES * self.batch * shapes_of(self.config.model_spec).dense
        return int(BYTES_PER_ID_AHEAD * ids + dense) + 1
