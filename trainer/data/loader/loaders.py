"""`Loaders`: a process's decoders for a run's splits, and the loaders that draw on them."""

from collections.abc import Callable
from functools import partial

from trainer.data.dataset import Dataset
from trainer.data.loader.decoder import Decoder
from trainer.data.loader.groups import Group
from trainer.data.loader.loader import DataLoader
from trainer.data.loader.negatives import Negatives
from trainer.data.loader.sampler import Part
from trainer.data.loader.windows import MAX_FETCHES
from trainer.data.preparation.popularity import counts_of
from trainer.data.records.collation import Collator
from trainer.data.records.records import Records
from trainer.data.sources.conversion import CachedBlock
from trainer.data.sources.file_slice import FileSlice
from trainer.data.sources.parquet import ParquetSource
from trainer.data.splits import Splits
from trainer.data.transforms.encoder import Encoder
from trainer.runtime.comm import Communicator

# Calls `Loaders.part` in the process with this index, with the arguments that follow.
Remote = Callable[[int, str, Part, int], Records]


class Loaders:
    """The `LoaderFactory` of a run.

    Each stream is decoded by one of `decoders` processes, which `remote` reaches: the workers, or
    else the readers. With no `remote`, this process decodes all that its worker needs.
    """

    def __init__(self, splits: Splits, decoders: int = 1, remote: Remote | None = None) -> None:
        self._splits = splits
        self._count = decoders
        self._remote = remote
        self._encoder = Encoder.of(splits.spec).packing()
        self._samplers = {split: splits.sampler(split) for split in splits.datasets}
        self._decoders = {}
        self.group: Group | None = None  # what a followed run now trains on
        for split, dataset in splits.datasets.items():
            if cache := splits.spec.data.cache_dir:
                dataset = _cached(dataset, cache)
            size = splits.shapes[split].record_bytes
            sampler = self._samplers[split]
            self._decoders[split] = Decoder(dataset, sampler, self._encoder, size, decoders)

    def open_group(self, group: Group) -> None:
        """Make a group the `train` split. All workers must be done with the one before."""
        if self.group:
            del self._samplers[self.group.split], self._decoders[self.group.split]
        sampler = self._samplers[group.split] = self._splits.group_sampler(group)
        size = self._splits.shapes["train"].record_bytes
        decoder = Decoder(group.dataset, sampler, self._encoder, size, self._count)
        self._decoders[group.split] = decoder
        self.group = group

    def loader(self, split: str, comm: Communicator) -> DataLoader:
        """Return the loader of this worker's slice of each of a split's batches."""
        splits = self._splits
        is_training = split == "train"
        group = self.group if is_training else None
        split = group.split if group else split
        # Each thread that decodes holds on to memory, so there are few unless they wait for others.
        own_threads = min(2 * self._decoders[split].threads, MAX_FETCHES)
        collator = Collator(self._encoder.layout, splits.scaling, pinned=comm.device.type != "cpu")
        negatives = None
        if catalogue := splits.catalogue:
            if group and group.labels:
                as_label = counts_of(catalogue.keys, group.labels)
                catalogue = catalogue.with_counts(as_label, catalogue.popularity)
            rows = self._samplers[split].rows if is_training else None
            negatives = Negatives(splits.spec, catalogue, collator, comm.rank, comm.size, rows)
        return DataLoader(
            self._samplers[split],
            partial(self._fetch, split),
            collator,
            rank=comm.rank,
            workers=comm.size,
            in_memory=is_training and splits.spec.data.in_memory,
            fetches=MAX_FETCHES if self._remote else own_threads,
            negatives=negatives,
            first_step=group.first_step if group else 0,
        )

    def part(self, split: str, part: Part, first_window: int) -> Records:
        """Decode a part here."""
        return self._decoders[split].part(part, first_window)

    def _fetch(self, split: str, part: Part, first_window: int) -> Records:
        if not self._remote:
            return self.part(split, part, first_window)
        owner = self._samplers[split].owner(part, self._count)
        return self._remote(owner, split, part, first_window)


def _cached(dataset: Dataset, cache: str) -> Dataset:
    """Return the data set with the same blocks, of which those of Parquet go through the cache."""
    sources = list[FileSlice]()
    for source in dataset.sources:
        if isinstance(source, ParquetSource):
            sources += [CachedBlock(x.path, x.rows, x, cache) for x in source.blocks()]
        else:
            sources.append(source)
    return Dataset(sources)
