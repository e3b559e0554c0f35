import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer.core.errors import UserError
from trainer.embeddings.plan import padded
from trainer.planner.inference import ScoringShard, TableBytes, place_tables

GB = 10**9


def saved(**tables):
    """Each table is (rows, dim, trained rows)."""
    return {name: TableBytes(rows, dim, "fp32", n) for name, (rows, dim, n) in tables.items()}


def test_tables_spread_over_the_gpus_and_one_too_large_for_any_is_cut_by_columns():
    model = saved(big=(10**8, 64, 10**8), a=(10**6, 64, 5), b=(10**6, 64, 5))
    assert place_tables(model, [20 * GB, 20 * GB], 0, {}).devices == [
        [ScoringShard("a", range(64), True), ScoringShard("big", range(48), True)],
        [ScoringShard("b", range(64), True), ScoringShard("big", range(48, 64), True)],
    ]


def test_what_no_gpu_holds_goes_to_ram_and_then_to_disk():
    model = saved(full=(10**8, 64, 10**8), rare=(10**10, 64, 10**6), vast=(10**10, 64, 10**9))
    placement = place_tables(model, [20 * GB], 30 * GB, {})
    assert placement.host == [
        ScoringShard("full", range(64), True),
        ScoringShard("rare", range(64), False),
    ]
    assert (placement.devices, placement.disk) == ([[]], [ScoringShard("vast", range(64), False)])


def test_a_cpu_makes_no_large_table_whole_that_is_mostly_untouched():
    model = saved(small=(1000, 8, 1), full=(10**6, 64, 10**6), rare=(10**6, 64, 10))
    tiers = place_tables(model, [], 30 * GB, {}).tables()
    assert tiers == {"device": ["small", "full"], "host": ["rare"], "disk": []}


def test_a_tier_that_is_asked_for_comes_first_or_is_refused():
    model = saved(small=(10**7, 64, 10**7), big=(5 * 10**7, 64, 5 * 10**7))
    tiers = place_tables(model, [13 * GB], 3 * GB, {"big": "device"}).tables()
    assert tiers == {"device": ["big"], "host": ["small"], "disk": []}
    assert place_tables(model, [99 * GB], 0, {"small": "disk"}).tables()["disk"] == ["small"]
    with pytest.raises(
        UserError, match=r"'big' needs 12.8 GB of device memory, and 3.0 GB is left"
    ):
        place_tables(model, [3 * GB], 99 * GB, {"big": "device"})
    with pytest.raises(UserError, match=r"'small' needs .* of host memory"):
        place_tables(model, [99 * GB], GB, {"small": "host"})


@given(
    st.lists(st.tuples(st.integers(1, 1000), st.integers(5, 40)), min_size=1, max_size=6),
    st.lists(st.integers(-100, 100_000), max_size=4),
)
def test_every_column_is_held_once_and_no_gpu_is_overfilled(shapes, budgets):
    tables = {f"t{n}": (rows, dim, rows) for n, (rows, dim) in enumerate(shapes)}
    placement = place_tables(saved(**tables), budgets, 50_000, {})
    held = [
        shard for shards in (*placement.devices, placement.host, placement.disk) for shard in shards
    ]
    for name, (_, dim, _) in tables.items():
        assert sorted(c for shard in held if shard.table == name for c in shard.columns) == [
            *range(dim)
        ]
    for shards, budget in zip(placement.devices, budgets or [50_000], strict=True):
        assert sum(4 * tables[s.table][0] * padded(len(s.columns)) for s in shards) <= max(
            budget, 0
        )
