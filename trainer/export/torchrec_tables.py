"""A checkpoint's hashed tables as TorchRec's `EmbeddingBagCollection`, and the input that it takes.

TorchRec pools a table in one way, and weights all features or none. So if a feature is weighted, or
a table is both summed and averaged, every table is summed and the input's weights make the means.
A sequence is summed.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from trainer.checkpoint.reader import CheckpointReader
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.core.schema import FeatureConfig
from trainer.data.batch import Batch
from trainer.export.tables import CHUNK_VALUES
from trainer.models.build import seeded
from trainer.ops.torchrec_types import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    KeyedJaggedTensor,
    PoolingType,
)


def embedding_bag_collection(saved: CheckpointReader) -> EmbeddingBagCollection:
    """Return the tables that have `rows`, whole and in fp32 on the CPU."""
    features = _hashed_features(saved.config)
    is_weighted = _needs_weights(features)
    configs = []
    for name in dict.fromkeys(feature.table for feature in features.values()):
        if "." in name:
            raise UserError(f"TorchRec cannot name a table {name!r}, as it has a point.")
        own = [key for key, feature in features.items() if feature.table == name]
        is_mean = features[own[0]].pooling == "mean" and not is_weighted
        table = saved.config.tables[name]
        configs.append(
            EmbeddingBagConfig(
                name=name,
                num_embeddings=table.rows,
                embedding_dim=table.dim,
                feature_names=own,
                pooling=PoolingType.MEAN if is_mean else PoolingType.SUM,
            )
        )
    with seeded(0):  # the caller's generator must not go into values that are overwritten
        collection = EmbeddingBagCollection(configs, is_weighted, torch.device("cpu"))
    for config in configs:
        store = saved.sparse_store(config.name)
        saved.restore([store])
        weights = collection.embedding_bags[config.name].weight.data
        for rows in torch.arange(len(weights)).split(CHUNK_VALUES // config.embedding_dim):
            weights[rows] = store.rows(rows).float()
    return collection


def keyed_jagged_tensor(config: Config, batches: Iterable[Batch]) -> KeyedJaggedTensor:
    """Return the real samples' rows in the tables of `embedding_bag_collection`."""
    features = _hashed_features(config)
    # For each feature, the lengths, rows and weights of each batch.
    none = torch.zeros(0, dtype=torch.int64)
    parts = {name: [(none, none, torch.zeros(0))] for name in features}
    for batch in batches:
        given = batch.id_weights
        all_rows = batch.ids.split(batch.counts.tolist())
        for (name, feature), lengths, rows in zip(
            config.features.items(), batch.lengths[:, : batch.real], all_rows, strict=False
        ):
            weights: Tensor = torch.ones(len(rows))
            if feature.is_weighted and given is not None:
                weights, given = given.tensor_split([len(rows)])
            elif feature.needs_divisor:
                weights /= lengths.repeat_interleave(lengths)
            if name in parts:
                parts[name].append(
                    (lengths.long(), rows.to(torch.int64, copy=True), weights.clone())
                )
    flat = (part for own in parts.values() for part in own)
    lengths, rows, weights = map(torch.cat, zip(*flat, strict=True))
    needed = weights if _needs_weights(features) else None
    return KeyedJaggedTensor(list(features), rows, needed, lengths)


def _hashed_features(config: Config) -> dict[str, FeatureConfig]:
    features = {name: x for name, x in config.features.items() if config.tables[x.table].rows}
    if not features:
        raise UserError(
            "All of the model's tables are keyed, and an EmbeddingBagCollection has no ids. Train "
            "with tables that have `rows`, or take the vectors of `shardline export`."
        )
    return features


def _needs_weights(features: dict[str, FeatureConfig]) -> bool:
    ways = {(feature.table, feature.pooling == "mean") for feature in features.values()}
    is_mixed = len(ways) > len({table for table, _ in ways})
    return is_mixed or any(feature.is_weighted for feature in features.values())
