"""Tells when keyed tables have outgrown a plan, so that the run has to save and plan again."""

from collections.abc import Mapping
from dataclasses import replace

from trainer.config import Config
from trainer.data.id_statistics import IdStatistics
from trainer.embeddings.plan import Plan
from trainer.planner.memory_model import FIRST_PLANNED_ROWS, planned_rows
from trainer.planner.planner import still_fits

# A cache is sized for its table's planned rows, and made anew once those are this many times more.
CACHE_LAG = 8


class GrowthWatch:
    """Follows the keyed tables' rows under one plan, which was made from these `statistics`."""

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
        self._checked = self._at_start
        self.is_outgrown = False

    def observe(self, held: Mapping[str, int]) -> None:
        """Take the rows that each table has now."""
        statistics = replace(self._statistics, held=dict(held))
        planned = {
            name: max(planned_rows(self._config, statistics, name), rows)
            for name, rows in self._checked.items()
        }
        if planned == self._checked:
            return
        self._checked = planned
        has_small_cache = any(
            rows >= CACHE_LAG * max(self._at_start[name], FIRST_PLANNED_ROWS)
            and self._plan.tables[name].storage != "device"
            for name, rows in planned.items()
        )
        if has_small_cache or not still_fits(
            self._config, self._plan, statistics, *self._arguments
        ):
            self.is_outgrown = True
