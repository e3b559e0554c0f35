"""The encoders of a retrieval model's two sides, each of which leaves the other's inputs empty.

Their records have the layout of whole samples, so a batch may mix all three kinds.
"""

from dataclasses import replace

import pyarrow as pa

from trainer.core.schema import Retrieval
from trainer.data.transforms.columns import SampleColumn
from trainer.data.transforms.encoder import NO_DERIVATION, Encoder


def query_encoder(encoder: Encoder, retrieval: Retrieval) -> Encoder:
    """Like `Encoder.only_inputs`, but the inputs of the item's side are empty, and are not read."""
    inputs = encoder.only_inputs()
    of_items = {"features": retrieval.item_features, "data.dense": retrieval.item_dense}
    target = f"bags{encoder.index_of('target')}"

    def is_unread(column: SampleColumn) -> bool:
        key, name = (column.ids or column).identity
        return name in of_items.get(key, ()) or column.field.name == target

    return replace(inputs, unread=tuple(x.field.name for x in inputs.columns if is_unread(x)))


def item_encoder(encoder: Encoder, retrieval: Retrieval) -> Encoder:
    """Return the encoder of records for a catalogue, whose columns are derived already."""
    queries = query_encoder(encoder, retrieval)
    read = {x.identity for x in queries.columns if x.field.name in queries.unread}
    items = _without_file(encoder)
    unread = tuple(x.field.name for x in items.columns if x.identity not in read)
    return replace(items, unread=unread)


def blank_sample(encoder: Encoder) -> pa.RecordBatch:
    """Return one record that has nothing."""
    blank = _without_file(encoder)
    blank = replace(blank, unread=tuple(column.field.name for column in blank.columns))
    return blank.encode(pa.record_batch({"": [0]}), {}, "", 0)


def _without_file(encoder: Encoder) -> Encoder:
    return replace(encoder, derivation=NO_DERIVATION, kept=(), by=(), lists=(), packs=True)
