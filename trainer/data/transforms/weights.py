"""Per-id weights of a weighted feature, aligned with the bags that `ids.bags` makes."""

import numpy as np
import pyarrow as pa

from trainer.core.schema import FeatureConfig
from trainer.data.transforms.ids import feature_keys, feature_values, flatten, keep
from trainer.data.transforms.values import FLOAT32_MAX, BadValueError, numbers, refuse, within_lists


def bag_weights(
    column: pa.Array, id_column: pa.Array, name: str, feature: FeatureConfig
) -> pa.LargeListArray:
    """Return each sample's float32 weights, one for each id that its bag keeps.

    They come from `column` or, if the ids are id:weight pairs, from `id_column`. Under mean pooling
    they are divided by their bag's sum, so that pooling only has to add.
    """
    id_offsets, ids, paired = feature_values(id_column, feature)
    _, present = feature_keys(ids, feature, direct=False)
    offsets = id_offsets
    values = paired
    if paired is None:
        offsets, values = flatten(column, feature.separator)
    problem = f"is not a weight for an id of features.{name}. Give each id a finite number."
    with within_lists(offsets):
        weights = numbers(values, problem)

    # Null, an empty list and an empty text all mean an empty bag, though their lengths differ.
    id_lengths = np.diff(id_offsets)
    lengths = np.diff(offsets)
    id_counts = id_lengths * (_sums(id_offsets, present) > 0)
    weight_counts = lengths * (_sums(offsets, ~np.isnan(weights)) > 0)
    unequal = (lengths != id_lengths) & (id_counts + weight_counts > 0)
    if unequal.any():
        row = int(unequal.argmax())
        raise BadValueError(
            row,
            f"the list of weights has length {weight_counts[row]}, but features.{name} has length "
            f"{id_counts[row]}. Give each id one weight.",
        )
    weight_index = np.arange(len(ids)) + np.repeat(offsets[:-1] - id_offsets[:-1], id_lengths)
    needed = np.zeros(len(weights), bool)
    needed[weight_index[present]] = True
    with within_lists(offsets):
        refuse(needed & ~(np.abs(weights) <= FLOAT32_MAX), values, problem)
        if feature.pooling == "mean":
            problem = f"is negative, which the weights of a mean may not be. Sum features.{name}."
            refuse(needed & (weights < 0), values, problem)

    offsets, weights = keep(offsets, weights, needed, feature.max_length)
    if feature.pooling == "mean":
        sums = _sums(offsets, weights)
        weights = weights / np.repeat(np.where(sums > 0, sums, 1), np.diff(offsets))
    return pa.LargeListArray.from_arrays(offsets, weights.astype(np.float32))


def _sums(offsets: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Sum each list of jagged `values`: [rows]."""
    rows = len(offsets) - 1
    return np.bincount(np.repeat(np.arange(rows), np.diff(offsets)), values, rows)
