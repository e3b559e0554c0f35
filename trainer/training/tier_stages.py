"""The stages that a step gains when tables live in host memory or on disk.

Such a table has a cache on the device. Before a batch is looked up, its ids are assigned cache
slots, and the rows that miss are swapped in. Rows on disk are read ahead into the host cache, and
pass through a scratch pad in host memory on their way in and on their way out.
"""

from dataclasses import replace

from torch import Tensor

from trainer.embeddings.sharding.collection import AllBags
from trainer.embeddings.storage.caches import AllMoves
from trainer.embeddings.storage.disk.store import Fetched, Found
from trainer.pipeline.clock import Moment, now
from trainer.pipeline.stage import Pool, Stage, State, stage
from trainer.runtime.cuda_graph import to_host
from trainer.training.stages import RESULTS, SHARDS, StepContext, look_up, made_eager

CACHE_INDEX = State("cache_index")  # which row is in which slot
HOST_STORE = State("host")
DISK_STORE = State("disk")

# A batch holds its slots from its swap until its update is done.
SLOTS = Pool("slots")
# A batch holds it from its fetch until the rows that it evicted are written back. So the next
# batch's fetch also finds the disk store up to date.
SCRATCH_PAD = Pool("scratch_pad")


@stage(writes=["idle_at"])
def start_clock(context: StepContext) -> Moment:
    """Note when the lookup's lane is free. From then until `ready_at`, it stalls for rows."""
    return now(context.device)


@stage(changes=[CACHE_INDEX], eager=True)
def make_room(context: StepContext, bags: AllBags) -> None:
    """Do the host's part of `assign`, for which it needs only the bags' capacities."""
    context.tables.caches.make_room([[len(x.ids) for x in of_groups] for of_groups in bags])


@stage(writes=["slot_bags", "moves"], changes=[CACHE_INDEX], views={"slot_bags": "bags"})
def assign(context: StepContext, bags: AllBags) -> tuple[AllBags, AllMoves]:
    """Return the bags with slots in place of ids, and the moves that will fill those slots."""
    return context.tables.caches.assign(bags, training=context.training)


@stage(writes=["found"], changes=[DISK_STORE])
def find(context: StepContext, moves: AllMoves) -> list[Found]:
    """Locate the missing rows, and give them records in the host cache until their fetch."""
    return context.tables.caches.find(moves)


@stage(writes=["bytes_read"])
def read_ahead(context: StepContext, found: list[Found]) -> list[Tensor]:
    """Fill those records from disk. No other stage touches them before this batch's fetch."""
    return context.tables.caches.read_ahead(found)


@stage(writes=["fetched"], changes=[DISK_STORE], views={"fetched": "found"}, takes={SCRATCH_PAD: 1})
def fetch(context: StepContext, found: list[Found], bytes_read: list[Tensor]) -> list[Fetched]:
    """Fill the scratch pad, now that earlier batches have written their rows back."""
    return context.tables.caches.fetch(found, bytes_read)


@stage(writes=["on_disk"], changes=[DISK_STORE], holds=[SCRATCH_PAD])
def write_back(context: StepContext, evicted: list[Fetched]) -> Tensor:
    return context.tables.caches.write_back(evicted)


def _swap_with_host(depth: int) -> Stage:
    @stage(writes=["ready_at", "swapped"], changes=[HOST_STORE], takes={SLOTS: depth})
    def swap(context: StepContext, moves: AllMoves) -> tuple[Moment, list[Tensor]]:
        swapped = [*map(to_host, context.tables.caches.swap(moves))]
        return now(context.device), swapped

    return swap


def _swap_with_host_and_disk(depth: int) -> Stage:
    @stage(
        writes=["ready_at", "swapped", "evicted"],
        changes=[HOST_STORE],
        views={"evicted": "fetched"},
        takes={SLOTS: depth},
        holds=[SCRATCH_PAD],
    )
    def swap(
        context: StepContext, moves: AllMoves, fetched: list[Fetched]
    ) -> tuple[Moment, list[Tensor], list[Fetched]]:
        swapped = [*map(to_host, context.tables.caches.swap(moves, fetched))]
        return now(context.device), swapped, fetched

    return swap


def with_tier_stages(stages: tuple[Stage, ...], depth: int, disk: bool) -> tuple[Stage, ...]:
    """Add the tiers' stages to a step's, for caches in which `depth` batches have slots at once."""
    stages = (*map(_on_slots, stages), start_clock, make_room, assign)
    if not disk:
        return (*stages, _swap_with_host(depth))
    moving = find, read_ahead, fetch, _swap_with_host_and_disk(depth), write_back
    # The host counts the rows that go to and from the disk.
    return made_eager((*stages, *moving), "assign", "swap")


def tier_results(disk: bool) -> tuple[str, ...]:
    """Return what the caller gets from each batch: `RESULTS`, and then the tiers' statistics."""
    results = (*RESULTS, "idle_at", "ready_at", "swapped")
    return (*results, "on_disk") if disk else results


def _on_slots(declared: Stage) -> Stage:
    """Return the stage as it is when the shards' backends work on cache slots."""
    if declared == look_up:
        views = dict(declared.views) | {"lookups": "slot_bags"}
        declared = replace(declared, reads=("slot_bags", "indices"), views=tuple(views.items()))
    if SHARDS in declared.uses + declared.changes:
        declared = replace(declared, holds=(SLOTS,))
    return declared
