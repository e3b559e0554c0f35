import json
from collections import Counter

import pytest
import torch

from benchmarks.workloads import WORKLOADS
from launch.config.loader import load_config
from tests.support.runs import plan_for
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data.id_statistics import IdStatistics
from trainer.embeddings.plan import Machine
from trainer.pipeline.capacities import Capacities
from trainer.planner.memory_model import Footprint
from trainer.planner.planner import make_plan
from trainer.training.schedules import pipeline_depth

GB = 10**9
H100 = {"device": "cuda", "memory": 85 * GB, "ram": 128 * GB}


def config_of(optimizer="sgd", storage=None, train=None, **tables):
    return Config.model_validate(
        {
            "data": {"train": "unused", "label": "label"},
            "tables": {name: {"dim": 128} | table for name, table in tables.items()},
            "features": {name: {"table": name} for name in tables},
            "optimizer": {"sparse": {"name": optimizer}},
            "storage": storage,
            "train": train,
        }
    )


def tiers_of(plan):
    return {name: table.storage for name, table in plan.tables.items()}


def plan_of_workload(name):
    config = load_config("mlperf_dcn_v2", list(WORKLOADS[name].settings))
    lengths = {name: column.length for name, column in config.data.generate.columns.items()}
    return make_plan(
        config,
        [Machine("node", "cuda", 85 * GB, 128 * GB, 60 * GB, "ext4")],
        IdStatistics(lengths),
        pipeline_depth(config.train),
    )


def test_the_large_tables_with_the_fewest_lookups_leave_a_full_gpu():
    tiers = tiers_of(plan_of_workload("dcn-full"))
    assert {name: tier for name, tier in tiers.items() if tier != "device"} == {
        "C1": "host",
        "C10": "host",
    }
    assert set(tiers_of(plan_of_workload("dcn")).values()) == {"device"}


def test_a_cache_holds_a_tenth_of_the_rows_unless_told_otherwise():
    (cache,) = plan_of_workload("dcn-host").caches
    assert (cache.rows, cache.cache_rows, cache.spare_slots) == (50_000_000, 5_000_000, 0)


@pytest.mark.parametrize(
    ("optimizer", "rows", "tier"),
    [
        ("sgd", 100e6, "device"),
        ("adagrad", 80e6, "host"),
        ("adam", 80e6, "disk"),
        ("sgd", 2e9, "disk"),
    ],
)
def test_auto_takes_the_fastest_tier_that_holds_a_table_and_its_state(optimizer, rows, tier):
    plan = plan_for(config_of(optimizer, big={"rows": rows}, small={"rows": 10**5}), 1, **H100)
    assert tiers_of(plan) == {"big": tier, "small": "device"}


def test_the_loader_counts_against_ram_by_the_size_of_its_samples():
    def ram(bag_length):
        config = config_of(t={"rows": 1000}, train={"batch_size": 8192})
        plan = plan_for(config, 1, bag_length=bag_length, **H100)
        return plan.needs[0].ram - plan.buffers[0]

    assert 0.5 * GB < ram(1) < ram(1000) < 5 * GB < ram(10_000)


def test_activations_count_against_device_memory():
    def tier(batch_size):
        config = config_of(t={"rows": 130e6}, train={"batch_size": batch_size})
        return plan_for(config, 1, **H100 | {"ram": 512 * GB}).tables["t"].storage

    assert (tier(512), tier(2**21)) == ("device", "host")


def test_on_a_cpu_a_table_that_does_not_fit_goes_to_disk_within_the_host_budget():
    config = config_of("rowwise_adagrad", {"host_gb": 2}, big={"rows": 2e9})
    plan = plan_for(config, 2, memory=12 * GB, disk=(70 * GB, "ext4"))
    footprint = Footprint(
        config, 2, False, IdStatistics({"big": 2.0}), pipeline_depth(config.train)
    )
    taken = sum(footprint.on_device(cache) + 550 * cache.host_rows for cache in plan.caches)
    assert plan.tables["big"].sharding == "row_wise"
    assert 1.5 * GB < taken < 2 * GB
    (warning,) = plan.warnings
    assert "tables.big" in warning
    assert "1.1 TB, in up to twice that space. storage.dir has 70.0 GB free" in warning


def test_the_lookahead_is_as_long_as_the_host_cache_and_the_device_have_room_for():
    def planned(host_gb, rows=2e9, storage="disk", **machine):
        table = {"rows": rows, "storage": storage, "cache_rows": 1}
        config = config_of(t=table, storage={"host_gb": host_gb}, train={"batch_size": 8192})
        return plan_for(config, 1, **H100 | machine)

    plans = [planned(host_gb) for host_gb in (1e-9, 0.15, 0.5, 32)]
    assert [plan.lookahead for plan in plans] == [2, 3, 7, 12]
    ahead = plans[-1].needs[0].device - plans[0].needs[0].device
    assert ahead > 10 * 16384 * 48  # for each id: itself, routed, as a slot, and its move
    assert planned(32, memory=int((plans[0].needs[0].device + 2 * ahead) / 0.85)).lookahead == 4
    assert planned(32, rows=1e6).lookahead == planned(32, 1e6, "host").lookahead == 2


@pytest.mark.parametrize(("pipeline", "held"), [("serial", 1), ("sync", 2), ("semi_sync", 3)])
def test_spare_slots_are_planned_for_the_batches_in_flight(pipeline, held):
    table = {"rows": 10**6, "storage": "host", "cache_rows": 8}
    plan = plan_for(config_of(t=table, train={"pipeline": pipeline}), 1, **H100)
    (cache,) = json.loads(plan.to_json())["caches"]
    assert cache == {
        "worker": 0,
        "tables": ["t"],
        "storage": "host",
        "cache_rows": 8,
        "spare_slots": held * 512 * 2 * 5 // 4 + 1 - 8,
        "host_rows": 0,
    }


@pytest.mark.parametrize("sharding", ["table_wise", "table_row_wise"])
def test_host_tables_spread_over_the_nodes_that_have_room(sharding):
    table = {"rows": 150e6, "storage": "host", "sharding": sharding}
    plan = plan_for(config_of(a=table, b=table), 4, nodes=2, **H100)
    nodes = Counter(plan.machines[cache.worker].node for cache in plan.caches)
    assert nodes["node0"] == nodes["node1"]


@pytest.mark.parametrize(
    ("table", "storage", "message"),
    [
        (
            {"rows": 200e6, "storage": "host"},
            None,
            r"tables\.t: .* needs 102\.4 GB .* 89\.6 GB is left.*tables\.t\.storage=disk",
        ),
        ({"rows": 1e6, "storage": "host"}, {"host_gb": 0.1}, r"512\.0 MB .* 100\.0 MB .*host_gb"),
        (
            {"rows": 200e6, "storage": "device"},
            None,
            r"72\.2 GB .* tables\.t: 102\.6 GB\. Set tables\.t\.storage to auto",
        ),
        (
            {"rows": 2e9, "storage": "disk", "cache_rows": 200e6},
            None,
            r"72\.2 GB .* tables\.t: 109\.8 GB\. Lower tables\.t\.cache_rows",
        ),
        ({"rows": 300e6, "storage": "host"}, {"host_gb": 1000}, r"93\.\d GB .*disk, or add nodes"),
        ({"rows": 2**62, "storage": "disk"}, None, r"tables\.t\.rows: .* 2\^62"),
    ],
    ids=["host", "budget", "device", "cache", "ram", "rows"],
)
def test_a_table_that_does_not_fit_its_tier_is_refused_and_never_moved(table, storage, message):
    with pytest.raises(UserError, match=message):
        plan_for(config_of(storage=storage, t=table), 1, **H100)


def test_row_shards_stay_equal_beside_a_cache_on_one_worker():
    cached = {"rows": 100e6, "storage": "host", "sharding": "table_wise", "cache_rows": 90e6}
    plan = plan_for(config_of(a=cached, b={"rows": 1000, "sharding": "row_wise"}), 2, **H100)
    assert [len(shard.rows) for shard in plan.tables["b"].shards] == [500, 500]


def test_a_cache_takes_the_memory_that_its_own_device_has_left():
    whole = {"rows": 120e6, "storage": "device", "sharding": "table_wise"}
    plan = plan_for(config_of(a=whole, b={"rows": 2e9, "storage": "disk"}), 2, **H100)
    sizes = sorted(cache.slots * 549 / GB for cache in plan.caches)
    assert sizes == pytest.approx([72.2 - 61.6, 72.2 / 2], abs=0.1)


def test_a_cache_has_slots_for_the_padding_of_its_messages():
    table = {"rows": 10**6, "storage": "host", "exchange": "rows", "cache_rows": 1}
    config = config_of(t=table | {"sharding": "row_wise"})
    plan = plan_for(config, 8, bag_length=2, **H100)
    capacities = Capacities(torch.device("cpu"), lasting=True)
    message = 2 * config.train.batch_size // 8 // 8
    capacities.fit(torch.tensor([message]))
    (size,) = capacities.fit(torch.tensor([message + 1]))
    assert plan.caches[0].slots >= pipeline_depth(config.train) * 8 * size


def test_a_table_whose_index_would_fill_the_gpu_goes_to_disk():
    def plan(storage):
        config = config_of(t={"rows": 3e9, "dim": 8, "storage": storage})
        return plan_for(config, 1, "cuda", memory=24 * GB, ram=512 * GB)

    assert tiers_of(plan("auto")) == {"t": "disk"}
    with pytest.raises(UserError, match=r"tables\.t: 27\.0 GB.*storage=disk"):
        plan("host")


def test_on_a_cpu_all_tiers_and_processes_share_the_nodes_ram():
    def plan(workers=1, **tables):
        return plan_for(config_of(**tables), workers, memory=24 * GB // workers)

    host = {"rows": 21e6, "storage": "host"}
    assert tiers_of(plan(a={"rows": 29e6})) == {"a": "device"}
    assert tiers_of(plan(a={"rows": 29e6}, b=host)) == {"a": "disk", "b": "host"}
    assert tiers_of(plan(3, a={"rows": 38e6})) == {"a": "disk"}
    with pytest.raises(
        UserError, match=r"need 29\.\d GB of RAM.* 17\.\d GB.*tables\.a\.cache_rows"
    ):
        plan(a={"rows": 2e9, "storage": "disk", "cache_rows": 34e6}, b=host)


@pytest.mark.parametrize(
    ("disk", "host_gb", "warning"),
    [
        ((2 * GB, "ext4"), None, None),
        ((GB, "ext4"), None, "512.0 MB, in up to twice that space"),
        ((2 * GB, "tmpfs"), None, "storage.dir is on tmpfs"),
        ((2 * GB, "ext4"), 0.1, "not 100.0 MB"),
    ],
)
def test_a_disk_table_warns_of_too_little_disk_or_ram(disk, host_gb, warning):
    config = config_of(storage={"host_gb": host_gb}, t={"rows": 10**6, "storage": "disk"})
    warnings = plan_for(config, 1, disk=disk, **H100).warnings
    assert [warning in text for text in warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("rows", "buffer_gb", "each"),
    [(1e8, None, 6.4), (1e8, 3, 1.5), (1e8, 999, 25.6), (1e6, 3, 0.52)],
)
def test_a_nodes_workers_share_its_checkpoint_buffer(rows, buffer_gb, each):
    asked = {"checkpoint": {"buffer_gb": buffer_gb}}
    config = Config.model_validate(dict(config_of(t={"rows": rows})) | asked)
    assert plan_for(config, 2, **H100).buffers == pytest.approx([each * GB] * 2, rel=0.01)


def test_a_step_that_does_not_fit_is_refused():
    config = config_of(t={"rows": 100}, train={"batch_size": 2**24})
    with pytest.raises(UserError, match=r"Lower train\.batch_size"):
        plan_for(config, 1, "cuda", memory=16 * GB)


def test_a_replica_cannot_leave_the_device():
    with pytest.raises(ValueError, match=r"tables\.t\.storage: a data_parallel table"):
        config_of(t={"rows": 9, "sharding": "data_parallel", "storage": "host"})
