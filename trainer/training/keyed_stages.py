"""The stages that a step gains when some tables are keyed.

Before a batch goes to the device, its keys become rows. A row that an id has just been given may
have been another's, so it is reset right before the batch's lookup.
"""

from dataclasses import replace

from trainer.data.batch import Batch
from trainer.embeddings.keyed.admission import NewRows
from trainer.embeddings.keyed.stats import IdCounts
from trainer.pipeline.stage import Stage, State, stage
from trainer.training.stages import SHARDS, StepContext, copy_in
from trainer.training.tier_stages import CACHE_INDEX

VOCABULARIES = State("vocabularies")

# What the caller also gets from each batch.
KEYED_RESULTS = ("id_counts",)


@stage(
    writes=["row_batch", "new_rows", "id_counts"],
    on_host=["batch"],
    changes=[VOCABULARIES],
    collective=True,
    eager=True,
)
def admit(context: StepContext, batch: Batch) -> tuple[Batch, list[NewRows], IdCounts]:
    """Return a copy of the batch with rows for keys. A table that grows waits for the device."""
    rows = batch.cloned()
    texts = batch.texts_of if batch.id_texts else None
    new_rows, counts = context.tables.admission.translate(
        rows.array("ids"), batch.counts.numpy(), texts, context.training
    )
    return rows, new_rows, counts


@stage(on_host=["new_rows"], uses=[CACHE_INDEX], changes=[SHARDS], eager=True)
def reset_rows(context: StepContext, new_rows: list[NewRows]) -> None:
    context.tables.admission.initialize(new_rows)


def with_keyed_stages(stages: tuple[Stage, ...]) -> tuple[Stage, ...]:
    on_rows = (replace(x, reads=("row_batch", "layout")) if x == copy_in else x for x in stages)
    return (*on_rows, admit, reset_rows)
