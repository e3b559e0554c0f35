"""A followed run's `Splits`: measured once on its first group, and then taken from the record."""

import numpy as np

from trainer.data.catalogue import Catalogue
from trainer.data.dataset import Dataset
from trainer.data.discovery.finding import DiscoveredData
from trainer.data.discovery.items import check_item_lists, listed_items
from trainer.data.discovery.listing import Note
from trainer.data.following.journal import Measures
from trainer.data.jobs import Runner
from trainer.data.loader.windows import WindowShape
from trainer.data.preparation.popularity import counted
from trainer.data.preparation.prepare import bag_lengths, converted, measure_ids
from trainer.data.splits import Splits
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.normalize import Scaling


def measure(found: DiscoveredData, first_group: Dataset, run: Runner) -> Measures:
    """Measure the first group as an ordinary run does all its training data."""
    spec = found.spec
    encoder = Encoder.of(spec)
    lengths = bag_lengths({"train": first_group}, encoder, run)["train"]
    statistics, lists = measure_ids(spec, first_group, lengths, run)
    popularity = {}
    if catalogue := _catalogue(found, lists, run):
        counts = counted(catalogue, spec, first_group, run).popularity
        popularity = dict(np.column_stack([catalogue.keys, counts])[counts > 0].tolist())
    return Measures(
        popularity=popularity,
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
    if catalogue := _catalogue(found, measures.lists, run):
        counts = np.array([measures.popularity.get(key, 0) for key in catalogue.keys.tolist()])
        catalogue = catalogue.with_counts(catalogue.as_label, counts)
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
        catalogue=catalogue,
    )


def _catalogue(found: DiscoveredData, lists: list[str], run: Runner) -> Catalogue | None:
    """Return a retrieval task's items, with no counts."""
    if not found.spec.retrieval:
        return None
    check_item_lists(found.spec, found.item_files, lists, found.signs_in_ids)
    catalogue: Catalogue
    (catalogue,) = run([lambda _: listed_items(found.spec, found.item_files)])
    return catalogue
