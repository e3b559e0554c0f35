"""The schedules of training, as tables of stages, leads and lanes.

In each tick the host issues the rows from top to bottom, each for the batch that is `lead` ahead.
The stages are in `stages`, `tier_stages` and `keyed_stages`. Evaluation runs those rows for which
it has stages.

The eager stages come first, so that the rest of a tick is one graph.
"""

from trainer.core.sections.train import TrainConfig
from trainer.embeddings.plan import LEAST_LOOKAHEAD
from trainer.pipeline.compiler import RUN_AHEAD
from trainer.pipeline.schedule import HOST, LaneKind, LaneSpec, Row, Schedule
from trainer.pipeline.stage import Stage
from trainer.training.keyed_stages import with_keyed_stages
from trainer.training.stages import TRAINING
from trainer.training.tier_stages import with_tier_stages

COPY = LaneSpec("copy", LaneKind.STREAM)
IDS = LaneSpec("ids", LaneKind.STREAM)
EMBEDDING = LaneSpec("embedding", LaneKind.STREAM)
COMPUTE = LaneSpec("compute", LaneKind.STREAM)
REDUCE = LaneSpec("reduce", LaneKind.STREAM)
PREFETCH = LaneSpec("prefetch", LaneKind.STREAM)
DISK = LaneSpec("disk", LaneKind.THREAD)
DISK_READS = LaneSpec("disk reads", LaneKind.THREAD)

# One batch at a time, on one lane.
SERIAL: Schedule = tuple(
    Row(stage, 0, COMPUTE)
    for stage in (
        "read",
        "fit_counts",
        "copy_in",
        "route",
        "agree_on_sizes",
        "fit_sizes",
        "exchange_ids",
        "look_up",
        "exchange_embeddings",
        "merge",
        "dense",
        "sort_ids",
        "exchange_gradients",
        "update_shards",
        "update_replicas",
        "all_reduce",
        "update_dense",
        "copy_out",
    )
)

# The host reads what the workers agree on so many ticks later. It has waited for that tick already.
AGREEMENT_TICKS = RUN_AHEAD + 1

# The same arithmetic, with later batches prepared during this one's dense pass. Their exchanges
# come after this batch's embeddings, as collectives run in the order issued.
# fmt: off
SYNC: Schedule = (
    #   stage                  lead  lane
    Row("read",                   4, HOST),
    Row("fit_counts",             4, HOST),
    Row("copy_in",                4, COPY),
    Row("fit_sizes",              1, HOST),
    Row("look_up",                0, EMBEDDING),
    Row("exchange_embeddings",    0, EMBEDDING),
    Row("merge",                  0, EMBEDDING),
    Row("dense",                  0, COMPUTE),
    Row("sort_ids",               0, EMBEDDING),
    Row("exchange_ids",           1, IDS),
    Row("route",                  4, IDS),
    Row("agree_on_sizes",         4, IDS),
    Row("exchange_gradients",     0, EMBEDDING),
    Row("all_reduce",             0, COMPUTE),
    Row("update_shards",          0, EMBEDDING),
    Row("update_replicas",        0, EMBEDDING),
    Row("update_dense",           0, COMPUTE),
    Row("copy_out",               0, COMPUTE),
)

# The next batch is looked up during this one's dense pass. Its lookup is issued before this
# batch's update and after the last one's, so it misses exactly one.
SEMI_SYNC: Schedule = (
    Row("read",                   5, HOST),
    Row("fit_counts",             5, HOST),
    Row("copy_in",                5, COPY),
    Row("fit_sizes",              2, HOST),
    Row("dense",                  0, COMPUTE),
    Row("look_up",                1, EMBEDDING),
    Row("exchange_embeddings",    1, EMBEDDING),
    Row("merge",                  1, EMBEDDING),
    Row("sort_ids",               0, EMBEDDING),
    Row("exchange_ids",           2, IDS),
    Row("route",                  5, IDS),
    Row("agree_on_sizes",         5, IDS),
    Row("all_reduce",             0, COMPUTE),
    Row("update_dense",           0, COMPUTE),
    Row("copy_out",               0, COMPUTE),
    Row("exchange_gradients",     0, EMBEDDING),
    Row("update_shards",          0, EMBEDDING),
    Row("update_replicas",        0, EMBEDDING),
)

# The dense weights miss the same update, so their all-reduce overlaps the next dense pass too.
SEMI_SYNC_DELAYED: Schedule = (
    Row("read",                   5, HOST),
    Row("fit_counts",             5, HOST),
    Row("copy_in",                5, COPY),
    Row("fit_sizes",              2, HOST),
    Row("dense",                  0, COMPUTE),
    Row("copy_out",               0, COMPUTE),
    Row("update_dense",          -1, COMPUTE),
    Row("look_up",                1, EMBEDDING),
    Row("exchange_embeddings",    1, EMBEDDING),
    Row("merge",                  1, EMBEDDING),
    Row("sort_ids",               0, EMBEDDING),
    Row("exchange_ids",           2, IDS),
    Row("route",                  5, IDS),
    Row("agree_on_sizes",         5, IDS),
    Row("exchange_gradients",     0, EMBEDDING),
    Row("all_reduce",             0, REDUCE),
    Row("update_shards",          0, EMBEDDING),
    Row("update_replicas",        0, EMBEDDING),
)
# fmt: on


def with_peers(schedule: Schedule) -> Schedule:
    """Add the stages by which several workers agree on a batch's counts before it is copied in."""
    if _is_serial(schedule):
        added = Row("copy_counts", 0, COMPUTE), Row("agree_on_counts", 0, COMPUTE)
        return _inserted(schedule, "fit_counts", *added)
    read, *rest = schedule
    lead = read.lead + AGREEMENT_TICKS
    rows = read._replace(lead=lead), Row("copy_counts", lead, COPY), *rest
    return _inserted(rows, "agree_on_sizes", Row("agree_on_counts", lead, IDS))


def with_tiers(schedule: Schedule, lookahead: int = LEAST_LOOKAHEAD) -> Schedule:
    """Add the stages that bring a batch's rows into the caches, a tick before its lookup.

    Its slots are assigned `lookahead` ticks before the lookup, and the disk's reads start then.
    These stages come last in a tick, so that the device has work while the host waits for the disk.
    """
    if _is_serial(schedule):
        return _inserted(
            schedule,
            "look_up",
            *(Row(stage, 0, COMPUTE) for stage in ("start_clock", "make_room", "assign")),
            *(Row(stage, 0, DISK) for stage in ("find", "read_ahead", "fetch")),
            Row("swap", 0, COMPUTE),
            Row("write_back", 0, DISK),
        )
    (lead,) = (row.lead for row in schedule if row.stage == "look_up")
    early = lead + lookahead
    # What precedes the lookup moves further ahead, as a shard learns its ids from their exchange.
    ahead = tuple(x._replace(lead=x.lead + lookahead) if x.lead > lead else x for x in schedule)
    return (
        *_inserted(ahead, "fit_sizes", Row("make_room", early, IDS)),
        Row("start_clock", lead + 1, EMBEDDING),
        Row("assign", early, IDS),
        Row("swap", lead + 1, PREFETCH),
        Row("write_back", lead + 1, DISK),
        Row("find", early, DISK),
        Row("read_ahead", early, DISK_READS),
        Row("fetch", lead + 2, DISK),
    )


def with_keyed_tables(schedule: Schedule) -> Schedule:
    """Add the stages of keyed tables. Several workers agree on the keys that they will exchange."""
    rows = {row.stage: row for row in schedule}
    look_up = rows["look_up"]
    # A cache's index runs ahead with `assign`, and knows a batch's rows for two ticks after that.
    placed = max(rows.get("assign", look_up).lead - LEAST_LOOKAHEAD, look_up.lead)
    resets = Row("place_rows", placed, look_up.lane), look_up._replace(stage="reset_rows")
    schedule = _inserted(schedule, "look_up", *resets)
    if _is_serial(schedule):
        stages = "route_keys", "agree_on_keys", "fit_keys", "reserve_keys", "admit", "evict"
        added = (Row(stage, 0, COMPUTE) for stage in (*stages, "grow_tables"))
        return _inserted(schedule, "route", *added)
    lead = rows["route"].lead
    early = lead + AGREEMENT_TICKS * ("agree_on_counts" in rows)
    before_route = "read", "copy_counts", "agree_on_counts", "fit_counts", "copy_in"
    schedule = tuple(
        row._replace(lead=row.lead + early - lead) if row.stage in before_route else row
        for row in schedule
    )
    on_host = (
        Row("grow_tables", lead - AGREEMENT_TICKS, HOST),
        Row("evict", lead - 1, IDS),
        Row("fit_keys", lead, HOST),
        Row("reserve_keys", lead, IDS),
    )
    on_device = Row("route_keys", early, IDS), Row("agree_on_keys", early, IDS)
    schedule = _inserted(schedule, "fit_sizes", *on_host)
    return _inserted(schedule, "route", *on_device, Row("admit", lead, IDS))


def _is_serial(schedule: Schedule) -> bool:
    return not any(row.lead for row in schedule)


def _inserted(schedule: Schedule, before: str, *rows: Row) -> Schedule:
    index = [row.stage for row in schedule].index(before)
    return (*schedule[:index], *rows, *schedule[index:])


def rows_for(schedule: Schedule, stages: tuple[Stage, ...]) -> Schedule:
    """Drop the rows of stages that a run does without, such as the updates in an evaluation.

    A row that names no stage of any run stays, for the checker to refuse.
    """
    keyed = with_keyed_stages(TRAINING, training=True, peers=True)
    every_stage = with_tier_stages(keyed, depth=1, disk=True)
    unused = {stage.name for stage in every_stage} - {stage.name for stage in stages}
    return tuple(row for row in schedule if row.stage not in unused)


def batches_held(schedule: Schedule) -> int:
    """Return how many batches have slots at once, from the one swapped in to the one updated."""
    leads = {row.stage: row.lead for row in with_tiers(schedule)}
    return leads["swap"] - leads["update_shards"] + 1


def pipeline_depth(train: TrainConfig) -> int:
    """Return how many batches the planner must leave room for in each cache."""
    return batches_held(schedule_for(train))


def schedule_for(train: TrainConfig) -> Schedule:
    if train.semi_sync.delay_dense:
        return SEMI_SYNC_DELAYED
    return {"serial": SERIAL, "sync": SYNC, "semi_sync": SEMI_SYNC}[train.pipeline]
