"""The planner's entry point. It chooses each table's tier, then its shards, and last the caches.

`tiering` decides which tables leave the devices, `torchrec_search` shards those that stay, and
`cache_sizing` spends the memory that is left. The result is an `embeddings.plan.Plan`.
`memory_model` has the sizes that they go by, and `cost_model` what a step then costs.
"""

from collections.abc import Mapping, Sequence

from trainer.config import Config
from trainer.core.errors import UserError
from trainer.core.formatting import format_bytes
from trainer.embeddings.plan import CachePlan, Machine, Needs, Plan
from trainer.planner.budget import Budget
from trainer.planner.cache_sizing import device_caches, size_caches, store_bytes
from trainer.planner.memory_model import Footprint
from trainer.planner.tiering import place_in_stores, resident_tables
from trainer.planner.torchrec_search import shard_on_devices

# Tables whose total fits may still not pack onto the workers. So each attempt lets the resident
# tables fill a smaller share of the devices.
RESIDENT_SHARES = (1, 0.9, 0.75, 0.5, 0.25, 0)


def make_plan(
    config: Config,
    machines: Sequence[Machine],
    bag_lengths: Mapping[str, float],
    pipeline_depth: int,
    train_rows: int | None = None,
) -> Plan:
    """Return a plan for these workers, or raise a `UserError` that says what does not fit.

    `machines` has one item for each worker, node by node. `bag_lengths` is the mean number of ids
    of each feature, and `pipeline_depth` the number of batches that hold cache slots at once.
    With few `train_rows`, less is set aside for the loader.
    """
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
    footprint = Footprint(config, len(machines), on_gpu, bag_lengths, pipeline_depth, train_rows)
    budget = Budget(footprint, machines)
    for share in RESIDENT_SHARES:
        resident = resident_tables(budget, share)
        stored = place_in_stores(budget, resident)
        smallest = [device_caches(footprint, stored, worker, 0) for worker in workers]
        left = [budget.capacity - sum(map(footprint.on_device, caches)) for caches in smallest]
        placed = shard_on_devices(config, resident, machines, left, bag_lengths)
        if placed is not None:
            break
    else:
        all_smallest = [cache for caches in smallest for cache in caches]
        raise UserError(_does_not_fit(budget, resident, all_smallest))

    for table in placed.values():
        for shard in table.shards:
            left[shard.worker] -= len(shard.rows) * footprint.row_layout(shard).device_bytes
    caches, warnings = size_caches(budget, stored, resident, left)
    tables = {name: placed.get(name) or stored[name] for name in config.tables}
    buffers = tuple(budget.buffer(m.node) // len(budget.nodes[m.node]) for m in machines)
    needs = tuple(
        _needs(budget, left[w], buffers[w], smallest[w], [c for c in caches if c.worker == w])
        for w in workers
    )
    sizes = {name: footprint.table(name) for name in tables}
    return Plan(tuple(machines), tables, buffers, needs, sizes, tuple(caches), tuple(warnings))


def _needs(
    budget: Budget, left: int, buffer: int, smallest: list[CachePlan], caches: list[CachePlan]
) -> Needs:
    """Add up a worker's memory. `left` is what remains beside its tables and `smallest` caches."""
    footprint = budget.footprint
    grown = sum(map(footprint.on_device, caches)) - sum(map(footprint.on_device, smallest))
    host_caches = sum(cache.host_rows * footprint.host_slot(cache.shards[0]) for cache in caches)
    return Needs(
        device=budget.step + budget.capacity - left + grown,
        ram=store_bytes(footprint, caches) + host_caches + buffer + budget.loader,
        disk=sum(footprint.stored(cache.shards) for cache in caches if cache.storage == "disk"),
    )


def _does_not_fit(budget: Budget, resident: list[str], caches: list[CachePlan]) -> str:
    """Return the error message, with a remedy for whatever takes the most device memory."""
    footprint = budget.footprint
    workers = len(budget.machines)
    sizes = {name: footprint.table(name) for name in resident}
    indexes = dict[str, int]()
    for cache in caches:
        name = max(cache.shards, key=lambda shard: len(shard.rows)).table
        sizes[name] = sizes.get(name, 0) + footprint.on_device(cache)
        index = footprint.host_index(cache.rows) if cache.storage == "host" else 0
        indexes[name] = indexes.get(name, 0) + index
    name = max(sizes, key=sizes.__getitem__)
    table = footprint.config.tables[name]
    usable = budget.capacity + budget.step

    if table.sharding == "data_parallel":
        remedy = f"A data_parallel table needs five times its size: set tables.{name}.sharding=auto"
    elif budget.step > min(usable, sum(sizes.values())):
        remedy = "Lower train.batch_size, or make the model smaller"
        if footprint.config.input_schema.sequences:
            remedy += ", or the sequences' max_length"
    elif name in resident:
        remedy = f"Set tables.{name}.storage to auto, host or disk"
        if workers > 1 and table.sharding not in ("auto", "row_wise"):
            remedy += ", or its sharding to row_wise"
    elif 2 * indexes[name] > sizes[name]:
        remedy = f"A host table's index is on the device: set tables.{name}.storage=disk"
    else:
        remedy = f"Lower tables.{name}.cache_rows, or train.batch_size"
    each = f"Each of {workers} workers" if workers > 1 else "The worker"
    return (
        f"The model does not fit. {each} may use {format_bytes(usable)} of its device's memory, "
        f"and needs {format_bytes(budget.step)} for a step. With optimizer state, the tables and "
        f"caches on the devices need {format_bytes(sum(sizes.values()))}. The largest part is for "
        f"tables.{name}: {format_bytes(sizes[name])}. {remedy}; or add machines."
    )
