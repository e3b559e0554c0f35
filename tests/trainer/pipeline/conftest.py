from typing import NamedTuple

import pytest

from tests.support.runs import plan_for, with_host_rows
from tests.support.samples import (
    BRISK,
    MIXED,
    PIPELINES,
    click_tree,
    load_splits,
    sharded,
    tiered,
)
from trainer.config import Config
from trainer.data.splits import Splits
from trainer.embeddings.plan import Plan

UNPOOLED = {"history": {"weights": "dwell"}, "tags": {"pooling": "sequence", "max_length": 3}}


class Case(NamedTuple):
    """A Trainer's first arguments."""

    config: Config
    plan: Plan
    splits: Splits


@pytest.fixture(scope="session")
def cases(clicks_file):
    """Two models that between them make every buffer both a copy and a view, where it can be."""

    def make(pipeline, workers=1, device="cpu", optimizer=BRISK, unpooled=True, **train):
        train |= PIPELINES[pipeline]
        changes = {"tables": sharded(*MIXED), "train": train, "optimizer": optimizer}
        changes["features"] = UNPOOLED if unpooled else {}
        mixed = click_tree(clicks_file, **changes)
        direct = mixed | {
            "tables": {"user": mixed["tables"]["user"] | {"sharding": "table_wise"}},
            "features": {"user": {"table": "user"}},
        }
        configs = map(Config.model_validate, (mixed, direct))
        return [Case(c, plan_for(c, workers, device), load_splits(c)) for c in configs]

    return make


@pytest.fixture(scope="session")
def tiered_case(spread_file):
    """A table on disk and one in host memory, in caches that hold little but what is in flight."""

    def make(pipeline, workers=1, device="cpu", optimizer=BRISK, tiers=("disk", "host")):
        train = PIPELINES[pipeline] | {"batch_size": 13}
        changes = tiered(*tiers, train=train, optimizer=optimizer, cache_rows=1)
        tree = click_tree(spread_file, **changes)
        tree["tables"] = {name: tree["tables"][name] | {"rows": 50} for name in ("user", "item")}
        tree["features"] = {name: {"table": name} for name in ("user", "item")}
        config = Config.model_validate(tree)
        plan = with_host_rows(plan_for(config, workers, device, bag_length=0.8), 3)
        return Case(config, plan, load_splits(config))

    return make
