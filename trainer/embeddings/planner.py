"""Asks TorchRec's planner for a plan. This is the only module that imports TorchRec."""

import logging
from collections.abc import Mapping, Sequence
from typing import get_args

import torch

import trainer.embeddings.fbgemm  # noqa: F401

# isort: split
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ParameterSharding
from torchrec.optim import RowWiseAdagrad

from trainer.config import Config
from trainer.data.reader import local_batch_size
from trainer.embeddings.config import Sharding, TableConfig
from trainer.embeddings.plan import Machine, Plan, Shard, TablePlan, node_size, padded
from trainer.errors import UserError

# The rest of a worker's memory is for the dense model, its activations and the batches in flight.
TABLE_SHARE = 0.85
# Every step passes over the whole of a data-parallel table, so only small ones are made so unasked.
MAX_AUTO_REPLICA_BYTES = 2**22
# The temporaries of such a pass, which TorchRec does not count.
REPLICA_COPIES = 5

_OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rowwise_adagrad": RowWiseAdagrad,
    "adam": torch.optim.Adam,
}

# The planner warns of this for every data-parallel table, which rightly has none.
logging.getLogger().addFilter(lambda record: "Sharding spec not found" not in str(record.msg))


class _Sharder(EmbeddingBagCollectionSharder):
    def sharding_types(self, compute_device_type: str) -> list[str]:
        """TorchRec hides the row-wise types on CPU."""
        return list(get_args(Sharding))


def make_plan(
    config: Config, machines: Sequence[Machine], bag_lengths: Mapping[str, float]
) -> Plan:
    """Plan for workers listed node by node, given the mean number of ids in each feature's bags."""
    device, workers = machines[0].device, len(machines)
    memory = int(TABLE_SHARE * min(machine.memory for machine in machines))
    if device == "cpu" and config.optimizer.sparse.name == "adam":
        raise UserError(
            "optimizer.sparse.name: FBGEMM has adam only on a GPU. Use rowwise_adagrad or adagrad."
        )
    replicated = [table for table in config.tables.values() if table.sharding == "data_parallel"]
    memory -= sum(REPLICA_COPIES * 4 * table.rows * padded(table.dim) for table in replicated)
    if memory <= 0:
        raise UserError(_does_not_fit(config, workers, 0))

    # Users' names need not be valid names for a module.
    aliases = {name: f"table{index}" for index, name in enumerate(config.tables)}
    model = _meta_model(config, aliases)
    planner = EmbeddingShardingPlanner(
        topology=Topology(
            world_size=workers,
            local_world_size=node_size(machines),
            compute_device=device,
            hbm_cap=memory,
            ddr_cap=memory,
        ),
        batch_size=local_batch_size(config.train.batch_size, workers),
        constraints={
            alias: _constraints(config, name, workers, bag_lengths)
            for name, alias in aliases.items()
        },
        storage_reservation=FixedPercentageStorageReservation(0),
        stats=NoopEmbeddingStats(),
    )
    try:
        (chosen,) = planner.plan(model, [_Sharder()]).plan.values()
    except PlannerError:
        raise UserError(_does_not_fit(config, workers, memory)) from None
    tables = {
        name: _table_plan(name, table, chosen[aliases[name]], workers)
        for name, table in config.tables.items()
    }
    return Plan(tuple(machines), tables)


def _meta_model(config: Config, aliases: dict[str, str]) -> EmbeddingBagCollection:
    tables = [
        EmbeddingBagConfig(
            name=aliases[name],
            num_embeddings=table.rows,
            embedding_dim=padded(table.dim),
            feature_names=[f"{aliases[name]}_{i}" for i in range(len(_features(config, name)))],
        )
        for name, table in config.tables.items()
    ]
    model = EmbeddingBagCollection(tables, device=torch.device("meta"))
    for weights in model.parameters():
        # The planner counts optimizer state by this attribute.
        weights._optimizer_classes = [_OPTIMIZERS[config.optimizer.sparse.name]]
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
    """TorchRec cuts equal shards, in multiples of 4. Aim at one a worker, and never just one."""
    counts = [count for count in range(1, width // 4 + 1) if width // 4 % count == 0]
    count = max(count for count in counts if count <= workers)
    if count == 1 and workers > 1 and len(counts) > 1:
        count = counts[1]
    return width // count


def _table_plan(
    name: str, table: TableConfig, chosen: ParameterSharding, workers: int
) -> TablePlan:
    if chosen.sharding_type == "data_parallel":
        replicas = (Shard(name, w, range(table.rows), range(table.dim)) for w in range(workers))
        return TablePlan("data_parallel", tuple(replicas))
    shards = []
    for worker, spec in zip(chosen.ranks, chosen.sharding_spec.shards, strict=True):
        (row, column), (rows, columns) = spec.shard_offsets, spec.shard_sizes
        if rows:  # a table may have fewer rows than there are workers
            true_columns = range(column, min(column + columns, table.dim))
            shards.append(Shard(name, worker, range(row, row + rows), true_columns))
    return TablePlan(chosen.sharding_type, tuple(shards))


def _does_not_fit(config: Config, workers: int, memory: int) -> str:
    def gigabytes(table: TableConfig) -> float:
        width = padded(table.dim)
        state = {"sgd": 0, "rowwise_adagrad": 1, "adagrad": width, "adam": 2 * width}
        return 4 * table.rows * (width + state[config.optimizer.sparse.name]) / 1e9

    sizes = {name: gigabytes(table) for name, table in config.tables.items()}
    largest = max(sizes, key=sizes.__getitem__)
    return (
        f"The tables do not fit. With optimizer state they take {sum(sizes.values()):,.1f} GB, "
        f"and each of {workers} workers has {memory / 1e9:,.1f} GB for its shards and their "
        f"lookups. The largest is tables.{largest}: {sizes[largest]:,.1f} GB, with sharding "
        f"{config.tables[largest].sharding}. Lower its rows or dim, or train.batch_size; "
        "split it with `sharding: row_wise`; or add machines."
    )
