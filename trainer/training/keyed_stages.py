"""The stages that a step gains when some tables are keyed. `Admission` explains their order.

A batch's keys become rows on the device, before it is routed. A row that an id has just been given
may have been another's, so it is reset right before the batch's lookup.
"""

from dataclasses import replace

from torch import Tensor

from trainer.data.batch import BufferLayout
from trainer.embeddings.keyed.key_exchange import KeyRoute
from trainer.embeddings.keyed.stats import KeyCounts
from trainer.ops.keys.interface import NewRows
from trainer.pipeline.stage import Stage, State, stage
from trainer.training.stages import SHARDS, StepContext, most_of_all
from trainer.training.tier_stages import CACHE_INDEX

VOCABULARIES = State("vocabularies")  # with the rows that are left to give
KEY_CAPACITIES = State("key_capacities")
TABLE_SIZES = State("table_sizes")


@stage(writes=["key_route", "key_needs"], on_host=["layout"])
def route_keys(
    context: StepContext, inputs: Tensor, layout: BufferLayout
) -> tuple[KeyRoute, Tensor | None]:
    lengths, ids = layout.views(inputs)[3:5]
    return context.tables.admission.exchange.route(lengths, ids)


@stage(writes=["most_key_needs"], collective=True)
def agree_on_keys(context: StepContext, key_needs: Tensor) -> Tensor:
    return most_of_all(context, key_needs)


@stage(writes=["key_sizes"], on_host=["most_key_needs"], changes=[KEY_CAPACITIES], eager=True)
def fit_keys(context: StepContext, most_key_needs: Tensor) -> Tensor:
    return context.key_capacities.fit(most_key_needs[: context.comm.size])


@stage(on_host=["most_key_needs"], changes=[VOCABULARIES], eager=True)
def reserve_keys(context: StepContext, most_key_needs: Tensor) -> None:
    context.tables.admission.reserve(most_key_needs)


@stage(
    writes=["new_rows", "key_counts"],
    on_host=["layout", "key_sizes"],
    changes=[VOCABULARIES, "inputs"],
    collective=True,
)
def admit(
    context: StepContext,
    inputs: Tensor,
    layout: BufferLayout,
    key_route: KeyRoute,
    key_sizes: Tensor,
) -> tuple[NewRows | None, KeyCounts]:
    ids = layout.views(inputs)[4]
    return context.tables.admission.translate(key_route, ids, key_sizes, context.training)


@stage(writes=["evicted_rows"], changes=[VOCABULARIES], collective=True, eager=True)
def evict(context: StepContext) -> list[int]:
    return context.tables.admission.evict()


@stage(on_host=["key_counts"], changes=[TABLE_SIZES], eager=True)
def grow_tables(context: StepContext, key_counts: KeyCounts) -> None:
    context.tables.admission.grow(key_counts)


@stage(writes=["new_places"], uses=[CACHE_INDEX], views={"new_places": "new_rows"})
def place_rows(context: StepContext, new_rows: NewRows) -> list[Tensor]:
    return context.tables.admission.places_of(new_rows)


@stage(changes=[SHARDS])
def reset_rows(context: StepContext, new_rows: NewRows, new_places: list[Tensor]) -> None:
    context.tables.admission.initialize(new_rows, new_places)


def with_keyed_stages(stages: tuple[Stage, ...], training: bool, peers: bool) -> tuple[Stage, ...]:
    in_training = reserve_keys, evict, grow_tables, place_rows, reset_rows
    added = (route_keys, admit, *in_training * training)
    if peers:
        return (*stages, *added, agree_on_keys, fit_keys)
    return (*stages, *map(_for_lone_worker, added))


def keyed_results(training: bool) -> tuple[str, ...]:
    """Return what the caller also gets from each batch."""
    return ("key_counts", "evicted_rows") if training else ("key_counts",)


def _for_lone_worker(declared: Stage) -> Stage:
    """It agrees on nothing, and goes by its features' capacities."""

    def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple("capacities" if x in ("most_key_needs", "key_sizes") else x for x in names)

    return replace(declared, reads=renamed(declared.reads), on_host=renamed(declared.on_host))
