"""What a training step costs under a plan: the bytes exchanged, the rows moved and the FLOPs.

These are the costs of Shardline's own exchanges and kernels, worked out from shapes alone. They
describe a plan, and do not choose it: `torchrec_search` goes by TorchRec's estimates.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from trainer.config import Config
from trainer.core.sections.train import local_batch_size
from trainer.embeddings.plan import Machine, Plan, node_size, padded
from trainer.embeddings.sharding.assemble import dtype_of_sums
from trainer.models.build import blank_batch, build_model, shapes_of, try_out
from trainer.models.sizes import trained_weights

LENGTH_BYTES = 4  # of a bag's length
ID_BYTES = 8
COUNT_BYTES = 8  # of the number of ids that a worker asks of an unpooled shard
FLOAT_BYTES = 4
ROW_PASSES = 3  # a row is read for its lookup, and read and written for its update


@dataclass(frozen=True)
class Traffic:
    """The bytes that the workers exchange in one step.

    Each array is [sender, receiver], with what a worker keeps for itself on the diagonal.
    """

    lengths: np.ndarray
    ids: np.ndarray
    gradients: np.ndarray  # of the embeddings, which take the same routes the other way
    all_reduced: int  # the size of the dense model's gradient and of the replicas' gradients

    @property
    def all_to_all_total(self) -> float:
        """What all workers together send to others in the all-to-alls."""
        sent = self.lengths + self.ids + self.gradients + self.gradients.T
        return float(sent.sum() - sent.trace())

    @property
    def all_reduce_total(self) -> float:
        """What all workers together send in a ring all-reduce."""
        workers = len(self.ids)
        return 2 * (workers - 1) * self.all_reduced


class Bandwidth(NamedTuple):
    """Bytes a second that one worker's links carry, in each direction."""

    within_node: float
    between_nodes: float


class Transfer(NamedTuple):
    """What one link carries in a collective, and for how long."""

    bytes: float
    seconds: float


class LinkLoad(NamedTuple):
    """The most bytes that any one worker sends, or receives, over each kind of link."""

    within_node: float
    between_nodes: float

    def bottleneck(self, bandwidth: Bandwidth) -> Transfer:
        """Return the transfer on the link that is busy longest. The links work at the same time."""
        within = Transfer(self.within_node, self.within_node / bandwidth.within_node)
        between = Transfer(self.between_nodes, self.between_nodes / bandwidth.between_nodes)
        return max(within, between, key=lambda transfer: transfer.seconds)


def step_traffic(
    config: Config,
    plan: Plan,
    bag_lengths: Mapping[str, float],
    distinct_ids: Mapping[str, float] | None = None,
) -> Traffic:
    """Work out a step's traffic, taking ids to spread evenly over each table's rows.

    `bag_lengths` is the mean number of ids of each feature. `distinct_ids` is the number of each
    table's distinct ids in one worker's batch, which matters only for unpooled tables. Without it,
    no id is taken to repeat, so their traffic is an upper bound.
    """
    workers = len(plan.machines)
    batch = local_batch_size(config.train.batch_size, workers)
    local_size = node_size(plan.machines)
    unpooled = set(config.input_schema.unpooled)
    features_of = Counter(feature.table for feature in config.features.values())
    ids_of = dict.fromkeys(config.tables, 0.0)
    for name, feature in config.features.items():
        ids_of[feature.table] += batch * bag_lengths[name]

    # Every worker sends a shard's owner the same amount, so these are indexed by the receiver.
    length_bytes = np.zeros(workers)
    ids = np.zeros(workers)
    floats = np.zeros(workers)
    node_floats = np.zeros(workers // local_size)  # of sums that are reduced inside each node first
    for name, placed in plan.tables.items():
        if placed.sharding == "data_parallel":
            continue
        table = config.tables[name]
        bags = batch * features_of[name]
        is_pooled = name not in unpooled
        is_hierarchical = is_pooled and placed.cut_by_rows and 1 < local_size < workers
        sent_ids = ids_of[name]
        if not is_pooled:
            sent_ids = distinct_ids[name] if distinct_ids else min(sent_ids, table.rows)
        for shard in placed.shards:
            shard_ids = sent_ids * len(shard.rows) / table.rows
            ids[shard.worker] += shard_ids
            length_bytes[shard.worker] += LENGTH_BYTES * bags if is_pooled else COUNT_BYTES
            if not is_hierarchical:
                vectors = bags if is_pooled else shard_ids
                floats[shard.worker] += vectors * padded(len(shard.columns))
        if is_hierarchical:
            nodes = list({shard.worker // local_size for shard in placed.shards})
            node_floats[nodes] += bags * padded(table.dim)

    pairs = workers, workers
    dense_floats = trained_weights(config.model_spec)
    gradient_floats = floats + _hierarchical_floats(node_floats, local_size)
    return Traffic(
        lengths=np.broadcast_to(length_bytes, pairs),
        ids=np.broadcast_to(ids * ID_BYTES, pairs),
        gradients=gradient_floats * _exchanged_float_bytes(config, plan),
        all_reduced=FLOAT_BYTES * (dense_floats + _replica_floats(config, plan)),
    )


def all_to_all_load(sent: np.ndarray, machines: Sequence[Machine]) -> LinkLoad:
    """Return the load of an all-to-all of `sent` [sender, receiver] bytes."""
    nodes = np.array([machine.node for machine in machines])
    same_node = nodes[:, None] == nodes

    def busiest(pairs: np.ndarray) -> float:
        return float(max(sent.sum(axis, where=pairs).max() for axis in (0, 1)))

    to_itself = np.eye(len(machines), dtype=bool)
    return LinkLoad(busiest(same_node & ~to_itself), busiest(~same_node))


def all_reduce_load(size: int, machines: Sequence[Machine]) -> LinkLoad:
    """Return the load of all-reducing `size` bytes.

    There is a ring in each node, and the rings between nodes use every worker's network card.
    """
    local_size = node_size(machines)
    nodes = len(machines) // local_size
    return LinkLoad(
        within_node=2 * size * (local_size - 1) / local_size,
        between_nodes=2 * size * (nodes - 1) / nodes / local_size,
    )


def extra_lookup_bytes(config: Config, plan: Plan, bag_lengths: Mapping[str, float]) -> float:
    """Return how many more bytes the busiest worker's kernels move than a lone worker's would.

    The lone worker has the same local batch. Kernels move a row for each id and for each bag, once
    forward and once backward.
    """
    workers = len(plan.machines)
    batch = local_batch_size(config.train.batch_size, workers)
    floats_alone = 0.0
    floats = np.zeros(workers)
    for name, feature in config.features.items():
        table = config.tables[feature.table]
        placed = plan.tables[feature.table]
        floats_alone += batch * (bag_lengths[name] + 1) * table.dim
        bags = batch if placed.sharding == "data_parallel" else batch * workers
        for shard in placed.shards:
            ids_per_bag = bag_lengths[name] * len(shard.rows) / table.rows
            floats[shard.worker] += bags * (ids_per_bag + 1) * len(shard.columns)
    return 2 * FLOAT_BYTES * float(floats.max() - floats_alone)


def least_row_bytes(config: Config, distinct_ids: Mapping[str, float]) -> float:
    """Return the least that any kernels could move for a batch with each table's `distinct_ids`."""
    row_bytes = sum(
        distinct_ids[name] * table.dim * (2 if table.precision == "fp16" else FLOAT_BYTES)
        for name, table in config.tables.items()
    )
    return ROW_PASSES * row_bytes


def matrix_flops(config: Config) -> int:
    """Return the FLOPs of the matrix products in a global batch's forward and backward passes."""
    spec = config.model_spec
    model = build_model(spec)
    samples = 2
    with FlopCounterMode(display=False) as counter:
        logits = try_out(model, spec, blank_batch(shapes_of(spec), samples))
        logits.sum().backward()
    return counter.get_total_flops() // samples * config.train.batch_size


def _hierarchical_floats(node_floats: np.ndarray, local_size: int) -> np.ndarray:
    """Return the floats [sender, receiver] of gradients that reach row shards in two hops.

    `node_floats` [nodes] is what one worker's batch has for each node. A worker sends that to the
    node's worker of its own local rank, which passes what it got from all nodes to its neighbours.
    """
    nodes = len(node_floats)
    node, local_rank = np.divmod(np.arange(nodes * local_size), local_size)
    first_hop = local_rank[:, None] == local_rank
    second_hop = node[:, None] == node
    return node_floats[node] * (first_hop + nodes * second_hop)


def _exchanged_float_bytes(config: Config, plan: Plan) -> int:
    """Return the size of one value of an embedding or its gradient, as it travels."""
    if config.train.exchange == "bf16":
        return torch.bfloat16.itemsize
    device = torch.device(plan.machines[0].device)
    return dtype_of_sums(config.embedding_spec, plan, device).itemsize


def _replica_floats(config: Config, plan: Plan) -> int:
    """Count the replicas' gradients. A row has one more column: whether any worker touched it."""
    return sum(
        table.rows * (padded(table.dim) + 1)
        for name, table in config.tables.items()
        if plan.tables[name].sharding == "data_parallel"
    )
