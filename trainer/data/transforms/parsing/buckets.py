"""Turns numbers into ids: the index of the bucket that each falls in."""

import numpy as np
import pyarrow as pa

from trainer.core.schema import FeatureConfig
from trainer.data.transforms.parsing.ids import flatten, slice_texts
from trainer.data.transforms.parsing.values import FLOAT32_MAX, numbers, within_lists


def bucket_numbers(column: pa.Array, feature: FeatureConfig) -> tuple[np.ndarray, np.ndarray]:
    """Return a column's offsets [samples + 1] and its numbers, with NaN for a gap.

    They are rounded to float32, or a number on a boundary would change buckets with a file's type.
    """
    offsets, values = flatten(column, feature.separator)
    with within_lists(offsets):
        found = numbers(values, "is not a number, which `buckets` needs.")
    return offsets, found.clip(-FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)


def bucket_ids(column: pa.Array, feature: FeatureConfig) -> pa.LargeListArray:
    """Return each sample's buckets. A number's is how many boundaries lie below it."""
    assert feature.boundaries, "they are measured when the data is found"
    offsets, values = bucket_numbers(column, feature)
    ids = np.array(feature.boundaries, np.float32).searchsorted(values)
    return pa.LargeListArray.from_arrays(offsets, pa.array(ids, mask=np.isnan(values)))


def bucket_texts(column: pa.Array, feature: FeatureConfig) -> pa.LargeListArray:
    """Return each sample's buckets as the texts to slice metrics by."""
    return slice_texts(bucket_ids(column, feature), None)


def quantiles(values: np.ndarray, buckets: int) -> list[float]:
    """Return the `buckets` - 1 boundaries that share out float32 `values`. Some may repeat."""
    found = np.quantile(values, np.arange(1, buckets) / buckets, method="inverted_cdf")
    return [float(str(np.float32(x))) for x in found]  # in the fewest digits that tell it
