"""A config's data and batches, for benchmarks that train or read in their own process."""

from typing import Any

import torch

from trainer.config import Config
from trainer.data.batch import Batch
from trainer.data.dataset import Dataset, assemble
from trainer.data.discovery.finding import find_data
from trainer.data.loader.loader import DataLoader
from trainer.data.loader.sampler import Sampler
from trainer.data.splits import Splits
from trainer.data.synthetic import generate
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.normalize import Scaling


def datasets_of(config: Config) -> dict[str, Dataset]:
    """Return the config's data by split. Its files must be Parquet, which needs no conversion."""
    return assemble(find_data(config.data_spec, print).files, {})


def splits_of(config: Config) -> Splits:
    return Splits.measure(config.data_spec, datasets_of(config))


def generated_splits(config: Config, folder: str) -> Splits:
    """Write the files that `data.generate` describes into `folder`, and open them."""
    data = generate(config.data, config.run.seed, folder)
    return splits_of(config.model_copy(update={"data": data}))


def training_loader(
    config: Config, dataset: Dataset, scaling: Scaling | None = None, **options: Any
) -> DataLoader:
    """Return a loader of the batches that training gets, in its order. `options` are its own."""
    sampler = Sampler.for_training(config.data_spec, dataset.rows)
    return DataLoader(dataset, sampler, Encoder.of(config.data_spec), scaling, **options)


def distinct_ids(config: Config, batch: Batch) -> dict[str, int]:
    """Return how many of each table's rows the batch touches."""
    by_feature = batch.ids.long().split(batch.counts.tolist())
    by_table: dict[str, list[torch.Tensor]] = {name: [] for name in config.tables}
    for feature, ids in zip(config.features.values(), by_feature, strict=True):
        by_table[feature.table].append(ids)
    return {name: len(torch.cat(ids).unique()) for name, ids in by_table.items()}
