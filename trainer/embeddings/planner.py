"""Makes a plan: each table's tier, and then its shards."""

from collections.abc import Mapping, Sequence

from trainer.config import Config
from trainer.embeddings.footprint import Footprint
from trainer.embeddings.plan import CachePlan, Machine, Plan
from trainer.embeddings.sharding import shard_on_devices
from trainer.embeddings.tiering import Tiering, amount
from trainer.errors import UserError

# Tables that fit by their sum may not pack onto the workers. Each attempt leaves more room.
SHARES = (1, 0.9, 0.75, 0.5, 0)


def make_plan(
    config: Config, machines: Sequence[Machine], bag_lengths: Mapping[str, float]
) -> Plan:
    """Plan for workers listed node by node, given the mean number of ids in each feature's bags."""
    on_gpu = machines[0].device == "cuda"
    if not on_gpu and config.optimizer.sparse.name == "adam":
        raise UserError(
            "optimizer.sparse.name: FBGEMM has adam only on a GPU. Use rowwise_adagrad or adagrad."
        )
    footprint = Footprint(config, len(machines), on_gpu, bag_lengths)
    tiering = Tiering(footprint, machines)
    for share in SHARES:
        resident = tiering.resident(share)
        tiered = tiering.place(resident)
        caches, warnings = tiering.caches(tiered, resident, share)
        room = [tiering.room] * len(machines)
        for cache in caches:
            room[cache.worker] -= footprint.on_device(cache)
        placed = shard_on_devices(config, resident, machines, room, bag_lengths)
        if placed is not None:
            tables = {name: placed.get(name) or tiered[name] for name in config.tables}
            return Plan(tuple(machines), tables, tuple(caches), tuple(warnings))
    raise UserError(_does_not_fit(footprint, tiering, resident, caches))


def _does_not_fit(
    footprint: Footprint, tiering: Tiering, resident: list[str], caches: list[CachePlan]
) -> str:
    sizes = {name: footprint.table(name) for name in resident}
    for cache in caches:
        name = max(cache.shards, key=footprint.ids).table
        sizes[name] = sizes.get(name, 0) + footprint.on_device(cache)
    name = max(sizes, key=sizes.__getitem__)
    table, whole = footprint.config.tables[name], tiering.room + tiering.step

    if table.sharding == "data_parallel":
        remedy = f"A data_parallel table needs five times its size: set tables.{name}.sharding=auto"
    elif tiering.step > min(whole, sum(sizes.values())):
        remedy = "Lower train.batch_size, or make the model smaller"
    elif name in resident:
        remedy = f"Set tables.{name}.storage to auto, host or disk"
        if footprint.workers > 1 and table.sharding not in ("auto", "row_wise"):
            remedy += ", or its sharding to row_wise"
    else:
        remedy = f"Lower tables.{name}.cache_rows, or train.batch_size"
    return (
        f"The model does not fit. Each of {footprint.workers} workers may use {amount(whole)} of "
        f"its device's memory, and needs {amount(tiering.step)} for a step. With optimizer state, "
        f"the tables and caches on the devices need {amount(sum(sizes.values()))}, and most of "
        f"that is for tables.{name}: {amount(sizes[name])}. {remedy}; or add machines."
    )
