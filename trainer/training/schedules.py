"""The schedules of training, as tables of stages, leads and lanes."""

from trainer.config import TrainConfig
from trainer.pipeline.schedule import Row, Schedule

# One batch at a time, on one lane.
SERIAL: Schedule = tuple(
    Row(stage, 0, "compute")
    for stage in (
        "read",
        "copy_in",
        "route",
        "exchange_lengths",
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

# The same arithmetic, with later batches prepared during this one's dense pass. Their exchanges
# come after this batch's embeddings, as collectives run in the order issued. A batch's ids follow
# its lengths by a tick, so that their sizes have reached the host by then.
# fmt: off
SYNC: Schedule = (
    #   stage                  lead  lane
    Row("read",                   6, "reader"),
    Row("look_up",                0, "embedding"),
    Row("exchange_embeddings",    0, "embedding"),
    Row("merge",                  0, "embedding"),
    Row("dense",                  0, "compute"),
    Row("sort_ids",               0, "embedding"),
    Row("exchange_ids",           1, "ids"),
    Row("route",                  2, "ids"),
    Row("exchange_lengths",       2, "ids"),
    Row("exchange_gradients",     0, "embedding"),
    Row("all_reduce",             0, "compute"),
    Row("update_shards",          0, "embedding"),
    Row("update_replicas",        0, "embedding"),
    Row("update_dense",           0, "compute"),
    Row("copy_out",               0, "compute"),
    Row("copy_in",                3, "copy"),
)

# The next batch is looked up during this one's dense pass. Its lookup is issued before this
# batch's update and after the last one's, so it misses exactly one.
SEMI_SYNC: Schedule = (
    Row("read",                   7, "reader"),
    Row("dense",                  0, "compute"),
    Row("look_up",                1, "embedding"),
    Row("exchange_embeddings",    1, "embedding"),
    Row("merge",                  1, "embedding"),
    Row("sort_ids",               0, "embedding"),
    Row("exchange_ids",           2, "ids"),
    Row("route",                  3, "ids"),
    Row("exchange_lengths",       3, "ids"),
    Row("all_reduce",             0, "compute"),
    Row("update_dense",           0, "compute"),
    Row("copy_out",               0, "compute"),
    Row("exchange_gradients",     0, "embedding"),
    Row("update_shards",          0, "embedding"),
    Row("update_replicas",        0, "embedding"),
    Row("copy_in",                4, "copy"),
)

# The dense weights miss the same update, so their all-reduce overlaps the next dense pass too.
SEMI_SYNC_DELAYED: Schedule = (
    Row("read",                   7, "reader"),
    Row("dense",                  0, "compute"),
    Row("copy_out",               0, "compute"),
    Row("update_dense",          -1, "compute"),
    Row("look_up",                1, "embedding"),
    Row("exchange_embeddings",    1, "embedding"),
    Row("merge",                  1, "embedding"),
    Row("sort_ids",               0, "embedding"),
    Row("exchange_ids",           2, "ids"),
    Row("route",                  3, "ids"),
    Row("exchange_lengths",       3, "ids"),
    Row("exchange_gradients",     0, "embedding"),
    Row("all_reduce",             0, "reduce"),
    Row("update_shards",          0, "embedding"),
    Row("update_replicas",        0, "embedding"),
    Row("copy_in",                4, "copy"),
)
# fmt: on


def with_tiers(schedule: Schedule) -> Schedule:
    """Add the stages that bring a batch's rows into the caches, a tick before its lookup.

    They come last in a tick, so that the device has its work before the host waits for the disk.
    """
    (place,) = (n for n, row in enumerate(schedule) if row.stage == "look_up")
    if schedule == SERIAL:
        return (
            *schedule[:place],
            *(Row(stage, 0, "compute") for stage in ("start_clock", "assign")),
            *(Row(stage, 0, "disk") for stage in ("find", "read_ahead", "fetch")),
            Row("swap", 0, "compute"),
            Row("write_back", 0, "disk"),
            *schedule[place:],
        )
    lead = schedule[place].lead
    return (
        *(row._replace(lead=row.lead + (row.lead > lead)) for row in schedule),
        Row("start_clock", lead + 1, "embedding"),
        Row("assign", lead + 2, "ids"),
        Row("find", lead + 2, "disk"),
        Row("read_ahead", lead + 2, "disk reads"),
        Row("fetch", lead + 1, "disk"),
        Row("swap", lead + 1, "prefetch"),
        Row("write_back", lead + 1, "disk"),
    )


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
