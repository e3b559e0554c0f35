"""Keyed tables against the plain model, whose ids are in Python dicts."""

import operator
import subprocess
from collections import Counter
from dataclasses import replace
from functools import reduce
from itertools import islice
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.support.runs import (
    ALONE,
    assert_identical,
    assert_matches_plain,
    assert_resumes_exactly,
    committed,
    plan_for,
    run,
    save,
    saves_in,
    start_at,
    trained_rows,
    with_host_rows,
)
from tests.support.samples import (
    BRISK,
    PIPELINES,
    SMOOTH,
    UNPOOLED,
    click_config,
    clicks,
    keyed,
    load_splits,
)
from tests.support.simulation import Simulation
from trainer.checkpoint.manifest import folder_name
from trainer.checkpoint.whole_tensors import read_manifest, read_table
from trainer.embeddings.storage import table_group
from trainer.planner.memory_model import planned_rows
from trainer.training.trainer import Trainer

STEPS = 40
MIXED = ("row_wise", "table_wise", "table_row_wise")
ADAGRAD = {"sparse": {"name": "rowwise_adagrad", "lr": 0.05, "eps": 1e-3}}


def config_of(path, *tiers, **changes):
    return click_config(path, **keyed(*tiers or ["device"], **{"model": SMOOTH} | changes))


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_the_same_ids_have_the_same_rows_on_any_workers_and_tier(one_or_two, spread_file, tier):
    config = config_of(spread_file, tier, sharding=MIXED, optimizer=ADAGRAD)
    plan = plan_for(config, one_or_two[1], one_or_two[0].device)
    if tier == "disk":  # so far ahead that a row leaves the cache's index before it is reset
        plan = with_host_rows(plan, 20, lookahead=7)
    outcome = run(*one_or_two, config, 17, STEPS, plan=plan, scored=True)
    plain = assert_matches_plain(outcome, config, 17, STEPS)

    logits, labels = plain.score("valid")
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)
    assert outcome.valid.metrics(["label"])["logloss"] == pytest.approx(float(loss), abs=1e-5)
    counts = reduce(operator.add, (report.ids for report in outcome.training))
    for name, vocabulary in plain.vocabularies.items():
        assert counts.admitted[name] == vocabulary.admitted
        assert counts.evicted[name] == vocabulary.evicted > 0
        assert outcome.training[-1].ids.rows[name] == len(vocabulary.rows)
        assert read_manifest(outcome.checkpoint).tables[name].rows == len(vocabulary.rows)


@pytest.mark.parametrize("tier", ["device", "disk"])
def test_sequences_and_weighted_bags(one_or_two, spread_file, tier):
    config = config_of(spread_file, tier, sharding=["row_wise"], features=UNPOOLED)
    assert_matches_plain(run(*one_or_two, config, STEPS), config, STEPS)


def test_row_shards_on_several_nodes(ranks, spread_file):
    config = config_of(spread_file, sharding=["row_wise", "table_row_wise"])
    outcome = run(ranks, 4, config, 20, plan=plan_for(config, 4, nodes=2))
    assert_matches_plain(outcome, config, 20)


@pytest.mark.parametrize("pipeline", ["serial", "semi_sync", "delayed"])
@pytest.mark.parametrize("tier", ["device", "host"])
def test_a_freed_row_gets_no_late_update_of_its_former_id(one_or_two, spread_file, pipeline, tier):
    tables = {"item": {"max_rows": 3}}  # so that each step evicts ids of its own batch
    config = config_of(spread_file, tier, tables=tables, train=PIPELINES[pipeline], optimizer=BRISK)
    assert_matches_plain(run(*one_or_two, config, 12), config, 12, tolerance=1e-4)


@pytest.mark.parametrize("pipeline", ["sync", "semi_sync"])
@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_growth_and_any_order_of_the_lanes_change_nothing(spread_file, pipeline, tier):
    config = config_of(spread_file, tier, train=PIPELINES[pipeline], optimizer=ADAGRAD)
    case = config, plan_for(config, 1), load_splits(config), ALONE

    def losses(*lanes):
        return [report.totals.loss for report in Trainer(*case, *lanes).train(25)]

    expected = losses()
    with patch.object(table_group, "LEAST_GROWTH", 1):
        assert [losses(Simulation(seed).lane) for seed in range(3)] == [expected] * 3


def test_keys_that_mingle_in_the_sort_or_have_wide_labels_are_counted_alike(ranks, spread_file):
    config = config_of(spread_file, sharding=MIXED)
    case = config, plan_for(config, 2), load_splits(config)

    def work(comm):
        results = []
        for labels in [(), (0, torch.int32), (32, torch.int64)]:
            trainer = Trainer(*case, comm)
            exchange = trainer.tables.admission.exchange
            if labels:
                exchange._hash_bits, exchange._label_type = labels
            results.append([(x.totals.loss, x.ids) for x in trainer.train(8)])
        assert results == results[:1] * 3

    ranks.run(2, work)


def test_unknown_ids_are_counted_by_feature(one_or_two, spread_file):
    config = config_of(spread_file, sharding=MIXED)
    outcome = run(*one_or_two, config, 5, scored=True)
    plain = assert_matches_plain(outcome, config, 5)
    ids, unknown = Counter(), Counter()
    for _, bags, *_ in islice(
        plain.batches("valid"), load_splits(config).loader("valid", ALONE).epoch_steps
    ):
        for (name, feature), (rows, *_) in zip(
            config.features.items(), plain.with_rows(bags), strict=True
        ):
            if config.tables[feature.table].is_keyed:
                ids[name] += len(rows)
                unknown[name] += int((rows == 0).sum())
    assert (outcome.valid.ids.ids, outcome.valid.ids.unknown) == (ids, unknown)
    assert 0 < unknown.total() < ids.total()


def test_half_precision_and_a_rate_of_its_own(ranks, spread_file):
    config = config_of(spread_file, tables={"user": {"precision": "fp16"}, "item": {"lr": 0.1}})
    assert_matches_plain(run(ranks, 1, config, 20), config, 20, tolerance=2e-3)


def test_every_64_bit_integer_is_an_id_of_its_own(one_or_two, tmp_path):
    edges = [0, -1, 1, 2**63 - 1, -(2**63), 2**32, 2**44]
    table = clicks(70)
    users = pa.array(np.resize(edges, 70))
    pq.write_table(table.set_column(2, "user", users), tmp_path / "clicks.parquet")
    config = config_of(tmp_path / "clicks.parquet", sharding=["row_wise"])
    outcome = run(*one_or_two, config, 10)
    assert_matches_plain(outcome, config, 10)
    assert outcome.tensors()["user/ids"].tolist() == sorted(edges)


def test_a_count_expires_in_a_table_without_a_ttl(ranks, spread_file):
    config = config_of(spread_file, tables={"user": {"ttl_steps": None}})
    with patch("trainer.embeddings.keyed.eviction.COUNT_STEPS", 5):
        trainer = Trainer(config, plan_for(config, 1), load_splits(config), ALONE)
        reports = list(trainer.train(STEPS))
    stores = trainer.tables.admission.stores.values()
    (users,) = (x for store in stores for s, x in store.vocabularies.items() if s.table == "user")
    ((_, _, last_seen),) = users.counts(after=-1)
    assert set(last_seen.tolist()) == set(range(STEPS - 4, STEPS + 1))
    assert users.rows == reports[-1].ids.admitted["user"] > 0


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_evicted_rows_are_used_again(spread_file, tier):
    config = config_of(spread_file, tier, tables={"user": {"dim": 4}}, train={"epochs": 3})
    trainer = Trainer(config, plan_for(config, 1), load_splits(config), ALONE)
    admitted = sum(report.ids.admitted["item"] for report in trainer.train(150))
    (group,) = (x for x in trainer.tables.groups if x.store.shards[0].table == "item")
    ever_used = sum(len(ids) for _, ids, _ in trained_rows(group.store))
    assert ever_used < 120 < admitted / 10


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_a_resume_is_exact(one_or_two, spread_file, tier):
    config = config_of(spread_file, tier, sharding=["row_wise"], optimizer=ADAGRAD)
    assert_resumes_exactly(*one_or_two, config, 19, STEPS)


@pytest.mark.slow
def test_a_chain_of_deltas_resumes_under_another_plan_and_goes_on(ranks, spread_file):
    tables = {"user": {"ttl_steps": 25}, "item": {"max_rows": 150}}
    settings = {"tables": tables, "checkpoint": {"keep": 1, "max_deltas": 2}}
    config = config_of(spread_file, "host", sharding=["row_wise"], **settings)
    first = run(ranks, 3, config, 30, 31, 32)
    assert len(first.start().manifest.layers) == 3
    assert_matches_plain(first, config, 32)

    moved = config_of(spread_file, "disk", **settings)
    for stops in ([33], [33, 34]):  # a merged delta, and then another delta
        second = run(ranks, 2, moved, *stops, start=first.start())
        assert len(second.start().manifest.layers) == 1 + len(stops)
        assert_matches_plain(second, config, stops[-1])
    assert_matches_plain(run(ranks, 1, config, 50, start=second.start()), config, 50)


def test_a_delta_has_only_the_ids_of_its_own_steps(ranks, spread_file):
    tables = {name: {"ttl_steps": None, "max_rows": None} for name in ("user", "item", "tag")}
    config = config_of(spread_file, tables=tables, checkpoint={"keep": 1})
    outcome = run(ranks, 1, config, STEPS, STEPS + 1)
    _, delta = outcome.start().manifest.layers
    table = read_table(outcome.checkpoint, "item")
    rows = {x.kind: x.rows for x in delta if x.table == "item"}
    assert rows["rows"] == (table["last_seen"] == STEPS + 1).sum()
    assert rows.get("texts", 0) == outcome.training[-1].ids.admitted["item"] < rows["rows"]


def test_an_evaluation_admits_and_refreshes_nothing(ranks, spread_file):
    config = config_of(spread_file)
    assert_identical(run(ranks, 2, config, 5, 11, 20), run(ranks, 2, config, 20))


def test_a_table_that_was_frozen_has_not_aged(ranks, spread_file):
    config = config_of(spread_file)
    first = run(ranks, 1, config, 20)
    rules = dict.fromkeys(["min_count", "ttl_steps"]) | {"frozen": True}
    frozen_config = config_of(spread_file, tables={"user": rules})
    frozen = run(ranks, 1, frozen_config, 30, start=first.start(resumes=False))
    thawed = run(ranks, 2, config, 11, start=frozen.start(resumes=False))
    assert torch.isin(first.tensors()["user/ids"], thawed.tensors()["user/ids"]).all()


def test_counts_expire_after_min_count_is_lowered(spread_file):
    config = config_of(spread_file, tables={"user": {"ttl_steps": None}})
    trainer = Trainer(config, plan_for(config, 1), load_splits(config), ALONE)
    list(trainer.train(10))
    saved = save(trainer, saves_in(spread_file + ".lowered", config))
    assert len(read_table(saved, "user")["counted"])
    config = config_of(spread_file, tables={"user": {"ttl_steps": None, "min_count": None}})
    start = start_at(saved)
    with patch("trainer.embeddings.keyed.eviction.COUNT_STEPS", 5):
        trainer = Trainer(config, plan_for(config, 1), load_splits(config), ALONE, start=start)
        list(trainer.train(15))
    saved = save(trainer, saves_in(spread_file + ".lowered", config, start))
    assert not len(read_table(saved, "user")["counted"])


@pytest.mark.parametrize("tier", ["device", "host"])
def test_a_process_with_keyed_tables_can_fork(spread_file, tier):
    config = config_of(spread_file, tier, optimizer=ADAGRAD)
    trainer = Trainer(config, plan_for(config, 1), load_splits(config), ALONE)
    list(trainer.train(2))
    assert subprocess.run(["true"], preexec_fn=lambda: None).returncode == 0


def test_a_plan_makes_little_room_for_a_small_keyed_table(spread_file):
    tables = {"item": {"max_rows": 2000}, "tag": {"max_rows": None}}
    config = config_of(spread_file, tables=tables)
    statistics = load_splits(config).id_statistics
    assert planned_rows(config, statistics, "item") == 2000
    assert planned_rows(config, statistics, "tag") == 32 * statistics.repeats["tag"].distinct
    assert planned_rows(config, replace(statistics, held={"item": 3001}), "item") == 4500


def test_ages_go_on_through_a_warm_start(ranks, spread_file):
    config = config_of(spread_file)
    first = run(ranks, 1, config, 20)
    warm = run(ranks, 2, config, 0, 3, start=first.start(resumes=False))
    at_first = read_table(warm.checkpoint.with_name(folder_name(0)), "user")
    torch.testing.assert_close(at_first, read_table(first.checkpoint, "user"), atol=0, rtol=0)
    again = run(ranks, 1, config, 2, start=start_at(committed(warm.checkpoint.parent)[-1], False))
    last_seen = read_table(again.checkpoint, "user")["last_seen"]
    assert 25 - 12 < last_seen.min() < 20 < last_seen.max() == 25
