"""Sizes the caches of host and disk tables: on each device, and in RAM in front of the disk.

Throughout, `stored` has the plans of those tables, and `resident` names the others.
"""

from collections import defaultdict
from dataclasses import replace

from trainer.core.errors import UserError
from trainer.core.formatting import format_bytes
from trainer.data.loader.windows import MAX_COLLATED_BATCHES
from trainer.embeddings.plan import LEAST_LOOKAHEAD, CachePlan, Machine, Shard, TablePlan
from trainer.embeddings.tables.selection import group_key
from trainer.planner.budget import Budget
from trainer.planner.memory_model import DISK_BUFFER_BYTES, Footprint

CACHED_SHARE = 0.1  # of a shard's rows, unless `cache_rows` is set or memory is short
MAX_CPU_CACHES = 2**30  # bytes; larger ones cost start-up time, and gain little on a host cache
# Of the tiers' RAM, for the device's caches on a CPU. They count no uses, so before a disk they are
# worth less than its host cache.
CPU_CACHE_SHARE = {"host": 0.25, "disk": 0.1}
# The most that batches that are read ahead take: of a host cache, and of a device's free bytes.
LOOKAHEAD_SHARE = 1 / 8


def smallest_caches(footprint: Footprint, stored: dict[str, TablePlan]) -> list[list[CachePlan]]:
    """Return each worker's smallest caches that can hold the batches in flight."""
    by_worker = _shards_by_worker(footprint, stored)
    return [_device_caches(footprint, stored, shards, 0) for shards in by_worker]


def _shards_by_worker(footprint: Footprint, stored: dict[str, TablePlan]) -> list[list[Shard]]:
    """Return each worker's shards, in the config's order."""
    by_worker: list[list[Shard]] = [[] for _ in range(footprint.workers)]
    for name in filter(stored.__contains__, footprint.config.tables):
        for shard in stored[name].shards:
            by_worker[shard.worker].append(shard)
    return by_worker


def _device_caches(
    footprint: Footprint, stored: dict[str, TablePlan], shards: list[Shard], allowed: float
) -> list[CachePlan]:
    """Return the caches of a worker's shards. Those without `cache_rows` share `allowed` bytes."""
    tables = footprint.config.tables
    rows = {s: tables[s.table].cache_rows or 0 for s in shards}
    rows |= {s: min(rows[s], len(s.rows)) for s in shards if not tables[s.table].is_keyed}
    unset = [shard for shard in shards if not rows[shard]]
    wanted = [int(CACHED_SHARE * len(s.rows)) * footprint.slot(s) for s in unset]
    sizes = _fair_shares(allowed, wanted)
    rows |= {s: size // footprint.slot(s) for s, size in zip(unset, sizes, strict=True)}

    # On a GPU, similar shards share a cache, which saves launches and gives hot ones more slots.
    # On a CPU each has its own, as FBGEMM's CPU kernel rounds differently for a table of several
    # features. A shard that returns single rows always has its own, as its bags are single ids.
    groups: dict[object, list[Shard]] = defaultdict(list)
    for shard in shards:
        is_keyed = tables[shard.table].is_keyed  # such shards always share, also on the device
        alike = (
            is_keyed,
            stored[shard.table].storage,
            len(shard.columns),
            group_key(footprint.row_layout(shard), shard, "cuda" if footprint.on_gpu else "cpu"),
            footprint.config.embedding_spec.optimizer_of(shard.table).lr,
        )
        returns_rows = shard.table in footprint.unpooled or stored[shard.table].by_rows
        can_share = (footprint.on_gpu or is_keyed) and not returns_rows
        groups[alike if can_share else shard].append(shard)
    caches = []
    for group in groups.values():
        name = group[0].table
        cached = sum(rows[shard] for shard in group)
        spare = max(footprint.rows_in_flight(group) - cached, 0)
        caches.append(CachePlan(stored[name].storage, tuple(group), cached, spare))
        if caches[-1].rows >= 2**62:
            raise UserError(
                f"tables.{name}.rows: a worker's {stored[name].storage} tables of one width must "
                "have fewer than 2^62 rows. Lower it."
            )
    return caches


def size_caches(
    budget: Budget, stored: dict[str, TablePlan], resident: list[str], left: list[int]
) -> tuple[list[CachePlan], list[str]]:
    """Return all workers' caches, and warnings for the user.

    `left` has the bytes that remain on each device beside its tables and its smallest caches.
    """
    footprint = budget.footprint
    caches = []
    warnings = []
    shards = _shards_by_worker(footprint, stored)
    for node, workers in budget.nodes.items():
        allowed = budget.host(node, resident)
        max_per_worker = budget.capacity / 2
        if not footprint.on_gpu:
            smallest = [c for w in workers for c in _device_caches(footprint, stored, shards[w], 0)]
            share = min((CPU_CACHE_SHARE[cache.storage] for cache in smallest), default=0)
            spare = min(share * allowed, allowed - _host_bytes(footprint, smallest))
            max_per_worker = min(spare / len(workers), MAX_CPU_CACHES)
        node_caches = []
        for worker in workers:
            for_caches = min(left[worker], max_per_worker)
            node_caches += _device_caches(footprint, stored, shards[worker], for_caches)

        needed = _host_bytes(footprint, node_caches)
        if needed > budget.spare_ram(node, resident):
            raise UserError(_short_of_ram(footprint, node_caches, budget.spare_ram(node, resident)))
        if needed > allowed:
            warnings.append(
                f"storage.host_gb: a node's tiers take {format_bytes(needed)}, not "
                f"{format_bytes(allowed)}, with their buffers and the rows in flight. That leaves "
                "no host cache. Raise it."
            )
        caches += _with_host_caches(footprint, node_caches, allowed - needed)
        warnings += _disk_warnings(footprint, budget.machines[workers[0]], node_caches)
    return caches, list(dict.fromkeys(warnings))


def lookahead_costs(footprint: Footprint, stored: dict[str, TablePlan]) -> list[int]:
    """Return the bytes that each batch of lookahead beyond the least takes on each device."""
    return list(map(footprint.batch_ahead, _shards_by_worker(footprint, stored)))


def affordable_lookahead(stored: dict[str, TablePlan], costs: list[int], left: list[int]) -> int:
    """Return the longest that the devices have room for, up to what a loader collates at once."""
    if not any(plan.storage == "disk" for plan in stored.values()):
        return LEAST_LOOKAHEAD
    more = min(int(LOOKAHEAD_SHARE * free / cost) for free, cost in zip(left, costs, strict=True))
    return min(LEAST_LOOKAHEAD + more, MAX_COLLATED_BATCHES)


def useful_lookahead(footprint: Footprint, caches: list[CachePlan]) -> int:
    """Return the longest whose rows would not crowd the hot ones out of any host cache.

    It is at least one more than the least, or the disk would idle while a batch is swapped in.
    """
    fitting = [
        int(LOOKAHEAD_SHARE * cache.host_rows / max(footprint.batch_rows(cache), 1))
        for cache in caches
        if 0 < cache.host_rows < cache.rows
    ]
    return LEAST_LOOKAHEAD + max(min(fitting), 1) if fitting else LEAST_LOOKAHEAD


def _host_bytes(footprint: Footprint, caches: list[CachePlan]) -> int:
    """Return the RAM that a node's tiers take, without the host caches of its disk tables."""
    on_cpu = 0 if footprint.on_gpu else sum(map(footprint.on_device, caches))
    return store_bytes(footprint, caches) + on_cpu


def store_bytes(footprint: Footprint, caches: list[CachePlan]) -> int:
    """Return the RAM behind these caches: host tables, and disk scratch pads and I/O buffers."""
    on_disk = [cache for cache in caches if cache.storage == "disk"]
    buffers = DISK_BUFFER_BYTES * len({cache.worker for cache in on_disk})
    return (
        sum(footprint.stored(cache.shards) for cache in caches if cache.storage == "host")
        + sum(map(footprint.scratch_pad, on_disk))
        + min(buffers, sum(footprint.stored(cache.shards) for cache in on_disk))
    )


def _with_host_caches(
    footprint: Footprint, caches: list[CachePlan], allowed: int
) -> list[CachePlan]:
    """Share the `allowed` bytes of RAM among the disk caches, as their `host_rows`."""

    def slot(cache: CachePlan) -> int:
        return footprint.host_slot(cache.shards[0])

    wanted = [cache.rows * slot(cache) if cache.storage == "disk" else 0 for cache in caches]
    shares = zip(caches, _fair_shares(allowed, wanted), strict=True)
    return [replace(cache, host_rows=share // slot(cache)) for cache, share in shares]


def _short_of_ram(footprint: Footprint, caches: list[CachePlan], spare: int) -> str:
    largest = max(caches, key=lambda cache: _host_bytes(footprint, [cache]))
    name = largest.shards[0].table
    remedy = f"Lower tables.{name}.cache_rows, or train.batch_size"
    if largest.storage == "host":
        remedy = f"Set tables.{name}.storage=disk"
    needed = _host_bytes(footprint, caches)
    return (
        f"The model does not fit. A node's tiers need {format_bytes(needed)} of "
        f"RAM, and it can spare {format_bytes(spare)}. The largest part is for tables.{name}: "
        f"{format_bytes(_host_bytes(footprint, [largest]))}. {remedy}; or add nodes."
    )


def _disk_warnings(footprint: Footprint, machine: Machine, caches: list[CachePlan]) -> list[str]:
    shards = [shard for cache in caches if cache.storage == "disk" for shard in cache.shards]
    names = ", ".join(dict.fromkeys(f"tables.{s.table}" for s in shards))
    warnings = []
    nominal = footprint.stored(shards)
    if 2 * nominal > machine.node_disk:  # up to half of a log is dead records
        warnings.append(
            f"{names}: if every row were touched, a node would keep {format_bytes(nominal)}, in "
            f"up to twice that space. storage.dir has {format_bytes(machine.node_disk)} free."
        )
    if shards and machine.file_system in ("tmpfs", "ramfs"):
        warnings.append(
            f"storage.dir is on {machine.file_system}, so the rows of {names} will fill RAM, "
            "beyond storage.host_gb. Choose a folder on a disk."
        )
    return warnings


def _fair_shares(total: float, wanted: list[int]) -> list[int]:
    """Share `total` bytes evenly, giving none more than it wants (max-min fairness)."""
    given = [0] * len(wanted)
    for done, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        given[index] = max(min(wanted[index], int(total / (len(wanted) - done))), 0)
        total -= given[index]
    return given
