"""The planner's entry point. It chooses each table's tier, then its shards, and last the caches.

`tiering` decides which tables leave the devices, `search` chooses shardings and workers, and
`cache_sizing` spends the memory that is left. The result is an `embeddings.plan.Plan`.
`memory_model` has the sizes that they go by, and `costs` the times.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby, starmap

import numpy as np

from trainer.config import Config
from trainer.core.errors import UserError
from trainer.core.formatting import format_bytes
from trainer.data.id_statistics import IdStatistics
from trainer.embeddings.plan import (
    LEAST_LOOKAHEAD,
    CachePlan,
    Machine,
    Needs,
    Plan,
    TablePlan,
    node_size,
)
from trainer.planner.budget import Budget
from trainer.planner.cache_sizing import (
    affordable_lookahead,
    lookahead_costs,
    size_caches,
    smallest_caches,
    store_bytes,
    useful_lookahead,
)
from trainer.planner.costs.step_time import CostModel
from trainer.planner.cuts import Cut
from trainer.planner.memory_model import DISK_BUFFER_BYTES, Footprint
from trainer.planner.search.mixes import Search
from trainer.planner.search.options import Option, OptionFactory
from trainer.planner.search.placement import Capacity
from trainer.planner.tiering import place_in_stores, resident_tables

# Tables whose total fits may still not pack onto the workers. So each attempt lets the resident
# tables fill a smaller share of the devices.
RESIDENT_SHARES = (1, 0.9, 0.75, 0.5, 0.25, 0)
# Nor would tables that are given to single nodes pack into the whole host budget. They may fill the
# first share of it, and the second in a last attempt.
HOST_SHARES = (0.85, 0.4)


def make_plan(
    config: Config,
    machines: Sequence[Machine],
    statistics: IdStatistics,
    pipeline_depth: int,
    train_rows: int | None = None,
) -> Plan:
    """Return a plan for these workers, or raise a `UserError` that says what does not fit.

    `machines` has one item for each worker, node by node. `pipeline_depth` is the number of
    batches that hold cache slots at once. With few `train_rows`, less is set aside for the loader.
    """
    on_gpu = machines[0].device == "cuda"
    if not on_gpu and config.optimizer.sparse.name == "adam":
        raise UserError(
            "optimizer.sparse.name: tables get adam only on a GPU. Use rowwise_adagrad or adagrad. "
            "A model that was trained with adam gets there through run.init_from."
        )
    if not on_gpu and config.optimizer.sparse.stochastic_rounding:
        raise UserError(
            "optimizer.sparse.stochastic_rounding: it works only on a GPU. Set it to false."
        )
    footprint = Footprint(config, len(machines), on_gpu, statistics, pipeline_depth, train_rows)
    budget = Budget(footprint, machines)
    costs = CostModel(footprint, machines)
    options = OptionFactory(budget, costs)
    for resident, host_share in _attempts(budget):
        stored = place_in_stores(budget, resident)
        choices = {name: options.of_resident(name) for name in resident}
        plans = [_plan(budget, costs, choices, stored)]
        # Only a whole plan shows what its caches miss, so one is made for each way.
        if stored and len(machines) > 1:
            has_hierarchy = costs.counter.has_hierarchy
            looser = place_in_stores(budget, resident, host_share) if has_hierarchy else stored
            with suppress(UserError):  # a node is short of RAM, which a later attempt may mend
                plans.append(_plan(budget, costs, choices | options.of_stored(looser), looser))
        fitting = list(filter(None, plans))
        if len(fitting) > 1:
            return min(fitting, key=lambda plan: costs.predict(plan).device)
        if fitting:
            return fitting[0]
    raise UserError(_does_not_fit(budget, costs, resident, stored))


def still_fits(
    config: Config,
    plan: Plan,
    statistics: IdStatistics,
    pipeline_depth: int,
    train_rows: int | None,
) -> bool:
    """Return whether each table can stay where it is, now that keyed ones hold more rows."""
    machines = plan.machines
    on_gpu = machines[0].device == "cuda"
    footprint = Footprint(config, len(machines), on_gpu, statistics, pipeline_depth, train_rows)
    budget = Budget(footprint, machines)
    costs = CostModel(footprint, machines)
    tables = {}
    for name, placed in plan.tables.items():
        cut = costs.counter.cut(name, placed.sharding, placed.by_rows)
        tables[name] = cut.on((shard.worker for shard in placed.shards), placed.storage)
    resident = [name for name, placed in tables.items() if placed.storage == "device"]
    has_host_tables = any(placed.storage == "host" for placed in tables.values())
    if has_host_tables and _host_left(budget, tables, resident).min() + DISK_BUFFER_BYTES < 0:
        return False
    return min(_left(budget, costs, tables)) >= 0


def _attempts(budget: Budget) -> Iterator[tuple[list[str], float]]:
    """Yield ever fewer tables to keep on the devices, each time with a share of the host budget."""
    usual, last = HOST_SHARES
    for resident, _ in groupby(resident_tables(budget, share) for share in RESIDENT_SHARES):
        yield resident, usual
    yield resident, last


def _plan(
    budget: Budget, costs: CostModel, choices: dict[str, list[Option]], stored: dict[str, TablePlan]
) -> Plan | None:
    """Return the best plan found, or None if the devices are too small.

    Tables that have no `choices` stay as they are in `stored`.
    """
    footprint = budget.footprint
    machines = budget.machines
    resident = [name for name in choices if name not in stored]
    tables = {name: plan for name, plan in stored.items() if name not in choices}
    cuts = (costs.counter.cut(name, plan.sharding) for name, plan in tables.items())
    if _steps_on_shards(footprint, cuts) > len(machines) * budget.capacity:
        return None  # which is quicker to tell than what their caches take
    if choices:
        work = costs.counter.of_tables(tables)
        capacity = Capacity(
            node_size(machines),
            device_bytes=np.array(_left(budget, costs, tables), dtype=float),
            host_bytes=_host_left(budget, tables, resident),
            busy_seconds=work @ costs.prices,
        )
        best = Search(list(choices.values()), capacity, costs, work).best()
        if not best:
            return None
        for option, workers in zip(best.options, best.workers, strict=True):
            tables[option.cut.name] = option.cut.on(workers.tolist(), option.storage)
    tables = {name: tables[name] for name in footprint.config.tables}
    left = _left(budget, costs, tables)
    if min(left) < 0:
        return None

    stored = {name: tables[name] for name in stored}
    smallest = smallest_caches(footprint, stored)
    per_batch = lookahead_costs(footprint, stored)

    def left_with(lookahead: int) -> list[int]:
        more = lookahead - LEAST_LOOKAHEAD
        return [free - more * cost for free, cost in zip(left, per_batch, strict=True)]

    lookahead = affordable_lookahead(stored, per_batch, left)
    caches, warnings = size_caches(budget, stored, resident, left_with(lookahead))
    lookahead = min(lookahead, useful_lookahead(footprint, caches))
    by_worker: list[list[CachePlan]] = [[] for _ in machines]
    for cache in caches:
        by_worker[cache.worker].append(cache)
    buffers = tuple(budget.buffer(m.node) // len(budget.nodes[m.node]) for m in machines)
    needs = tuple(
        _needs(budget, *of_worker)
        for of_worker in zip(left_with(lookahead), buffers, smallest, by_worker, strict=True)
    )
    sizes = {name: footprint.table(name) for name in tables}
    schema = footprint.config.input_schema
    return Plan(
        tuple(machines),
        tables,
        buffers,
        tuple(budget.spare_on_device(of_worker.device) for of_worker in needs),
        needs,
        sizes,
        tuple(caches),
        tuple(warnings),
        keyed=tuple(schema.keyed),
        unpooled=tuple(schema.unpooled),
        lookahead=lookahead,
    )


def _host_left(budget: Budget, tables: dict[str, TablePlan], resident: list[str]) -> np.ndarray:
    """Return each worker's even share [workers] of the host budget that these tables leave.

    Any worker may come to need the buffers of disk tables.
    """
    taken = np.full(len(budget.machines), float(DISK_BUFFER_BYTES))
    for plan in tables.values():
        if plan.storage == "host":
            for shard in plan.shards:
                taken[shard.worker] += budget.footprint.stored([shard])
    left = np.zeros_like(taken)
    for node, workers in budget.nodes.items():
        left[workers] = (budget.host(node, resident) - taken[workers].sum()) // len(workers)
    return left


def _steps_on_shards(footprint: Footprint, cuts: Iterable[Cut]) -> int:
    """Return what a step takes on all shards of these cuts together, beyond `Footprint.step`."""
    return sum(footprint.step_on_shard(cut) * cut.shards for cut in cuts)


def _left(budget: Budget, costs: CostModel, tables: dict[str, TablePlan]) -> list[int]:
    """Return the bytes that each device has left beside these tables and their smallest caches."""
    footprint = budget.footprint
    stored = {name: plan for name, plan in tables.items() if plan.storage != "device"}
    smallest = smallest_caches(footprint, stored)
    left = [budget.capacity - sum(map(footprint.on_device, caches)) for caches in smallest]
    everywhere = 0
    for name, plan in tables.items():
        cut = costs.counter.cut(name, plan.sharding, plan.by_rows)
        in_a_step = footprint.step_on_shard(cut)
        everywhere += footprint.step_everywhere(cut)
        for shard in plan.shards:
            left[shard.worker] -= in_a_step + (0 if name in stored else footprint.resident(shard))
    return [size - everywhere for size in left]


def _needs(
    budget: Budget, left: int, buffer: int, smallest: list[CachePlan], caches: list[CachePlan]
) -> Needs:
    """Add up a worker's memory. `left` is what remains beside its tables and `smallest` caches."""
    footprint = budget.footprint
    grown = sum(map(footprint.on_device, caches)) - sum(map(footprint.on_device, smallest))
    host_caches = sum(cache.host_rows * footprint.host_slot(cache.shards[0]) for cache in caches)
    return Needs(
        device=budget.step + budget.capacity - left + grown,
        ram=store_bytes(footprint, caches) + host_caches + buffer + budget.beside_tables,
        disk=sum(footprint.stored(cache.shards) for cache in caches if cache.storage == "disk"),
    )


def _does_not_fit(
    budget: Budget, costs: CostModel, resident: list[str], stored: dict[str, TablePlan]
) -> str:
    """Return the error message, with a remedy for whatever takes the most device memory."""
    footprint = budget.footprint
    workers = len(budget.machines)
    sizes = {name: footprint.table(name) for name in resident}
    indexes = dict[str, int]()
    for cache in chain.from_iterable(smallest_caches(footprint, stored)):
        name = max(cache.shards, key=lambda shard: len(shard.rows)).table
        sizes[name] = sizes.get(name, 0) + footprint.on_device(cache)
        index = footprint.host_index(cache.rows) if cache.storage == "host" else 0
        indexes[name] = indexes.get(name, 0) + index
    name = max(sizes, key=sizes.__getitem__)
    table = footprint.config.tables[name]
    usable = budget.capacity + budget.step
    # Of all shardings, `table_wise` takes the least for a step.
    asked = {name: footprint.config.tables[name].sharding for name in resident}
    shardings = {name: "table_wise" if x == "auto" else x for name, x in asked.items()}
    shardings |= {name: plan.sharding for name, plan in stored.items()}
    in_steps = _steps_on_shards(footprint, starmap(costs.counter.cut, shardings.items()))

    if table.sharding == "data_parallel":
        remedy = f"A data_parallel table needs four times its size: set tables.{name}.sharding=auto"
    elif in_steps > max(sum(sizes.values()), workers * budget.step):
        remedy = (
            f"The shards would take {format_bytes(in_steps)} more for the global batch's ids and "
            "embeddings. Lower train.batch_size, or cut fewer tables by rows"
        )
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
