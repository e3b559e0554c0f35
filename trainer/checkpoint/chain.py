"""Whether a save extends the chain of deltas, or compacts it."""

from collections.abc import Mapping

from trainer.embeddings.tables.dirty import Stamp

KINDS = {Stamp.IN_FULL: "full", Stamp.IN_DELTA: "merged delta", Stamp.UNSAVED: "delta"}


def choose(layers: list[int], sizes: Mapping[Stamp, int], max_deltas: int) -> Stamp:
    """Given the bytes of the chain's layers and of each kind of save, return where to take from.

    A restore then reads at most twice the bytes of a full save, in at most `max_deltas` deltas.
    """
    full, merged, delta = (sizes[stamp] for stamp in Stamp)
    # A delta that is hardly smaller is not worth depending on older files.
    if not layers or not max_deltas or delta >= 0.9 * full:
        return Stamp.IN_FULL
    if len(layers) <= max_deltas and sum(layers) + delta <= 2 * full:
        return Stamp.UNSAVED
    return Stamp.IN_DELTA if 2 * merged <= full else Stamp.IN_FULL


def kept_layers(since: Stamp) -> slice:
    """Return the layers that stay beneath a save."""
    return slice({Stamp.IN_FULL: 0, Stamp.IN_DELTA: 1, Stamp.UNSAVED: None}[since])
