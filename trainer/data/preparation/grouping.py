"""Decides `valid_from: auto`: whether the last rows can stand for all, or are a group apart."""

from collections.abc import Sequence

import numpy as np

from trainer.core.hashing import hash_rows
from trainer.data.dataset import Dataset
from trainer.data.preparation import evidence
from trainer.data.preparation.probes import Probes
from trainer.data.preparation.time_order import is_in_time_order, is_named_like_time
from trainer.data.sources.source import UserFile
from trainer.data.transforms.encoder import Encoder

MAX_BITS = 2**26  # of the set of a feature's ids; a larger table's rows share them
MAX_FEATURES = 8  # that are looked at in all rows
MIN_KNOWN = 0.1  # the share of the end's ids that must have come before
MAX_FILL = 0.9  # in a fuller table, every id seems to have come before


def grouped_by(
    dataset: Dataset,
    held: int,
    files: Sequence[UserFile],
    encoder: Encoder,
    probes: Probes,
    threaded: bool,
) -> str | None:
    """Return a column whose values in the last `held` rows are apart from the others, if any is.

    A log in the order of time has none, as its end is what a model should be judged on. Only data
    that is not mixed takes any reading.
    """
    for name, labels in probes.labels.items():
        if evidence.is_sorted_by_class(labels):
            return name
    label = next(iter(probes.labels), None)  # an item to retrieve is probed as a feature
    has_one_class = label is not None and evidence.is_constant(probes.labels[label])
    clustered = [
        name
        for name, ids in probes.ids.items()
        if evidence.is_clustered(ids) and not is_named_like_time(name)
    ]
    if not (clustered or has_one_class) or is_in_time_order(files):
        return None
    if has_one_class:
        return label
    # A user's attributes are clustered too, and the id itself has the most values.
    clustered.sort(key=lambda name: -len(np.unique(probes.ids[name])))
    features = tuple(x for x in encoder.features if x[0] in clustered[:MAX_FEATURES])
    only_ids = Encoder((), (), features, derivation=encoder.derivation)
    before = _ids_in(dataset, 0, dataset.rows - held, only_ids, threaded)
    at_end = _ids_in(dataset, dataset.rows - held, dataset.rows, only_ids, threaded)
    for (name, _, table), earlier, later in zip(features, before, at_end, strict=True):
        # Where ids share bits, a new one finds its bit set as often as any bit is.
        is_exact = table.ids == "direct" and table.rows == len(earlier)
        fill = 0 if is_exact else earlier.mean()
        known = np.count_nonzero(earlier & later) - 1  # one id may lie across the border
        if fill < MAX_FILL and known < (fill + MIN_KNOWN * (1 - fill)) * (later.sum() - 1):
            return name
    return None


def _ids_in(
    dataset: Dataset, start: int, stop: int, encoder: Encoder, threaded: bool
) -> list[np.ndarray]:
    """Return, for each feature, a mask of the table rows that these samples look up."""
    masks = [np.zeros(min(t.rows or MAX_BITS, MAX_BITS), bool) for *_, t in encoder.features]
    for samples in dataset.read(encoder, start, stop, threaded):
        for n, (mask, (*_, table)) in enumerate(zip(masks, encoder.features, strict=True)):
            ids = samples[f"bags{n}"].flatten().to_numpy().astype(np.int64)
            mask[hash_rows(ids, len(mask)) if table.is_keyed else ids % len(mask)] = True
    return masks
