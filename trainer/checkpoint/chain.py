"""Decides whether the next save is a full one, a delta or a merged delta.

A checkpoint's rows are a chain of layers: a full save, and then deltas to apply in order. Each kind
of save is named by the lowest `DirtyLevel` whose rows it writes:

    UNSAVED   a delta: the rows changed since the last save, added to the chain
    IN_DELTA  a merged delta: the rows changed since the full save, replacing all deltas
    IN_FULL   a full save: every trained row, starting a new chain
"""

from collections.abc import Mapping

from trainer.embeddings.tables.dirty import DirtyLevel

KINDS = {
    DirtyLevel.IN_FULL: "full",
    DirtyLevel.IN_DELTA: "merged delta",
    DirtyLevel.UNSAVED: "delta",
}


def choose(layers: list[int], sizes: Mapping[DirtyLevel, int], max_deltas: int) -> DirtyLevel:
    """Return the kind of the next save, given the bytes of each layer and of each kind of save.

    The choice keeps a restore within twice the bytes of a full save, and `max_deltas` deltas.
    """
    full = sizes[DirtyLevel.IN_FULL]
    merged = sizes[DirtyLevel.IN_DELTA]
    delta = sizes[DirtyLevel.UNSAVED]
    # A delta that is hardly smaller than a full save is not worth the dependence on older files.
    if not layers or not max_deltas or delta >= 0.9 * full:
        return DirtyLevel.IN_FULL
    if len(layers) <= max_deltas and sum(layers) + delta <= 2 * full:
        return DirtyLevel.UNSAVED
    return DirtyLevel.IN_DELTA if 2 * merged <= full else DirtyLevel.IN_FULL


def kept_layers(since: DirtyLevel) -> slice:
    """Return the slice of the existing layers that a save of this kind builds on."""
    return slice({DirtyLevel.IN_FULL: 0, DirtyLevel.IN_DELTA: 1, DirtyLevel.UNSAVED: None}[since])
