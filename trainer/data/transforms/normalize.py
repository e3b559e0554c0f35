"""Normalises dense features. It is fitted here once, and `records/dense.py` applies it."""

from dataclasses import dataclass, field
from functools import cache
from typing import Self

import numpy as np
import pyarrow as pa

from trainer.data.config import DataConfig
from trainer.data.dataset import Dataset
from trainer.data.loader.sampler import cut
from trainer.data.transforms.encoder import Encoder

SAMPLE_RANGES = 8  # the statistics come from so many ranges of rows, spread over the data
SAMPLE_ROWS = 8192  # the most in each range
SAMPLE_VALUES = 2**21  # the most of one column in each range, so wide vectors get fewer rows
LIMIT = 8.0  # scaled numbers are clipped to so many standard deviations
# A wider vector is scaled to the length of one this wide, or it would drown the other inputs.
UNIT_WIDTH = 64


@dataclass(frozen=True)
class Scaling:
    """The `standard` transform: each dense column's scaled values, then each one's missing flag.

    A number becomes clip((sign(x) log(1 + |x|) - mean) / std). The logarithm tames heavy tails, and
    standardising brings out columns that vary little, such as timestamps. A missing value becomes
    the mean, and its flag lets the model tell the two apart.

    A vector is only divided by `std`, one number for its whole column, so that angles and the
    ratios of distances stay as they were.
    """

    mean: list[float]
    std: list[float]
    vectors: dict[int, int] = field(default_factory=dict)  # widths, by the column's position

    @classmethod
    def fit(cls, data: DataConfig, dataset: Dataset, encoder: Encoder) -> Self | None:
        """Measure fixed rows spread over the training data; None if there is nothing to scale."""
        if data.dense_transform == "none" or not data.dense:
            return None
        encoder = encoder.without_features()
        rows = min(SAMPLE_ROWS, SAMPLE_VALUES // max(data.vector_widths.values(), default=1))
        ranges = (cut(dataset.rows, SAMPLE_RANGES, n)[:rows] for n in range(SAMPLE_RANGES))
        samples = pa.concat_batches(dataset.read_short(encoder, filter(None, ranges)))

        @cache
        def last_rows() -> pa.RecordBatch:
            return dataset.read_short(encoder, [range(dataset.rows)[-rows:]])[0]

        mean = []
        std = []
        vectors = {data.dense.index(name): width for name, width in data.vector_widths.items()}
        for n in range(len(data.dense)):
            column = samples[f"dense{n}"]
            if np.isnan(column.flatten() if n in vectors else column).all():  # it may be a new one
                column = last_rows()[f"dense{n}"]
            if n in vectors:
                values = column.flatten().to_numpy()
                squares = np.square(values[np.isfinite(values)], dtype=np.float64)
                mean.append(0.0)
                excess = max(vectors[n] / UNIT_WIDTH, 1)
                std.append(float(np.sqrt(squares.mean() * excess)) if squares.any() else 1.0)
                continue
            logs = _signed_log(column.to_numpy())
            logs = logs[np.isfinite(logs)]
            mean.append(float(logs.mean()) if len(logs) else 0.0)
            std.append(float(logs.std()) if len(logs) and np.ptp(logs) > 0 else 1.0)
        return cls(mean, std, vectors)


def _signed_log(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)
