"""The kinds of run that the drill disturbs, and their recipes."""

from enum import StrEnum, auto
from typing import Any

from benchmarks.drill import stream

WORKERS = 2
BATCH = 256
EPOCHS = 2
HEARTBEAT_SECONDS = 10


class Scenario(StrEnum):
    """What a run trains on, and where."""

    EPOCHS = auto()  # two epochs with validation, and a table in each tier
    NODES = auto()  # the same on a cluster, with a node for each worker
    LIVE = auto()  # a followed folder, a reader, publishing, a server and its client
    S3 = auto()  # the same, with the run's folder and the published model in S3
    GRAPHS = auto()  # NCCL ranks that share a GPU, and replay graphs

    @property
    def is_followed(self) -> bool:
        return self in (Scenario.LIVE, Scenario.S3)

    @property
    def save_steps(self) -> int:
        """The steps between two saves. Graphs are replayed from about the 30th of those."""
        return 100 if self is Scenario.GRAPHS else 2

    @property
    def reference(self) -> "Scenario":
        """The scenario whose undisturbed run this one must equal."""
        return Scenario.LIVE if self is Scenario.S3 else self

    def steps(self, faults: int) -> int:
        """Return the length of a run in which so many faults find their moments."""
        saves = faults + 3 if self is Scenario.GRAPHS else 5 * faults + 8
        return 2 * (saves // 2 + 1) * self.save_steps

    def recipe(self, steps: int) -> dict[str, Any]:
        tree = stream.recipe() if self.is_followed else _epochs_recipe(steps)
        # A report for each step makes the history of the loss independent of any pause.
        tree["train"] |= {"max_steps": steps, "log_every_steps": 1}
        tree["checkpoint"] |= {"every_steps": self.save_steps}
        tree["cluster"] |= {
            "min_workers": WORKERS,  # with fewer, the last bits would differ
            "wait_seconds": 300,
            "heartbeat_seconds": HEARTBEAT_SECONDS,
            "max_restarts": 20,
        }
        if self.is_followed:
            tree["publish"] |= {"every_steps": self.save_steps}
        if self is Scenario.GRAPHS:
            # The order of a keyed table's sums is not fixed there, and a disk ends each graph.
            for name in ("keyed", "disk"):
                del tree["tables"][name], tree["features"][name]
            tree["train"] |= {"log_every_steps": 10, "eval_every_steps": None, "precision": "fp32"}
            tree["cluster"] |= {"device": "cuda", "gpus_per_worker": 1 / WORKERS}
            tree["cluster"] |= {"heartbeat_seconds": 60}
            tree["tables"]["host"]["cache_rows"] = 2500
            tree["checkpoint"]["buffer_gb"] = 0.01
        return tree


def _epochs_recipe(steps: int) -> dict[str, Any]:
    """Return a small model with a table in each tier, whose saves compact in both ways."""
    # A delta then has a tenth of the rows, so a few merge into one before a full save is cheaper.
    large = {"rows": 20 * BATCH, "dim": 16, "ids": "direct"}
    tables: dict[str, dict[str, Any]] = {
        "device": large | {"storage": "device", "sharding": "column_wise"},
        "host": large | {"storage": "host", "sharding": "row_wise", "cache_rows": 1500},
        "disk": large | {"storage": "disk", "sharding": "row_wise", "cache_rows": 1500},
        "replicated": large | {"rows": 100, "sharding": "data_parallel"},
        "keyed": {"dim": 16, "sharding": "row_wise", "max_rows": 100},
    }
    columns = {name: {"values": table.get("rows", 200)} for name, table in tables.items()}
    return {
        "data": {
            "generate": {
                "train_rows": steps * BATCH // EPOCHS,
                "valid_rows": 2 * BATCH,
                "exponent": 1e-6,
                "columns": columns,
            },
            "label": "label",
            "dense": ["x"],
        },
        "tables": tables,
        "features": {name: {"table": name} for name in tables},
        "storage": {"host_gb": 0.1},
        "model": {"bottom": [16], "cross_rank": 8, "top": [16]},
        # Every other validation falls between two saves.
        "train": {"batch_size": BATCH, "epochs": EPOCHS, "eval_every_steps": 7},
        "optimizer": {"sparse": {"name": "rowwise_adagrad"}, "dense": {"name": "adam"}},
        "cluster": {"address": "local", "workers": WORKERS, "device": "cpu"},
        # A small buffer cuts each shard into several chunks.
        "checkpoint": {"max_deltas": 2, "buffer_gb": 0.0005},
        "wandb": {"mode": "disabled"},
    }
