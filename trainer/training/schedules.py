"""The schedules of training, as tables of stages, leads and lanes.

In each tick the host issues the rows from top to bottom, each for the batch that is `lead` ahead.
The stages are in `stages`, `tier_stages` and `keyed_stages`. Evaluation runs those rows for which
it has stages.
"""

from trainer.core.sections.train import TrainConfig
from trainer.pipeline.schedule import LaneKind, LaneSpec, Row, Schedule
from trainer.pipeline.stage import Stage
from trainer.training.stages import TRAINING
from trainer.training.tier_stages import with_tier_stages

READER = LaneSpec("reader", LaneKind.THREAD)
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
    Row("read",                   6, READER),
    Row("look_up",                0, EMBEDDING),
    Row("exchange_embeddings",    0, EMBEDDING),
    Row("merge",                  0, EMBEDDING),
    Row("dense",                  0, COMPUTE),
    Row("sort_ids",               0, EMBEDDING),
    Row("exchange_ids",           1, IDS),
    Row("route",                  2, IDS),
    Row("exchange_lengths",       2, IDS),
    Row("exchange_gradients",     0, EMBEDDING),
    Row("all_reduce",             0, COMPUTE),
    Row("update_shards",          0, EMBEDDING),
    Row("update_replicas",        0, EMBEDDING),
    Row("update_dense",           0, COMPUTE),
    Row("copy_out",               0, COMPUTE),
    Row("copy_in",                3, COPY),
)

# The next batch is looked up during this one's dense pass. Its lookup is issued before this
# batch's update and after the last one's, so it misses exactly one.
SEMI_SYNC: Schedule = (
    Row("read",                   7, READER),
    Row("dense",                  0, COMPUTE),
    Row("look_up",                1, EMBEDDING),
    Row("exchange_embeddings",    1, EMBEDDING),
    Row("merge",                  1, EMBEDDING),
    Row("sort_ids",               0, EMBEDDING),
    Row("exchange_ids",           2, IDS),
    Row("route",                  3, IDS),
    Row("exchange_lengths",       3, IDS),
    Row("all_reduce",             0, COMPUTE),
    Row("update_dense",           0, COMPUTE),
    Row("copy_out",               0, COMPUTE),
    Row("exchange_gradients",     0, EMBEDDING),
    Row("update_shards",          0, EMBEDDING),
    Row("update_replicas",        0, EMBEDDING),
    Row("copy_in",                4, COPY),
)

# The dense weights miss the same update, so their all-reduce overlaps the next dense pass too.
SEMI_SYNC_DELAYED: Schedule = (
    Row("read",                   7, READER),
    Row("dense",                  0, COMPUTE),
    Row("copy_out",               0, COMPUTE),
    Row("update_dense",          -1, COMPUTE),
    Row("look_up",                1, EMBEDDING),
    Row("exchange_embeddings",    1, EMBEDDING),
    Row("merge",                  1, EMBEDDING),
    Row("sort_ids",               0, EMBEDDING),
    Row("exchange_ids",           2, IDS),
    Row("route",                  3, IDS),
    Row("exchange_lengths",       3, IDS),
    Row("exchange_gradients",     0, EMBEDDING),
    Row("all_reduce",             0, REDUCE),
    Row("update_shards",          0, EMBEDDING),
    Row("update_replicas",        0, EMBEDDING),
    Row("copy_in",                4, COPY),
)
# fmt: on


def with_tiers(schedule: Schedule) -> Schedule:
    """Add the stages that bring a batch's rows into the caches, a tick before its lookup.

    They come last in a tick, so that the device has its work before the host waits for the disk.
    """
    (index,) = (n for n, row in enumerate(schedule) if row.stage == "look_up")
    if schedule == SERIAL:
        return (
            *schedule[:index],
            *(Row(stage, 0, COMPUTE) for stage in ("start_clock", "assign")),
            *(Row(stage, 0, DISK) for stage in ("find", "read_ahead", "fetch")),
            Row("swap", 0, COMPUTE),
            Row("write_back", 0, DISK),
            *schedule[index:],
        )
    lead = schedule[index].lead
    return (
        # What precedes the lookup moves a tick further ahead, to leave one for the swap.
        *(row._replace(lead=row.lead + 1) if row.lead > lead else row for row in schedule),
        Row("start_clock", lead + 1, EMBEDDING),
        Row("assign", lead + 2, IDS),
        Row("find", lead + 2, DISK),
        Row("read_ahead", lead + 2, DISK_READS),
        Row("fetch", lead + 1, DISK),
        Row("swap", lead + 1, PREFETCH),
        Row("write_back", lead + 1, DISK),
    )


def with_keyed_tables(schedule: Schedule) -> Schedule:
    """Add the stages of keyed tables, each right before the stage that needs it."""
    added = {"copy_in": "admit", "look_up": "reset_rows"}
    rows = []
    for row in schedule:
        if row.stage in added:
            rows.append(row._replace(stage=added[row.stage]))
        rows.append(row)
    return tuple(rows)


def rows_for(schedule: Schedule, stages: tuple[Stage, ...]) -> Schedule:
    """Drop the rows of stages that a run does without, such as the updates in an evaluation.

    A row that names no stage of any run stays, for the checker to refuse.
    """
    every_stage = with_tier_stages(TRAINING, depth=1, disk=True)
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
