"""Decides which tables stay resident on the devices, and shards the rest over host and disk."""

from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice

from trainer.core.errors import UserError
from trainer.core.formatting import format_bytes
from trainer.core.schema import ShardingType
from trainer.embeddings.plan import Machine, TablePlan, node_size
from trainer.planner.budget import Budget
from trainer.planner.cache_sizing import CACHED_SHARE
from trainer.planner.cuts import Cut

# Of a device's capacity: the most that `auto` reserves for a table's cache, or for its host index.
RESERVED_SHARE = 0.05
CPU_PROCESS_BYTES = 10**9  # of a worker with no tables


def resident_tables(budget: Budget, share: float) -> list[str]:
    """Return the tables that stay on the devices, filling at most `share` of their capacity.

    A table stays if its config requires that, or if its cache would be no smaller than the table.
    Other `auto` tables stay while they fit, those with the most lookups per byte first.
    """
    footprint = budget.footprint
    capacity = budget.capacity
    workers = len(budget.machines)
    tables = footprint.config.tables
    workers_by_sharding = {"table_wise": 1, "table_row_wise": node_size(budget.machines)}

    def if_offloaded(name: str) -> float:
        """Return the device memory that a table would still take in the host or disk tier."""
        whole = footprint.whole_table(name)
        reserved = RESERVED_SHARE * capacity * workers
        rows = min(CACHED_SHARE * len(whole.rows), reserved / footprint.slot(whole))
        rows = max(tables[name].cache_rows or rows, footprint.rows_in_flight([whole]))
        size = min(rows, len(whole.rows)) * footprint.slot(whole)
        if footprint.on_gpu:
            return size + min(footprint.host_index(len(whole.rows)), reserved)
        # On a CPU, the host tier takes the same RAM as the device's tables.
        return size + (footprint.stored([whole]) if tables[name].storage == "host" else 0)

    chosen = [
        name
        for name, table in tables.items()
        if table.storage == "device"
        or table.sharding == "data_parallel"
        or (table.storage == "auto" and footprint.table(name) <= if_offloaded(name))
    ]
    process = 0 if footprint.on_gpu else min(CPU_PROCESS_BYTES, capacity / 4)
    left = workers * (share * capacity - process)
    left -= sum(footprint.table(name) if name in chosen else if_offloaded(name) for name in tables)
    for name in _hottest_first(budget):
        if tables[name].storage == "auto" and name not in chosen:
            size = footprint.table(name)
            max_shards = workers_by_sharding.get(tables[name].sharding, workers)
            if size - if_offloaded(name) <= left and size <= capacity * max_shards:
                chosen.append(name)
                left -= size - if_offloaded(name)
    return [name for name in tables if name in chosen]


def place_in_stores(
    budget: Budget, resident: list[str], host_share: float = 1
) -> dict[str, TablePlan]:
    """Choose a tier and shards for each table that is not resident.

    Tables with an explicit tier are placed first. On a GPU, the hottest `auto` tables then go to
    host memory, until they fill `host_share` of its budget. The rest go to disk. `auto` shards
    row-wise, which spreads both the bytes and the cache misses.
    """
    footprint = budget.footprint
    machines = budget.machines
    tables = footprint.config.tables
    by_default: ShardingType = "row_wise" if len(machines) > 1 else "table_wise"
    allowed = {node: budget.host(node, resident) for node in budget.nodes}
    for_auto = host_share * sum(allowed.values())
    placed = {}
    loads = {tier: [0] * len(machines) for tier in ("host", "disk")}
    names = [name for name in _hottest_first(budget) if name not in resident]
    for name in sorted(names, key=lambda name: tables[name].storage == "auto"):
        table = tables[name]
        sharding = by_default if table.sharding == "auto" else table.sharding
        cut = footprint.cut(name, sharding, node_size(machines))
        plan = cut.on(_least_loaded(cut, machines, loads["host"]), "host")
        shortage = _host_shortage(budget, plan, loads["host"], allowed, resident)
        if table.storage == "host" and shortage:
            raise UserError(shortage)
        index = footprint.host_index(cut.rows)
        size = footprint.stored([footprint.whole_table(name)])
        has_room = not shortage and sum(loads["host"]) + size <= for_auto
        suits_host = footprint.on_gpu and index <= RESERVED_SHARE * budget.capacity and has_room
        if table.storage == "disk" or (table.storage == "auto" and not suits_host):
            plan = cut.on(_least_loaded(cut, machines, loads["disk"]), "disk")
        placed[name] = plan
        for shard in plan.shards:
            loads[plan.storage][shard.worker] += footprint.stored([shard])
    return placed


def _least_loaded(cut: Cut, machines: Sequence[Machine], loads: list[int]) -> list[int]:
    """Return a worker for each place of the cut. `loads` has the bytes that each holds already."""
    workers = len(machines)
    node_loads = Counter[str]()
    for machine, load in zip(machines, loads, strict=True):
        node_loads[machine.node] += load

    def load_from(first: int, count: int = 1) -> tuple[int, int]:
        """Rank `count` workers from `first`: by their node's load, and then by their own.

        A node's workers share its RAM and its disk, but each has a PCIe link of its own.
        """
        return node_loads[machines[first].node], sum(loads[first : first + count])

    if cut.sharding == "column_wise":
        return list(islice(cycle(sorted(range(workers), key=load_from)), cut.places))
    first = min(range(0, workers, cut.places), key=lambda first: load_from(first, cut.places))
    return list(range(first, first + cut.places))


def _host_shortage(
    budget: Budget, plan: TablePlan, loads: list[int], allowed: dict[str, int], resident: list[str]
) -> str | None:
    """Return an error message if the table does not fit in some node's RAM beside `loads`."""
    needs = Counter[str]()
    for shard in plan.shards:
        needs[budget.machines[shard.worker].node] += budget.footprint.stored([shard])
    for node, workers in budget.nodes.items():
        needed = needs[node]
        left = allowed[node] - sum(loads[worker] for worker in workers)
        if needed > left:
            name = plan.shards[0].table
            ram = budget.machines[workers[0]].node_memory
            could_rise = needed - left + allowed[node] <= budget.spare_ram(node, resident)
            return (
                f"tables.{name}: with optimizer state it needs {format_bytes(needed)} of a node's "
                f"host memory, and {format_bytes(left)} is left of the "
                f"{format_bytes(allowed[node])} that tiers may take; the node has "
                f"{format_bytes(ram)}. Set tables.{name}.storage=disk, or "
                f"{'raise storage.host_gb' if could_rise else 'add nodes'}."
            )
    return None


def _hottest_first(budget: Budget) -> list[str]:
    """Return the tables in falling order of ids looked up per byte."""
    footprint = budget.footprint

    def ids_per_byte(name: str) -> float:
        return footprint.ids(footprint.whole_table(name)) / footprint.table(name)

    return sorted(footprint.config.tables, key=lambda name: -ids_per_byte(name))
