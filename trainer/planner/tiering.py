"""Decides which tables stay resident on the devices, and shards the rest over host and disk."""

from dataclasses import replace

from trainer.core.errors import UserError
from trainer.core.formatting import format_bytes
from trainer.embeddings.plan import TablePlan, node_size
from trainer.planner.budget import Budget
from trainer.planner.cache_sizing import CACHED_SHARE
from trainer.planner.torchrec_search import shard_by_load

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


def place_in_stores(budget: Budget, resident: list[str]) -> dict[str, TablePlan]:
    """Choose a tier and shards for each table that is not resident.

    Tables with an explicit tier are placed first. On a GPU, the hottest `auto` tables then go to
    host memory while it lasts. The rest go to disk.
    """
    footprint = budget.footprint
    machines = budget.machines
    tables = footprint.config.tables
    placed = {}
    loads = {tier: [0] * len(machines) for tier in ("host", "disk")}
    names = [name for name in _hottest_first(budget) if name not in resident]
    for name in sorted(names, key=lambda name: tables[name].storage == "auto"):
        asked = tables[name].storage
        plan = shard_by_load(name, tables[name], machines, loads["host"])
        shortage = _host_shortage(budget, plan, loads["host"], resident)
        if asked == "host" and shortage:
            raise UserError(shortage)
        index = footprint.host_index(len(plan.shards[0].rows))
        suits_host = footprint.on_gpu and index <= RESERVED_SHARE * budget.capacity and not shortage
        if asked == "host" or (asked == "auto" and suits_host):
            placed[name] = replace(plan, storage="host")
        else:
            plan = shard_by_load(name, tables[name], machines, loads["disk"])
            placed[name] = replace(plan, storage="disk")
        for shard in plan.shards:
            loads[placed[name].storage][shard.worker] += footprint.stored([shard])
    return placed


def _host_shortage(
    budget: Budget, plan: TablePlan, loads: list[int], resident: list[str]
) -> str | None:
    """Return an error message if the table does not fit in some node's RAM beside `loads`."""
    for node, workers in budget.nodes.items():
        needed = budget.footprint.stored([s for s in plan.shards if s.worker in workers])
        allowed = budget.host(node, resident)
        left = allowed - sum(loads[worker] for worker in workers)
        if needed > left:
            name = plan.shards[0].table
            ram = budget.machines[workers[0]].node_memory
            could_rise = needed - left + allowed <= budget.spare_ram(node, resident)
            return (
                f"tables.{name}: with optimizer state it needs {format_bytes(needed)} of a node's "
                f"host memory, and {format_bytes(left)} is left of the {format_bytes(allowed)} "
                f"that tiers may take; the node has {format_bytes(ram)}. "
                f"Set tables.{name}.storage=disk, or "
                f"{'raise storage.host_gb' if could_rise else 'add nodes'}."
            )
    return None


def _hottest_first(budget: Budget) -> list[str]:
    """Return the tables in falling order of ids looked up per byte."""
    footprint = budget.footprint

    def ids_per_byte(name: str) -> float:
        return footprint.ids(footprint.whole_table(name)) / footprint.table(name)

    return sorted(footprint.config.tables, key=lambda name: -ids_per_byte(name))
