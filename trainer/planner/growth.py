"""Tells when keyed tables no longer suit a plan, so that the run has to save and plan again."""

from collections.abc import Mapping
from dataclasses import replace

from trainer.config import Config
from trainer.data.id_statistics import IdStatistics
from trainer.embeddings.plan import Plan
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.planner.memory_model import FIRST_PLANNED_ROWS, planned_counts, planned_rows
from trainer.planner.planner import still_fits

# A cache is sized for its table's planned rows, and made anew once those are this many times more.
CACHE_LAG = 8
# Evicted rows wait for new ids. A restart frees them, once they are most rows and take this much.
IDLE_BYTES = 10**9


class GrowthWatch:
    """Follows the keyed tables' rows under one plan, which was made from these `statistics`.

    `change` says why that plan will no longer do, and is empty until then.
    """

    def __init__(
        self,
        config: Config,
        plan: Plan,
        statistics: IdStatistics,
        pipeline_depth: int,
        train_rows: int | None,
    ) -> None:
        self._config = config
        self._plan = plan
        self._statistics = statistics
        self._arguments = pipeline_depth, train_rows
        keyed = config.input_schema.keyed
        self._at_start = {name: planned_rows(config, statistics, name) for name in keyed}
        self._planned = self._at_start
        self._counts = {name: planned_counts(statistics, name) for name in keyed}
        spec = config.embedding_spec
        self._row_bytes = {x: RowLayout.of(spec, plan.tables[x].shards[0]).bytes for x in keyed}
        self._most_bytes = 0
        self.change = ""

    def observe(self, held: Mapping[str, int], counted: Mapping[str, int]) -> None:
        """Take the ids that each table has now: with rows, and without."""
        if self._has_outgrown(replace(self._statistics, held=dict(held), counted=dict(counted))):
            self.change = "The keyed tables have outgrown the plan."
        in_use = sum(held.get(name, 0) * size for name, size in self._row_bytes.items())
        self._most_bytes = max(self._most_bytes, in_use)
        if self._most_bytes - in_use > max(in_use, IDLE_BYTES):
            self.change = "The keyed tables have lost most of their rows."

    def _has_outgrown(self, statistics: IdStatistics) -> bool:
        before = self._planned, self._counts
        self._planned = {
            name: max(planned_rows(self._config, statistics, name), rows)
            for name, rows in self._planned.items()
        }
        self._counts = {
            name: max(planned_counts(statistics, name), counts)
            for name, counts in self._counts.items()
        }
        if (self._planned, self._counts) == before:
            return False
        has_small_cache = any(
            rows >= CACHE_LAG * max(self._at_start[name], FIRST_PLANNED_ROWS)
            and self._plan.tables[name].storage != "device"
            for name, rows in self._planned.items()
        )
        arguments = self._config, self._plan, statistics, *self._arguments
        return has_small_cache or not still_fits(*arguments)
