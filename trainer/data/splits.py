"""A run's data sets and their statistics, which the driver works out once for all workers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.core.errors import UserError
from trainer.data.config import DataConfig, DataSpec
from trainer.data.dataset import Dataset, assemble
from trainer.data.discovery.finding import DiscoveredData
from trainer.data.loader.arrow_ops import rebatch
from trainer.data.loader.loader import DataLoader
from trainer.data.loader.sampler import Sampler, cut
from trainer.data.sources.file_slice import FileSlice
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.normalize import Scaling
from trainer.runtime.comm import Communicator

BAG_SAMPLE_ROWS = 4096  # the first rows, on which bag lengths are measured
SPREAD = 10  # under `valid_from: spread`, validation rows come from so many ranges


@dataclass(frozen=True)
class Splits:
    """Each split's data set, and the statistics of the training data. It makes their loaders."""

    datasets: dict[str, Dataset]
    scaling: Scaling | None
    bag_lengths: dict[str, float]  # each feature's mean, for the planner's costs
    lists: list[str]  # the features that come as lists, with no separator
    skipped: dict[str, int]  # the number of skipped bad rows, for each split that has any
    # As in `discovery.finding.DiscoveredData`. The checkpoints keep them.
    signs_in_ids: dict[str, str] = field(default_factory=dict)
    table_versions: dict[str, int] = field(default_factory=dict)

    def epoch_steps(self, spec: DataSpec) -> int:
        return Sampler.for_training(spec, self.datasets["train"].rows).batches

    def training_loader(self, spec: DataSpec, comm: Communicator) -> DataLoader:
        """Return the loader of this worker's slice of every training batch."""
        dataset = self.datasets["train"]
        sampler = Sampler.for_training(spec, dataset.rows)
        return self._loader(spec, dataset, sampler, comm, in_memory=spec.data.in_memory)

    def evaluation_loader(self, spec: DataSpec, split: str, comm: Communicator) -> DataLoader:
        """Return the loader of this worker's share of a split, in the files' order."""
        dataset = self.datasets[split]
        sampler = Sampler.for_evaluation(spec, dataset.rows, comm.size)
        return self._loader(spec, dataset, sampler, comm, in_memory=False)

    @classmethod
    def of(
        cls, found: DiscoveredData, converted: dict[str, FileSlice], scaling: Scaling | None = None
    ) -> Self:
        """Make the splits of the found files. `converted` has the unseekable ones' caches."""
        splits = cls.measure(found.spec, assemble(found.files, converted), scaling)
        return replace(splits, signs_in_ids=found.signs_in_ids, table_versions=found.table_versions)

    @classmethod
    def measure(
        cls, spec: DataSpec, datasets: dict[str, Dataset], scaling: Scaling | None = None
    ) -> Self:
        """Hold out validation rows if the config asks, and measure the training data.

        A trained model passes its own `scaling`, as it expects dense values on that scale.
        """
        skipped = {
            split: sum(source.skipped for source in dataset.sources)
            for split, dataset in datasets.items()
        }
        if spec.data.valid_share:
            datasets = datasets | _held_out(spec.data, datasets["train"])
        encoder = Encoder.of(spec)
        train = datasets["train"]
        head = first_rows(train.read(encoder, 0, min(train.rows, BAG_SAMPLE_ROWS)))
        return cls(
            datasets=datasets,
            scaling=scaling or Scaling.fit(spec.data, train, encoder),
            bag_lengths=bag_lengths(spec, head),
            lists=[
                name
                for name, lengths in _lengths(spec, head)
                if spec.features[name].separator is None and lengths.max() > 1
            ],
            skipped={split: count for split, count in skipped.items() if count},
        )

    def _loader(
        self,
        spec: DataSpec,
        dataset: Dataset,
        sampler: Sampler,
        comm: Communicator,
        in_memory: bool,
    ) -> DataLoader:
        return DataLoader(
            dataset,
            sampler,
            Encoder.of(spec),
            self.scaling,
            rank=comm.rank,
            workers=comm.size,
            pinned=comm.device.type != "cpu",
            in_memory=in_memory,
        )


def first_rows(samples: Iterable[pa.RecordBatch]) -> pa.RecordBatch:
    return next(rebatch(samples, BAG_SAMPLE_ROWS))


def bag_lengths(spec: DataSpec, samples: pa.RecordBatch) -> dict[str, float]:
    """Return each feature's mean number of ids in a sample."""
    return {name: float(lengths.mean()) for name, lengths in _lengths(spec, samples)}


def _lengths(spec: DataSpec, samples: pa.RecordBatch) -> Iterator[tuple[str, np.ndarray]]:
    for n, name in enumerate(spec.features):
        yield name, pc.list_value_length(samples[f"bags{n}"]).to_numpy()


def held_out_rows(rows: int, share: float, parts: int) -> list[range]:
    """Split the rows into `parts` equal ranges, and return the last `share` of each."""
    held = round(share * rows)
    found = []
    start = 0
    for n in range(parts):
        train_stop = start + len(cut(rows - held, parts, n))
        start = train_stop + len(cut(held, parts, n))
        found.append(range(train_stop, start))
    return found


def _held_out(data: DataConfig, whole: Dataset) -> dict[str, Dataset]:
    """Split the training files' rows into the data sets `train` and `valid`."""
    assert data.valid_share
    parts = SPREAD if data.valid_from == "spread" else 1
    ranges = held_out_rows(whole.rows, data.valid_share, parts)
    held = sum(map(len, ranges))
    if not 0 < held < whole.rows:
        raise UserError(
            f"data.valid_share: {data.valid_share:g} of {whole.rows:,} rows leaves none to "
            f"{'train' if held else 'validate'} on. Change it."
        )
    train = list[FileSlice]()
    valid = list[FileSlice]()
    start = 0
    for rows in ranges:
        train += whole.between(start, rows.start)
        valid += whole.between(rows.start, rows.stop)
        start = rows.stop
    return {"train": Dataset(train), "valid": Dataset(valid)}
