"""Makes a plan: each table's tier, then its shards, and last the caches from what is left."""

from collections.abc import Mapping, Sequence

from trainer.config import Config
from trainer.core.errors import UserError
from trainer.core.formatting import amount
from trainer.embeddings.plan import CachePlan, Machine, Needs, Plan
from trainer.planner.budget import Budget
from trainer.planner.cache_sizing import device_caches, size_caches, store_bytes
from trainer.planner.memory_model import Footprint
from trainer.planner.tiering import place_in_stores, resident_tables
from trainer.planner.torchrec_search import shard_on_devices

# Tables that fit by their sum may not pack onto the workers. Each attempt leaves more room.
SHARES = (1, 0.9, 0.75, 0.5, 0.25, 0)


def make_plan(
    config: Config,
    machines: Sequence[Machine],
    bag_lengths: Mapping[str, float],
    pipeline_depth: int,
) -> Plan:
    """Plan for workers listed node by node, given the mean number of ids in each feature's bags."""
    on_gpu = machines[0].device == "cuda"
    workers = range(len(machines))
    if not on_gpu and config.optimizer.sparse.name == "adam":
        raise UserError(
            "optimizer.sparse.name: FBGEMM has adam only on a GPU. Use rowwise_adagrad or adagrad. "
            "A model that was trained with adam gets there through run.init_from."
        )
    if not on_gpu and config.optimizer.sparse.stochastic_rounding:
        raise UserError(
            "optimizer.sparse.stochastic_rounding: FBGEMM has it only on a GPU. Set it to false."
        )
    footprint = Footprint(config, len(machines), on_gpu, bag_lengths, pipeline_depth)
    budget = Budget(footprint, machines)
    for share in SHARES:
        resident = resident_tables(budget, share)
        stored = place_in_stores(budget, resident)
        least = [device_caches(footprint, stored, worker, 0) for worker in workers]
        left = [budget.room - sum(map(footprint.on_device, caches)) for caches in least]
        if (placed := shard_on_devices(config, resident, machines, left, bag_lengths)) is not None:
            break
    else:
        raise UserError(_does_not_fit(budget, resident, [c for caches in least for c in caches]))

    for shard in (shard for table in placed.values() for shard in table.shards):
        left[shard.worker] -= len(shard.rows) * footprint.record(shard).device_bytes
    caches, warnings = size_caches(budget, stored, resident, left)
    tables = {name: placed.get(name) or stored[name] for name in config.tables}
    buffers = tuple(budget.buffer(m.node) // len(budget.nodes[m.node]) for m in machines)
    needs = tuple(
        _needs(budget, left[w], buffers[w], least[w], [c for c in caches if c.worker == w])
        for w in workers
    )
    sizes = {name: footprint.table(name) for name in tables}
    return Plan(tuple(machines), tables, buffers, needs, sizes, tuple(caches), tuple(warnings))


def _needs(
    budget: Budget, left: int, buffer: int, least: list[CachePlan], caches: list[CachePlan]
) -> Needs:
    """`left` is the room beside the worker's tables and its `least` caches."""
    footprint = budget.footprint
    grown = sum(map(footprint.on_device, caches)) - sum(map(footprint.on_device, least))
    cached = sum(cache.host_rows * footprint.host_slot(cache.shards[0]) for cache in caches)
    return Needs(
        device=budget.step + budget.room - left + grown,
        ram=store_bytes(footprint, caches) + cached + buffer,
        disk=sum(footprint.stored(cache.shards) for cache in caches if cache.storage == "disk"),
    )


def _does_not_fit(budget: Budget, resident: list[str], caches: list[CachePlan]) -> str:
    footprint = budget.footprint
    workers = len(budget.machines)
    sizes = {name: footprint.table(name) for name in resident}
    places = dict[str, int]()
    for cache in caches:
        name = max(cache.shards, key=lambda shard: len(shard.rows)).table
        sizes[name] = sizes.get(name, 0) + footprint.on_device(cache)
        places[name] = places.get(name, 0) + footprint.places(cache.rows) * (
            cache.storage == "host"
        )
    name = max(sizes, key=sizes.__getitem__)
    table = footprint.config.tables[name]
    whole = budget.room + budget.step

    if table.sharding == "data_parallel":
        remedy = f"A data_parallel table needs five times its size: set tables.{name}.sharding=auto"
    elif budget.step > min(whole, sum(sizes.values())):
        remedy = "Lower train.batch_size, or make the model smaller" + (
            ", or the sequences' max_length" if footprint.config.inputs.sequences else ""
        )
    elif name in resident:
        remedy = f"Set tables.{name}.storage to auto, host or disk"
        if workers > 1 and table.sharding not in ("auto", "row_wise"):
            remedy += ", or its sharding to row_wise"
    elif 2 * places[name] > sizes[name]:
        remedy = f"A host table's index is on the device: set tables.{name}.storage=disk"
    else:
        remedy = f"Lower tables.{name}.cache_rows, or train.batch_size"
    each = f"Each of {workers} workers" if workers > 1 else "The worker"
    return (
        f"The model does not fit. {each} may use {amount(whole)} of its device's memory, and needs "
        f"{amount(budget.step)} for a step. With optimizer state, the tables and caches on the "
        f"devices need {amount(sum(sizes.values()))}. The largest part is for tables.{name}: "
        f"{amount(sizes[name])}. {remedy}; or add machines."
    )
