from typing import NamedTuple

import pytest

from tests.support.runs import plan_for
from tests.support.samples import BRISK, MIXED, PIPELINES, click_tree, load_splits, sharded
from trainer.config import Config
from trainer.data.splits import Splits
from trainer.embeddings.plan import Plan


class Case(NamedTuple):
    """A Trainer's first arguments."""

    config: Config
    plan: Plan
    splits: Splits


@pytest.fixture(scope="session")
def cases(clicks_file):
    """Two models that between them make every buffer both a copy and a view, where it can be."""

    def make(pipeline, workers=1, device="cpu", optimizer=BRISK, **train):
        train |= PIPELINES[pipeline]
        changes = {"tables": sharded(*MIXED), "train": train, "optimizer": optimizer}
        mixed = click_tree(clicks_file, data={"streams": 1}, **changes)
        direct = mixed | {
            "tables": {"user": mixed["tables"]["user"] | {"sharding": "table_wise"}},
            "features": {"user": {"table": "user"}},
        }
        configs = map(Config.model_validate, (mixed, direct))
        return [Case(c, plan_for(c, workers, device), load_splits(c)) for c in configs]

    return make
