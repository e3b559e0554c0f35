"""A followed run's `Splits`: measured once on its first group, and then taken from the record."""

from trainer.data.config import DataSpec
from trainer.data.dataset import Dataset
from trainer.data.discovery.finding import DiscoveredData
from trainer.data.discovery.listing import Note
from trainer.data.following.journal import Measures
from trainer.data.jobs import Runner
from trainer.data.loader.windows import WindowShape
from trainer.data.preparation.prepare import bag_lengths, converted, measure_ids
from trainer.data.splits import Splits
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.normalize import Scaling


def measure(spec: DataSpec, first_group: Dataset, run: Runner) -> Measures:
    """Measure the first group as an ordinary run does all its training data."""
    encoder = Encoder.of(spec)
    lengths = bag_lengths({"train": first_group}, encoder, run)["train"]
    statistics, lists = measure_ids(spec, first_group, lengths, run)
    return Measures(
        lists=lists,
        scaling=Scaling.fit(spec.data, first_group, encoder),
        id_statistics=statistics,
        shape=WindowShape.of(encoder, spec.batch_size, lengths, statistics.text_bytes),
    )


def splits_of(
    found: DiscoveredData, measures: Measures, cache_dir: str, note: Note, run: Runner
) -> Splits:
    """Return the splits, given the files for validation and the test."""
    spec = found.spec
    encoder = Encoder.of(spec)
    datasets = converted(found.files, spec, cache_dir, note, run)
    del datasets["train"]
    text_bytes = measures.id_statistics.text_bytes
    shapes = {
        split: WindowShape.of(encoder, spec.batch_size, lengths, text_bytes)
        for split, lengths in bag_lengths(datasets, encoder, run).items()
    }
    skipped = {split: sum(x.skipped for x in rows.sources) for split, rows in datasets.items()}
    return Splits(
        spec=spec,
        datasets=datasets,
        shapes=shapes | {"train": measures.shape},
        scaling=measures.scaling,
        id_statistics=measures.id_statistics,
        lists=measures.lists,
        skipped={split: count for split, count in skipped.items() if count},
        valid_from=None,
        signs_in_ids=found.signs_in_ids,
        table_versions=found.table_versions,
    )
