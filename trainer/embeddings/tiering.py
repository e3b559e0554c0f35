"""Which tables leave the device, for which tier, and how large their caches are."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from trainer.embeddings.footprint import DISK_BUFFER_BYTES, Footprint
from trainer.embeddings.plan import CachePlan, Machine, Shard, TablePlan, node_size
from trainer.embeddings.sharding import shard_by_load
from trainer.errors import UserError

# Of a worker's device memory. The rest is for libraries, and for what the allocator wastes.
DEVICE_SHARE = 0.85
# Of a node's RAM, unless `storage.host_gb` says otherwise. A CPU's tables and steps take RAM too.
HOST_SHARE = {"cuda": 0.7, "cpu": 0.5}
CACHED_SHARE = 0.1  # of a shard's rows, unless `cache_rows` says otherwise or room is short
MAX_CPU_CACHES = 2**30  # bytes; larger ones cost start-up time, and gain little on a host cache


class Tiering:
    def __init__(self, footprint: Footprint, machines: Sequence[Machine]) -> None:
        self._footprint, self._machines = footprint, machines
        self._config = footprint.config
        self.step = footprint.step()
        # Each worker's bytes for tables and caches.
        self.room = int(DEVICE_SHARE * min(machine.memory for machine in machines)) - self.step
        self._neighbours = Counter(machine.node for machine in machines)

    def resident(self, share: float) -> list[str]:
        """Return the tables that stay on the device, filling at most this share of the room.

        Those with the most ids for their size stay first.
        """
        footprint, tables, workers = self._footprint, self._config.tables, len(self._machines)
        spread = {"table_wise": 1, "table_row_wise": node_size(self._machines)}

        def as_cache(name: str) -> float:
            whole = footprint.whole(name)
            rows = min(CACHED_SHARE * len(whole.rows), 0.05 * self.room / footprint.slot(whole))
            rows = max(tables[name].cache_rows or rows, footprint.rows_in_flight([whole]))
            return min(rows, len(whole.rows)) * footprint.slot(whole)

        chosen = [
            name
            for name, table in tables.items()
            if table.storage == "device"
            or table.sharding == "data_parallel"
            or (table.storage == "auto" and footprint.table(name) <= as_cache(name))
        ]
        left = share * self.room * workers
        left -= sum(footprint.table(n) if n in chosen else as_cache(n) for n in tables)
        for name in self._hottest_first():
            if tables[name].storage == "auto" and name not in chosen:
                size = footprint.table(name)
                room = self.room * spread.get(tables[name].sharding, workers)
                if size - as_cache(name) <= left and size <= room:
                    chosen.append(name)
                    left -= size - as_cache(name)
        return [name for name in tables if name in chosen]

    def place(self, resident: list[str]) -> dict[str, TablePlan]:
        """Shard the other tables. Under `auto`, the hottest go to host memory while it lasts."""
        tables, placed = self._config.tables, {}
        loads = {tier: [0] * len(self._machines) for tier in ("host", "disk")}
        names = [name for name in self._hottest_first() if name not in resident]
        for name in sorted(names, key=lambda name: tables[name].storage == "auto"):
            asked = tables[name].storage
            plan = shard_by_load(name, tables[name], self._machines, loads["host"])
            shortage = self._host_shortage(plan, loads["host"], resident)
            if asked == "host" and shortage:
                raise UserError(shortage)
            if asked == "host" or (asked == "auto" and self._footprint.on_gpu and not shortage):
                placed[name] = replace(plan, storage="host")
            else:
                plan = shard_by_load(name, tables[name], self._machines, loads["disk"])
                placed[name] = replace(plan, storage="disk")
            for shard in plan.shards:
                loads[placed[name].storage][shard.worker] += self._footprint.stored([shard])
        return placed

    def caches(
        self, placed: dict[str, TablePlan], resident: list[str], share: float
    ) -> tuple[list[CachePlan], list[str]]:
        """Return every worker's caches, and warnings."""
        caches, warnings = [], []
        for node in self._neighbours:
            budget = self._host_budget(node, resident)
            workers = [w for w, machine in enumerate(self._machines) if machine.node == node]
            allowed = share * min(self.room / 2, self.room - self._bytes_each(resident))
            if not self._footprint.on_gpu:
                allowed = min(allowed, budget / 4 / len(workers), MAX_CPU_CACHES)
            on_node = [c for w in workers for c in self._device_caches(w, placed, allowed)]
            needed = self._host_bytes(on_node)
            caches += self._with_host_caches(on_node, budget - needed)
            warnings += self._warnings(self._machines[workers[0]], on_node, needed, budget)
        return caches, list(dict.fromkeys(warnings))

    def _device_caches(
        self, worker: int, placed: dict[str, TablePlan], allowed: float
    ) -> list[CachePlan]:
        footprint, tables = self._footprint, self._config.tables
        shards = [s for n in tables if n in placed for s in placed[n].shards if s.worker == worker]
        rows = {s: tables[s.table].cache_rows or int(CACHED_SHARE * len(s.rows)) for s in shards}
        rows = {shard: min(count, len(shard.rows)) for shard, count in rows.items()}
        unset = [shard for shard in shards if not tables[shard.table].cache_rows]
        allowed -= sum(rows[s] * footprint.slot(s) for s in shards if s not in unset)
        sizes = _deal(allowed, [rows[shard] * footprint.slot(shard) for shard in unset])
        rows |= {s: size // footprint.slot(s) for s, size in zip(unset, sizes, strict=True)}

        # On a GPU, one cache for many shards saves launches and gives hot ones more slots. FBGEMM's
        # CPU kernel rounds differently for a table of several features, so there each has its own.
        groups: dict[object, list[Shard]] = defaultdict(list)
        for shard in shards:
            alike = placed[shard.table].storage, len(shard.columns)
            groups[alike if footprint.on_gpu else shard].append(shard)
        caches = []
        for group in groups.values():
            if sum(len(shard.rows) for shard in group) >= 2**62:
                raise UserError(
                    f"tables.{group[0].table}.rows: the {placed[group[0].table].storage} tables "
                    "of one width may have 2^62 rows on a worker. Lower it."
                )
            cached = sum(rows[shard] for shard in group)
            spare = max(footprint.rows_in_flight(group) - cached, 0)
            caches.append(CachePlan(placed[group[0].table].storage, tuple(group), cached, spare))
        return caches

    def _host_bytes(self, caches: list[CachePlan]) -> int:
        """Return the RAM that a node's tiers take, without the host caches of its disk tables."""
        footprint, on_disk = self._footprint, [c for c in caches if c.storage == "disk"]
        buffers = DISK_BUFFER_BYTES * len({cache.worker for cache in on_disk})
        return (
            sum(footprint.stored(cache.shards) for cache in caches if cache.storage == "host")
            + sum(map(footprint.scratch_pad, on_disk))
            + min(buffers, sum(footprint.stored(cache.shards) for cache in on_disk))
            + (0 if footprint.on_gpu else sum(map(footprint.on_device, caches)))
        )

    def _with_host_caches(self, caches: list[CachePlan], room: int) -> list[CachePlan]:
        sizes = [self._footprint.record(cache.shards[0]).bytes + 8 for cache in caches]
        wanted = [c.rows * n * (c.storage == "disk") for c, n in zip(caches, sizes, strict=True)]
        given = zip(caches, _deal(room, wanted), sizes, strict=True)
        return [replace(cache, host_rows=total // size) for cache, total, size in given]

    def _host_budget(self, node: str, resident: list[str]) -> int:
        machine = next(machine for machine in self._machines if machine.node == node)
        most = DEVICE_SHARE * machine.node_memory
        if not self._footprint.on_gpu:
            most -= self._neighbours[node] * (self.step + self._bytes_each(resident))
        asked = self._config.storage.host_gb
        wanted = asked * 1e9 if asked else HOST_SHARE[machine.device] * machine.node_memory
        return max(int(min(wanted, most)), 0)

    def _host_shortage(self, plan: TablePlan, loads: list[int], resident: list[str]) -> str | None:
        for node in dict.fromkeys(self._machines[shard.worker].node for shard in plan.shards):
            here = [w for w, machine in enumerate(self._machines) if machine.node == node]
            needed = self._footprint.stored([s for s in plan.shards if s.worker in here])
            budget = self._host_budget(node, resident)
            if needed > (left := budget - sum(loads[worker] for worker in here)):
                name, ram = plan.shards[0].table, self._machines[here[0]].node_memory
                return (
                    f"tables.{name}: with optimizer state it needs {amount(needed)} of a node's "
                    f"host memory, and {amount(left)} is left of the {amount(budget)} that tiers "
                    f"may take; the node has {amount(ram)}. Set tables.{name}.storage=disk, "
                    "raise storage.host_gb, or add nodes."
                )
        return None

    def _warnings(
        self, machine: Machine, caches: list[CachePlan], needed: int, budget: int
    ) -> list[str]:
        warnings = []
        on_disk = [shard for cache in caches if cache.storage == "disk" for shard in cache.shards]
        if (nominal := self._footprint.stored(on_disk)) > machine.node_disk:
            names = ", ".join(dict.fromkeys(f"tables.{shard.table}" for shard in on_disk))
            warnings.append(
                f"{names}: if every row were touched, a node would keep {amount(nominal)} in "
                f"storage.dir, which has {amount(machine.node_disk)} free. Only touched rows are."
            )
        if needed > budget:
            warnings.append(
                f"storage.host_gb: with the rows of the batches in flight, a node's tiers take "
                f"{amount(needed)}, not {amount(budget)}. Lower cache_rows or train.batch_size."
            )
        return warnings

    def _bytes_each(self, resident: list[str]) -> float:
        return sum(map(self._footprint.table, resident)) / len(self._machines)

    def _hottest_first(self) -> list[str]:
        footprint = self._footprint
        return sorted(
            self._config.tables,
            key=lambda n: -footprint.ids(footprint.whole(n)) / footprint.table(n),
        )


def amount(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.3g} MB"


def _deal(total: float, wanted: list[int]) -> list[int]:
    """Share bytes out evenly, but give none more than it wants."""
    given = [0] * len(wanted)
    for done, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        given[index] = max(min(wanted[index], int(total / (len(wanted) - done))), 0)
        total -= given[index]
    return given
