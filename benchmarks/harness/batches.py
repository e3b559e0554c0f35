"""A config's data and batches, for benchmarks that train or read in their own process."""

from pathlib import Path

import torch

from benchmarks.harness.report import progress
from trainer.config import Config
from trainer.data.batch import Batch
from trainer.data.discovery.finding import find_data
from trainer.data.loader.loader import DataLoader
from trainer.data.loader.loaders import Loaders
from trainer.data.preparation.prepare import prepare
from trainer.data.splits import Splits
from trainer.data.synthetic import generate
from trainer.runtime.comm import Communicator

CPU = torch.device("cpu")


def splits_of(config: Config, cache: str | Path) -> Splits:
    """`cache` is used only if the data must be converted or shuffled."""
    return prepare(find_data(config.data_spec, progress), str(cache), progress)


def generated_splits(config: Config, folder: str) -> Splits:
    """Write the files that `data.generate` describes into `folder`, and open them."""
    data = generate(config.data, config.run.seed, folder)
    return splits_of(config.model_copy(update={"data": data}), folder)


def training_loader(
    splits: Splits, device: torch.device = CPU, rank: int = 0, workers: int = 1
) -> DataLoader:
    """Return a loader of the batches that training gets, in its order."""
    return Loaders(splits).loader("train", Communicator(device, rank, workers))


def distinct_ids(config: Config, batch: Batch) -> dict[str, int]:
    """Return how many of each table's rows the batch touches."""
    by_feature = batch.ids.long().split(batch.counts.tolist())
    by_table: dict[str, list[torch.Tensor]] = {name: [] for name in config.tables}
    for feature, ids in zip(config.features.values(), by_feature, strict=True):
        by_table[feature.table].append(ids)
    return {name: len(torch.cat(ids).unique()) for name, ids in by_table.items()}
