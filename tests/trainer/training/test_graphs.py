"""Steps in buffers of lasting sizes: as graphs on a GPU, and with their padding on a CPU."""

from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.support import runs
from tests.support.runs import assert_matches_plain, learn, plan_for, run, with_host_rows
from tests.support.samples import (
    PIPELINES,
    RANKERS,
    SEQUENCE,
    SMOOTH,
    UNPOOLED,
    click_config,
    clicks,
    keyed,
    load_splits,
    merged,
    sharded,
    tiered,
)
from trainer.pipeline.capacities import Capacities
from trainer.runtime.cuda_graph import GraphPool
from trainer.training.trainer import Trainer

BATCH = 24
LONG = 170
SHORT = 12
LISTS = ("history", "tags")
# Each kind of exchange.
EXCHANGES = {
    "pooled": {
        "tables": sharded(
            "row_wise", "table_wise", "column_wise", "table_row_wise", exchange="pooled"
        )
    },
    "rows": {
        "tables": sharded(
            "row_wise", "column_wise", "table_wise", "row_wise", exchange="rows", dim=8
        )
    },
    "replicas": {"tables": sharded("data_parallel")},
    "sequences": {
        "tables": sharded("table_wise", "row_wise", "data_parallel"),
        "features": UNPOOLED,
    },
}
EXCHANGES["rows"]["tables"]["tag"]["dim"] = 10  # a second stack, with padding
BRANCHING = {"name": "tests.support.own_models:Branching", "bottom": None, "top": None}
CALM = {name: {"max_rows": None, "ttl_steps": 40} for name in ("user", "item", "tag")}
CONTROLS = {
    "sparse": {"lr": 0.2, "schedule": {"warmup_steps": 30, "decay": "cosine"}},
    "dense": {"lr": 0.05, "clip_norm": 1, "schedule": {"decay": "linear"}},
}


@pytest.fixture(scope="module")
def rough_file(tmp_path_factory):
    """Ordinary batches, but for a bag of 100 times the length, one without ids and a hot id."""

    def changed(table, batch, rows, **values):
        start = batch * BATCH
        part = table[start : start + rows]
        for name, value in values.items():
            column = pa.array([value] * rows, part[name].type)
            part = part.set_column(part.column_names.index(name), name, column)
        return pa.concat_tables([table[:start], part, table[start + rows :]])

    @cache
    def write(steps):
        table = clicks(steps * BATCH - 5, spread=5)
        long = {"history": [f"item-{n}" for n in range(500)], "tags": [*range(30)] * 10}
        table = changed(table, steps // 2, 1, **long, strength=[0.01] * 300)
        nothing = dict.fromkeys([*LISTS, "strength", "user", "item", "flag"])
        table = changed(table, steps // 3, BATCH, **nothing)
        table = changed(table, steps - 3, BATCH, user=7, tags=[3] * 4, strength=[0.5] * 4)
        pq.write_table(table, path := tmp_path_factory.mktemp("rough") / "clicks.parquet")
        return path

    return write


def config_of(path, pipeline="sync", compiled=False, **changes):
    usual = {
        "data": {"shuffle": False},
        "tables": {"tag": {"rows": 150}},
        "model": SMOOTH,
        "optimizer": CONTROLS,
    }
    train = PIPELINES[pipeline] | {"batch_size": BATCH, "compile": compiled}
    return click_config(path, **merged(merged(usual, changes), {"train": train}))


@contextmanager
def with_lasting_sizes(ranks, workers):
    """Until the context ends, the ranks pad as a GPU does, and with values that no row has."""

    def begin(comm):
        torch.use_deterministic_algorithms(True)  # which fills whatever is allocated empty
        runs._process.padding = patch(
            "trainer.training.trainer.Capacities", lambda device, lasting: Capacities(device, True)
        )
        runs._process.padding.start()

    def end(comm):
        torch.use_deterministic_algorithms(False)
        vars(runs._process).pop("padding").stop()

    ranks.run(workers, begin)
    yield
    ranks.run(workers, end)


@pytest.mark.parametrize(("workers", "nodes"), [(1, 1), (3, 1), (4, 2)])
@pytest.mark.parametrize("exchange", EXCHANGES)
def test_padding_is_never_read_and_no_id_is_dropped(ranks, rough_file, exchange, workers, nodes):
    config = config_of(rough_file(SHORT), **EXCHANGES[exchange])
    with with_lasting_sizes(ranks, workers):
        outcome = run(ranks, workers, config, SHORT, plan=plan_for(config, workers, nodes=nodes))
    assert_matches_plain(outcome, config, SHORT)


@pytest.mark.parametrize("exchange", ["pooled", "rows"])
def test_caches_take_padded_batches(ranks, rough_file, exchange):
    changes = tiered("host", "disk", sharding=["row_wise"])
    for table in changes["tables"].values():
        table["exchange"] = exchange
    config = config_of(rough_file(SHORT), "semi_sync", **changes)
    with with_lasting_sizes(ranks, 2):
        outcome = run(ranks, 2, config, SHORT)
    assert_matches_plain(outcome, config, SHORT)


@pytest.mark.parametrize("workers", [1, 3])
def test_keyed_tables_take_padded_batches(ranks, rough_file, workers):
    changes = keyed("device", "host", sharding=["row_wise", "table_wise"])
    config = config_of(rough_file(SHORT), **changes)
    with with_lasting_sizes(ranks, workers):
        outcome = run(ranks, workers, config, SHORT)
    assert_matches_plain(outcome, config, SHORT)


def graphed(ranks, workers, config, *stops, least_pools=2, **options):
    """Return a run's outcome, having checked that graphs took it up again after its long bag."""

    def begin(comm):
        opening = patch.object(GraphPool, "__init__", autospec=True, side_effect=GraphPool.__init__)
        growth = patch("trainer.embeddings.storage.table_group.LEAST_GROWTH", 60)
        runs._process.patches = opening, growth, opening.start()
        growth.start()

    def end(comm):
        opening, growth, calls = vars(runs._process).pop("patches")
        growth.stop()
        opening.stop()
        return calls.call_count

    ranks.run(workers, begin)
    outcome = run(ranks, workers, config, *stops, **options)
    (pools,) = set(ranks.run(workers, end))
    assert pools >= least_pools
    return outcome


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("exchange", "pipeline", "workers", "nodes"),
    [
        ("pooled", "sync", 1, 1),
        ("pooled", "serial", 1, 1),
        ("rows", "semi_sync", 1, 1),
        ("sequences", "delayed", 1, 1),
        ("pooled", "delayed", 2, 1),
        ("rows", "sync", 3, 1),
        ("replicas", "semi_sync", 2, 1),
        ("sequences", "sync", 2, 1),
        ("pooled", "sync", 4, 2),
    ],
)
def test_graphs_match_the_plain_model(gpu_ranks, rough_file, exchange, pipeline, workers, nodes):
    config = config_of(rough_file(LONG), pipeline, True, **EXCHANGES[exchange])
    plan = plan_for(config, workers, "cuda", nodes=nodes)
    assert_matches_plain(graphed(gpu_ranks, workers, config, LONG, plan=plan), config, LONG)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("changes", "pipeline", "workers"),
    [
        (tiered("host"), "sync", 1),
        (tiered("host", features=UNPOOLED), "semi_sync", 2),
        (tiered("host", "disk"), "sync", 1),
        (keyed("device", "host", tables=CALM), "sync", 1),
        (keyed("device", sharding=["row_wise"], tables=CALM), "semi_sync", 2),
        (keyed("disk", "device", features=UNPOOLED, tables=CALM), "serial", 1),
        (keyed("host", "device", sharding=["row_wise"], tables=CALM), "delayed", 3),
        ({"tables": {"user": {"rows": None, "min_count": 8}}}, "sync", 2),
        ({"model": BRANCHING}, "delayed", 1),
    ],
    ids=[
        "host",
        "host sequences",
        "disk",
        "keyed",
        "keyed shards",
        "keyed serial",
        "keyed deep",
        "growing",
        "eager model",
    ],
)
def test_graphs_with_tiers_keys_and_eager_stages_match_the_plain_model(
    gpu_ranks, rough_file, changes, pipeline, workers
):
    config = config_of(rough_file(LONG), pipeline, True, **changes)
    assert_matches_plain(graphed(gpu_ranks, workers, config, LONG), config, LONG)


@pytest.mark.gpu
def test_graphs_with_keyed_rows_read_far_ahead_match_the_plain_model(gpu_ranks, rough_file):
    changes = keyed("disk", "host", "device", tables=CALM)
    config = config_of(rough_file(LONG), "semi_sync", True, **changes)
    plan = with_host_rows(plan_for(config, 1, "cuda"), 50, lookahead=7)
    outcome = graphed(gpu_ranks, 1, config, LONG, least_pools=1, plan=plan)
    assert_matches_plain(outcome, config, LONG)


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [1, 2])
def test_graphs_change_no_bit_and_time_their_stages(gpu_ranks, rough_file, workers):
    tables = sharded("table_wise", "row_wise", "data_parallel")
    tables["item"]["exchange"] = "rows"
    train = {"profile": {"after_steps": 40, "steps": 5}, "log_every_steps": 10}
    config = config_of(rough_file(LONG), "sync", True, tables=tables, train=train)
    case = config, plan_for(config, workers, "cuda"), load_splits(config)

    def work(comm):
        with patch("trainer.pipeline.replay.LEAST_TICKS", 10**9):
            stage_by_stage = Trainer(*case, comm)
            expected = learn(stage_by_stage, LONG)
            scores = stage_by_stage.evaluate("valid").totals.metrics()
        trainer = Trainer(*case, comm)
        assert torch.equal(learn(trainer, LONG), expected)
        assert trainer.evaluate("valid").totals.metrics() == scores
        return [report.times[0] for report in Trainer(*case, comm).train(LONG)]

    for times in gpu_ranks.run(workers, work):
        assert all(each.timed_steps and 0 < each.stage("dense") < 1 for each in times)
        spans = [x for each in times for x in each.spans if x.name == "look_up"]
        assert [(x.lane, x.step) for x in spans] == [("embedding", n) for n in range(41, 46)]


@pytest.mark.gpu
@pytest.mark.parametrize("model", [*RANKERS, "tests.support.own_models:Untidy"])
def test_every_model_trains_and_scores_in_graphs_as_it_does_without(gpu_ranks, rough_file, model):
    """Compiling would only take time here."""
    section = {"name": model} | ({} if model in RANKERS else {"bottom": None, "top": None})
    changes = {"model": section, "features": SEQUENCE if model != "dcn_v2" else {}}

    configs = [config_of(rough_file(LONG), "sync", on, **changes) for on in (False, True)]

    def work(comm):
        scores = []
        for config in configs:
            with patch("trainer.training.dense.Dense._compile"):
                trainer = Trainer(config, plan_for(config, 1, "cuda"), load_splits(config), comm)
            list(trainer.train(LONG))
            scores.append(trainer.evaluate("valid").totals.metrics()["logloss"])
        return scores

    ((without, graphed),) = gpu_ranks.run(1, work)
    assert graphed == pytest.approx(without, abs=1e-4)
