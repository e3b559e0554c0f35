"""Cuts tables into shards and assigns them to workers.

TorchRec's planner does this for resident tables, on a meta-device model and without a process
group. Host and disk tables are placed by load. No other module of the trainer imports TorchRec.
"""

import logging
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, get_args

import torch

import trainer.ops.fbgemm  # noqa: F401

# isort: split
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
)
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.proposers import (
    GreedyProposer,
    GridSearchProposer,
    UniformProposer,
)
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ParameterSharding
from torchrec.optim import RowWiseAdagrad

from trainer.config import Config
from trainer.core.schema import ShardingType, TableConfig
from trainer.core.sections.train import local_batch_size
from trainer.embeddings.plan import Machine, Shard, TablePlan, node_size, padded

# Every step all-reduces the whole of a data-parallel table, so `auto` replicates only small ones.
MAX_AUTO_REPLICA_BYTES = 2**22
# TorchRec's grid search tries every mix of sharding types, if there are no more than a limit. Each
# costs a pass over all tables and workers, so the limit has to shrink as those grow.
MAX_MIXES = 10_000
MAX_MIXED_SHARDS = 500_000

_OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rowwise_adagrad": RowWiseAdagrad,
    "adam": torch.optim.Adam,
}

# TorchRec logs this warning for every data-parallel table, though such tables need no spec.
logging.getLogger().addFilter(lambda record: "Sharding spec not found" not in str(record.msg))


class _AllShardingTypes:
    """Mixed into TorchRec's sharders, which are used only for planning."""

    def sharding_types(self, compute_device_type: str) -> list[str]:
        """Offer every type. TorchRec hides the row-wise ones on CPU, and one from sequences."""
        return list(get_args(ShardingType))


class _BagSharder(_AllShardingTypes, EmbeddingBagCollectionSharder):
    pass


class _SequenceSharder(_AllShardingTypes, EmbeddingCollectionSharder):
    pass


class _Enumerator(EmbeddingEnumerator):
    def _filter_sharding_types(self, *arguments: Any) -> list[str]:
        """Sort them. TorchRec takes them from a set, whose order would break ties by chance."""
        return sorted(super()._filter_sharding_types(*arguments), key=get_args(ShardingType).index)


def shard_on_devices(
    config: Config,
    names: list[str],
    machines: Sequence[Machine],
    capacity: list[int],
    bag_lengths: Mapping[str, float],
) -> dict[str, TablePlan] | None:
    """Have TorchRec shard the named tables. Return None if they do not fit.

    `capacity` has the bytes that each worker's device can give them.
    """
    if min(capacity) <= 0:
        return None
    if not names:
        return {}
    workers = len(machines)
    # Users' names need not be valid names for a module.
    aliases = {name: f"table{index}" for index, name in enumerate(names)}
    model = _meta_model(config, aliases)
    topology = Topology(workers, machines[0].device, local_world_size=node_size(machines))
    # Set afterwards: given unequal capacities up front, TorchRec would cut unequal blocks of rows.
    for device, size in zip(topology.devices, capacity, strict=True):
        device.storage.hbm = size if machines[0].device == "cuda" else 0
        device.storage.ddr = size
    batch = local_batch_size(config.train.batch_size, workers)
    constraints = {aliases[n]: _constraints(config, n, workers, bag_lengths) for n in names}
    grid_search = GridSearchProposer(min(MAX_MIXES, MAX_MIXED_SHARDS // (workers * len(names))))
    planner = EmbeddingShardingPlanner(
        topology=topology,
        batch_size=batch,
        constraints=constraints,
        enumerator=_Enumerator(topology, batch, constraints),
        proposer=[
            grid_search,
            GreedyProposer(),
            GreedyProposer(use_depth=False),
            UniformProposer(),
        ],
        storage_reservation=FixedPercentageStorageReservation(0),
        stats=NoopEmbeddingStats(),
    )
    try:
        by_module = planner.plan(model, [_BagSharder(), _SequenceSharder()]).plan
    except PlannerError:
        return None
    chosen = ChainMap(*by_module.values())
    return {n: _table_plan(n, config.tables[n], chosen[aliases[n]], workers) for n in names}


def shard_by_load(
    name: str, table: TableConfig, machines: Sequence[Machine], loads: list[int]
) -> TablePlan:
    """Shard a host or disk table, for which TorchRec has no costs, onto the least loaded workers.

    `loads` has the bytes that each worker already holds in that tier. `auto` shards row-wise, which
    spreads both the bytes and the cache misses.
    """
    workers = len(machines)
    rows = range(table.rows)
    columns = range(table.dim)
    node_loads = Counter[str]()
    for machine, load in zip(machines, loads, strict=True):
        node_loads[machine.node] += load

    def load_from(first: int, count: int = 1) -> tuple[int, int]:
        """Rank `count` workers from `first`: by their node's load, and then by their own.

        A node's workers share its RAM and its disk, but each has a PCIe link of its own.
        """
        return node_loads[machines[first].node], sum(loads[first : first + count])

    sharding = table.sharding
    if sharding == "auto":
        sharding = "row_wise" if workers > 1 else "table_wise"
    if sharding == "column_wise":
        width = _column_shard_width(padded(table.dim), workers)
        owners = cycle(sorted(range(workers), key=load_from))
        cuts = (columns[start : start + width] for start in columns[::width])
        return TablePlan(sharding, tuple(Shard(name, next(owners), rows, cut) for cut in cuts))
    count = {"table_wise": 1, "table_row_wise": node_size(machines), "row_wise": workers}[sharding]
    first = min(range(0, workers, count), key=lambda first: load_from(first, count))
    block = -(-table.rows // count)  # rounded up
    cuts = (rows[start : start + block] for start in rows[::block])
    shards = (Shard(name, worker, cut, columns) for worker, cut in enumerate(cuts, first))
    return TablePlan(sharding, tuple(shards))


def _meta_model(config: Config, aliases: dict[str, str]) -> torch.nn.ModuleList:
    """Build the TorchRec modules that stand for the tables, on the meta device.

    Unpooled tables are costed as sequences. Each gets its own `EmbeddingCollection`, as the tables
    of one collection must have the same width.
    """

    def table_config(kind: Any, name: str) -> Any:
        table = config.tables[name]
        return kind(
            name=aliases[name],
            num_embeddings=table.rows,
            embedding_dim=padded(table.dim),
            data_type=DataType[table.precision.upper()],
            feature_names=[f"{aliases[name]}_{i}" for i in range(len(_features(config, name)))],
        )

    meta = torch.device("meta")
    unpooled = [name for name in config.input_schema.unpooled if name in aliases]
    model = torch.nn.ModuleList(
        EmbeddingCollection([table_config(EmbeddingConfig, name)], meta) for name in unpooled
    )
    bags = [table_config(EmbeddingBagConfig, name) for name in aliases if name not in unpooled]
    if bags:
        model.append(EmbeddingBagCollection(bags, device=meta))
    for weights in model.parameters():
        # The planner counts optimizer state by this attribute.
        weights._optimizer_classes = [_OPTIMIZERS[config.optimizer.sparse.name]]  # type: ignore[attr-defined]
    return model


def _features(config: Config, table: str) -> list[str]:
    return [column for column, feature in config.features.items() if feature.table == table]


def _constraints(
    config: Config, name: str, workers: int, bag_lengths: Mapping[str, float]
) -> ParameterConstraints:
    table = config.tables[name]
    choices: list[str] = [table.sharding]
    if table.sharding == "auto":
        choices = ["table_wise"]
        if workers > 1:
            choices += ["row_wise", "table_row_wise"]
            # Row-wise Adagrad would average over each shard's columns, and learn something else.
            if config.optimizer.sparse.name != "rowwise_adagrad":
                choices.append("column_wise")
            if 4 * table.rows * table.dim <= MAX_AUTO_REPLICA_BYTES:
                choices.append("data_parallel")
    return ParameterConstraints(
        sharding_types=choices,
        compute_kernels=["fused", "dense"],
        min_partition=_column_shard_width(padded(table.dim), workers),
        pooling_factors=[max(bag_lengths[column], 0.01) for column in _features(config, name)],
    )


def _column_shard_width(width: int, workers: int) -> int:
    """Return the width of a table's column shards, which must be equal and a multiple of 4.

    Aim at one shard for each worker. With several workers, make at least two if the width allows.
    """
    counts = [count for count in range(1, width // 4 + 1) if width // 4 % count == 0]
    count = max(count for count in counts if count <= workers)
    if count == 1 and workers > 1 and len(counts) > 1:
        count = counts[1]
    return width // count


def _table_plan(
    name: str, table: TableConfig, chosen: ParameterSharding, workers: int
) -> TablePlan:
    """Convert TorchRec's choice to a `TablePlan`, whose columns leave out the padding."""
    if chosen.sharding_type == "data_parallel":
        replicas = (Shard(name, w, range(table.rows), range(table.dim)) for w in range(workers))
        return TablePlan("data_parallel", tuple(replicas))
    shards = []
    for worker, spec in zip(chosen.ranks, chosen.sharding_spec.shards, strict=True):
        row, column = spec.shard_offsets
        rows, columns = spec.shard_sizes
        if rows:  # a table may have fewer rows than there are workers
            true_columns = range(column, min(column + columns, table.dim))
            shards.append(Shard(name, worker, range(row, row + rows), true_columns))
    return TablePlan(chosen.sharding_type, tuple(shards))
