"""Which tables leave the device, and for which tier."""

from dataclasses import replace

from trainer.core.errors import UserError
from trainer.core.formatting import amount
from trainer.embeddings.plan import TablePlan, node_size
from trainer.planner.budget import Budget
from trainer.planner.cache_sizing import CACHED_SHARE
from trainer.planner.torchrec_search import shard_by_load

# Of a device's room: the most that `auto` keeps for one table's cache, or its rows' places.
RESERVED_SHARE = 0.05
CPU_PROCESS_BYTES = 10**9  # of a worker with no tables


def resident_tables(budget: Budget, share: float) -> list[str]:
    """Return the tables that stay on the device, filling at most this share of the room.

    Those with the most ids for their size stay first.
    """
    footprint = budget.footprint
    room = budget.room
    workers = len(budget.machines)
    tables = footprint.config.tables
    spread = {"table_wise": 1, "table_row_wise": node_size(budget.machines)}

    def off_device(name: str) -> float:
        """What a table still takes of the devices once it has left them."""
        whole = footprint.whole(name)
        reserved = RESERVED_SHARE * room * workers
        rows = min(CACHED_SHARE * len(whole.rows), reserved / footprint.slot(whole))
        rows = max(tables[name].cache_rows or rows, footprint.rows_in_flight([whole]))
        size = min(rows, len(whole.rows)) * footprint.slot(whole)
        if footprint.on_gpu:
            return size + min(footprint.places(len(whole.rows)), reserved)
        return size + footprint.stored([whole]) * (tables[name].storage == "host")

    chosen = [
        name
        for name, table in tables.items()
        if table.storage == "device"
        or table.sharding == "data_parallel"
        or (table.storage == "auto" and footprint.table(name) <= off_device(name))
    ]
    left = workers * (share * room - (0 if footprint.on_gpu else min(CPU_PROCESS_BYTES, room / 4)))
    left -= sum(footprint.table(name) if name in chosen else off_device(name) for name in tables)
    for name in _hottest_first(budget):
        if tables[name].storage == "auto" and name not in chosen:
            size = footprint.table(name)
            reach = spread.get(tables[name].sharding, workers)
            if size - off_device(name) <= left and size <= room * reach:
                chosen.append(name)
                left -= size - off_device(name)
    return [name for name in tables if name in chosen]


def place_in_stores(budget: Budget, resident: list[str]) -> dict[str, TablePlan]:
    """Shard the other tables. Under `auto`, the hottest go to host memory while it lasts."""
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
        few_places = footprint.places(len(plan.shards[0].rows)) <= RESERVED_SHARE * budget.room
        if asked == "host" or (
            asked == "auto" and footprint.on_gpu and few_places and not shortage
        ):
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
    for node, workers in budget.nodes.items():
        needed = budget.footprint.stored([s for s in plan.shards if s.worker in workers])
        allowed = budget.host(node, resident)
        if needed > (left := allowed - sum(loads[worker] for worker in workers)):
            name = plan.shards[0].table
            ram = budget.machines[workers[0]].node_memory
            could_rise = needed - left + allowed <= budget.spare_ram(node, resident)
            return (
                f"tables.{name}: with optimizer state it needs {amount(needed)} of a node's host "
                f"memory, and {amount(left)} is left of the {amount(allowed)} that tiers may take; "
                f"the node has {amount(ram)}. Set tables.{name}.storage=disk, or "
                f"{'raise storage.host_gb' if could_rise else 'add nodes'}."
            )
    return None


def _hottest_first(budget: Budget) -> list[str]:
    footprint = budget.footprint
    names = footprint.config.tables
    return sorted(names, key=lambda n: -footprint.ids(footprint.whole(n)) / footprint.table(n))
