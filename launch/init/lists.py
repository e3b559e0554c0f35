"""Recognises columns with several values in a row: dense vectors, and lists of ids."""

import re

import numpy as np
import pyarrow as pa

from launch.init.sample import Sample
from trainer.core.schema import FeatureConfig
from trainer.data.transforms.parsing import notation
from trainer.data.transforms.parsing.decimals import vectors_with_decimal_point
from trainer.data.transforms.parsing.ids import feature_values
from trainer.data.transforms.parsing.values import BadValueError, numbers, plain
from trainer.data.transforms.parsing.vectors import vector_values, vector_width

NO_TABLE = "\0"  # in place of one that is yet to be chosen
_VECTOR_WORDS = r"\b(emb|embed|embeddings?|vec|vectors?|onehot|multihot|hot)\b"
_FRACTION = r"^[+-]?\d*\.\d*[1-9]\d*([eE][+-]?\d+)?$"


def as_vectors(
    values: pa.Array, words: str, sample: Sample, decimal: str | None
) -> np.ndarray | None:
    """Return the column as [rows, width] if it holds vectors, and otherwise None.

    `words` is its name, split into lowercase words. Lists of whole numbers are ids, unless they
    have only 0 and 1, lie on both sides of 0 as quantised values do, or are named as vectors.
    """
    if sample.text and values.type == pa.string():
        values = vectors_with_decimal_point(values, sample.text.dialect.delimiter, decimal)
    try:
        width = vector_width(values)
        if not width:
            return None
        vectors = vector_values(values, width).flatten().to_numpy().reshape(len(values), width)
    except BadValueError:  # ids, or lists of several lengths
        return None
    known = vectors[~np.isnan(vectors)]
    is_binary = ((known == 0) | (known == 1)).all()
    has_fractions = (known % 1).any()
    if has_fractions or (width > 1 and (is_binary or _seem_quantised(known))):
        return vectors
    return vectors if re.search(_VECTOR_WORDS, words) else None


def list_notation(values: pa.Array, separator: str | None) -> FeatureConfig:
    """Return a feature with the separators, padding and pooling that suit a column of ids.

    Its table is a placeholder. A column that cannot be read as ids raises `BadValueError`.
    """
    if notation.are_unquoted_lists(values):
        raise BadValueError(
            0, "it seems to hold lists in brackets with no quotes. Save them as a|b|c"
        )
    pairs = notation.pair_separator_of(values, separator)
    feature = FeatureConfig(table=NO_TABLE, separator=separator, weight_separator=pairs)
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


def _seem_quantised(numbers: np.ndarray) -> bool:
    """Return whether whole numbers lie on both sides of 0, and within 16 bits."""
    lowest = numbers.min(initial=0)
    highest = numbers.max(initial=0)
    if not (-(2**15) <= lowest < -1 and 0 < highest < 2**15):
        return False
    return len(np.unique(numbers[numbers < 0])) > 1  # a single negative value may be padding


def _are_measurements(values: pa.Array) -> bool:
    values = plain(values)
    if pa.types.is_floating(values.type):
        return bool(np.nan_to_num(values.to_numpy(zero_copy_only=False) % 1).any())
    return notation.share(values, _FRACTION) > 0.5
