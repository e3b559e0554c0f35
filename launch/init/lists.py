"""Columns that hold several values in a row: lists of ids, and vectors."""

import re

import numpy as np
import pyarrow as pa

from launch.init.sample import Sample
from trainer.core.schema import FeatureConfig
from trainer.data.transforms import notation
from trainer.data.transforms.decimals import vectors_with_decimal_point
from trainer.data.transforms.ids import feature_values
from trainer.data.transforms.values import BadValueError, numbers, plain
from trainer.data.transforms.vectors import vector_values, vector_width

_VECTOR_WORDS = r"\b(emb|embed|embeddings?|vec|vectors?|onehot|multihot|hot)\b"
_FRACTION = r"^[+-]?\d*\.\d*[1-9]\d*([eE][+-]?\d+)?$"


def as_vectors(
    values: pa.Array, words: str, sample: Sample, decimal: str | None
) -> np.ndarray | None:
    """Return [rows, width] if the column holds vectors. `words` is its name.

    Whole numbers are ids, unless they are only 0 and 1, lie on both sides of 0, or are so named.
    """
    if sample.text and values.type == pa.string():
        values = vectors_with_decimal_point(values, sample.text.dialect.delimiter, decimal)
    try:
        if not (width := vector_width(values)):
            return None
        vectors = vector_values(values, width).flatten().to_numpy().reshape(len(values), width)
    except BadValueError:  # ids, or lists of several lengths
        return None
    known = vectors[~np.isnan(vectors)]
    is_binary = ((known == 0) | (known == 1)).all()
    is_quantised = 1 < -known.min(initial=0) <= 2**15 and 0 < known.max(initial=0) < 2**15
    is_quantised = is_quantised and len(np.unique(known[known < 0])) > 1  # one may be padding
    if (known % 1).any() or (width > 1 and (is_binary or is_quantised)):
        return vectors
    return vectors if re.search(_VECTOR_WORDS, words) else None


def list_notation(values: pa.Array, separator: str | None) -> FeatureConfig:
    """Return a feature with the keys that say how a column's ids are written, and no table yet."""
    if notation.are_unquoted_lists(values):
        raise BadValueError(
            0, "it seems to hold lists in brackets with no quotes. Save them as a|b|c"
        )
    pairs = notation.pair_separator_of(values, separator)
    feature = FeatureConfig(table="-", separator=separator, weight_separator=pairs)
    offsets, ids, weights = feature_values(values, feature)
    if np.diff(offsets).max(initial=0) > 1 and _are_measurements(ids):
        raise BadValueError(
            0,
            "it holds lists of fractions, which differ in length. If they are the weights of a "
            "feature's ids, name it as that feature's `weights`",
        )
    # A mean cannot have negative weights.
    is_signed = weights is not None and (numbers(weights, "is not a weight.") < 0).any()
    keys = {"padding": notation.padding_of(offsets, ids), "pooling": "sum" if is_signed else "mean"}
    return feature.model_copy(update=keys)


def _are_measurements(values: pa.Array) -> bool:
    if pa.types.is_floating((values := plain(values)).type):
        return bool(np.nan_to_num(values.to_numpy(zero_copy_only=False) % 1).any())
    return notation.share(values, _FRACTION) > 0.5
