"""`Batch`, the tensors that a step takes, and the collation of encoded samples into one."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from trainer.data.transforms.normalize import Scaling


class Batch(NamedTuple):
    """One worker's samples for one step: the real ones first, then empty ones as padding.

    `batch` is the same on every worker and step. `lengths` and `ids` are laid out as in TorchRec's
    KeyedJaggedTensor, but the ids are already table rows.
    """

    dense: Tensor  # [batch, dense width]
    labels: Tensor  # [batch, labels]
    sample_weights: Tensor  # [batch]; 1 unless the data says otherwise, and 0 for padding
    lengths: Tensor  # [features, batch], the size of each bag
    ids: Tensor  # [ids], by feature and then by sample; int32 if all tables allow
    id_weights: Tensor | None  # [ids of the weighted features]
    # These stay on the host.
    counts: Tensor  # [features], the sum of each feature's lengths
    real: Tensor  # [], the number of samples that are not padding
    groups: Tensor | None  # [real], each sample's group for GAUC


def pack(samples: pa.RecordBatch, size: int, scaling: Scaling | None, pinned: bool) -> Batch:
    """Collate an `Encoder`'s samples into a batch, padded to `size`.

    Columns of a kind are joined first, as each call takes the GIL from the training thread. numpy
    does the copying, since torch would start a thread on every core for it.
    """
    count = len(samples)
    columns = dict(zip(samples.column_names, samples.columns, strict=True))
    empty = partial(torch.empty, pin_memory=pinned)

    def columns_of(kind: str) -> list[pa.Array]:
        return [column for name, column in columns.items() if name.startswith(kind)]

    def as_matrix(arrays: list[pa.Array]) -> np.ndarray:
        if any(pa.types.is_fixed_size_list(array.type) for array in arrays):
            return np.hstack([_column_as_matrix(array) for array in arrays], dtype=np.float64)
        joined = pa.concat_arrays(arrays).to_numpy() if arrays else np.empty(0)
        return joined.reshape(len(arrays), count).T

    def padded(values: np.ndarray) -> Tensor:
        tensor = empty(size, *values.shape[1:])
        array = tensor.numpy()
        array[:count] = values
        array[count:] = 0
        return tensor

    def flattened(lists: pa.LargeListArray, dtype: torch.dtype) -> Tensor:
        values = lists.flatten()
        tensor = empty(len(values), dtype=dtype)
        tensor.numpy()[:] = values.to_numpy()
        return tensor

    raw = as_matrix(columns_of("dense"))
    features = columns_of("bags")
    id_weights = columns_of("weights")
    dense = scaling.apply(raw) if scaling else np.where(np.isnan(raw), 0, raw)
    bags = pa.concat_arrays(features)
    lengths = empty(len(features), size, dtype=torch.int32)
    lengths.numpy()[:, :count] = np.diff(bags.offsets.to_numpy()).reshape(len(features), count)
    lengths.numpy()[:, count:] = 0
    weights = columns["sample_weight"].to_numpy() if "sample_weight" in columns else np.ones(count)

    return Batch(
        dense=padded(dense),
        labels=padded(as_matrix(columns_of("label"))),
        sample_weights=padded(weights),
        lengths=lengths,
        ids=flattened(bags, torch.int32 if bags.type.value_type == pa.int32() else torch.int64),
        id_weights=flattened(pa.concat_arrays(id_weights), torch.float32) if id_weights else None,
        counts=torch.from_numpy(lengths.numpy().sum(axis=1)),
        real=torch.from_numpy(np.array(count)),
        groups=torch.from_numpy(np.array(columns["group"])) if "group" in columns else None,
    )


def _column_as_matrix(column: pa.Array) -> np.ndarray:
    """Return a column of numbers as [samples, 1], and one of vectors as [samples, width]."""
    if pa.types.is_fixed_size_list(column.type):
        return column.flatten().to_numpy().reshape(len(column), column.type.list_size)
    return column.to_numpy()[:, None]
