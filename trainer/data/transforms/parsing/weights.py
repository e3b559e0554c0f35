"""Per-id weights of a weighted feature, aligned with the bags that `ids.bags` makes."""

import numpy as np
import pyarrow as pa

from trainer.core.schema import FeatureConfig
from trainer.data.transforms.parsing.ids import feature_keys, feature_values, flatten, keep
from trainer.data.transforms.parsing.values import (
    FLOAT32_MAX,
    BadValueError,
    numbers,
    refuse,
    within_lists,
)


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

    needed = of_present_ids(id_offsets, present, offsets, ~np.isnan(weights), "weight", name)
    with within_lists(offsets):
        refuse(needed & ~(np.abs(weights) <= FLOAT32_MAX), values, problem)
        if feature.pooling == "mean":
            problem = f"is negative, which the weights of a mean may not be. Sum features.{name}."
            refuse(needed & (weights < 0), values, problem)

    offsets, weights = keep(offsets, weights, needed, feature.max_length)
    if feature.pooling == "mean":
        sums = list_sums(offsets, weights)
        weights = weights / np.repeat(np.where(sums > 0, sums, 1), np.diff(offsets))
    return pa.LargeListArray.from_arrays(offsets, weights.astype(np.float32))


def of_present_ids(
    id_offsets: np.ndarray,
    is_id: np.ndarray,
    offsets: np.ndarray,
    is_value: np.ndarray,
    noun: str,
    name: str,
) -> np.ndarray:
    """Given lists with a value, a `noun`, for each id of a feature, mark those whose id is there.

    A list of another length than its ids' is refused.
    """
    # Null, an empty list and an empty text all mean an empty bag, though their lengths differ.
    id_lengths = np.diff(id_offsets)
    lengths = np.diff(offsets)
    if np.array_equal(lengths, id_lengths):
        return is_id
    id_counts = id_lengths * (list_sums(id_offsets, is_id) > 0)
    counts = lengths * (list_sums(offsets, is_value) > 0)
    unequal = (lengths != id_lengths) & (id_counts + counts > 0)
    if unequal.any():
        row = int(unequal.argmax())
        raise BadValueError(
            row,
            f"the list of {noun}s has length {counts[row]}, but features.{name} has length "
            f"{id_counts[row]}. Give each id one {noun}.",
        )
    indices = np.arange(len(is_id)) + np.repeat(offsets[:-1] - id_offsets[:-1], id_lengths)
    needed = np.zeros(len(is_value), bool)
    needed[indices[is_id]] = True
    return needed


def list_sums(offsets: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Sum each list of jagged `values`: [rows]."""
    rows = len(offsets) - 1
    return np.bincount(np.repeat(np.arange(rows), np.diff(offsets)), values, rows)
