"""Makes a run's splits: converts files, holds out rows, shuffles ordered data, and measures it."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial

import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.config import DataSpec, ValidFrom
from trainer.data.dataset import Dataset, assemble, unseekable
from trainer.data.discovery.finding import DiscoveredData
from trainer.data.discovery.items import check_item_lists, listed_items, trained_items
from trainer.data.discovery.listing import Note
from trainer.data.id_statistics import IdStatistics
from trainer.data.jobs import Runner, run_here
from trainer.data.loader.arrow_ops import rebatch
from trainer.data.loader.windows import WindowShape, record_bytes
from trainer.data.preparation.copies import Selection, copied
from trainer.data.preparation.evidence import ordered_by
from trainer.data.preparation.grouping import grouped_by
from trainer.data.preparation.held_out import HeldOut, held_out_count
from trainer.data.preparation.popularity import counted
from trainer.data.preparation.probes import Probes, longest_bags, read_probes
from trainer.data.sources.conversion import convert_all
from trainer.data.sources.source import UserFile
from trainer.data.splits import Splits
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.normalize import Scaling

HEAD_ROWS = 4096  # the first rows, on which the planner's `IdStatistics` are measured


def prepare(
    found: DiscoveredData,
    cache_dir: str,
    note: Note,
    run: Runner = run_here,
    scaling: Scaling | None = None,
    valid_from: ValidFrom | None = None,
) -> Splits:
    """Return the splits of the found files. All that takes long goes through `run`.

    A trained model passes its own `scaling`, as it expects dense values on that scale. A resumed
    run passes how it has held out its rows, as `valid_from`.
    """
    spec = found.spec
    data = spec.data
    encoder = Encoder.of(spec)
    datasets = converted(found.files, spec, cache_dir, note, run)
    skipped = {split: sum(x.skipped for x in rows.sources) for split, rows in datasets.items()}

    whole = datasets["train"]
    lengths = bag_lengths(datasets, encoder, run)
    statistics, lists = measure_ids(spec, whole, lengths["train"], run)
    shapes = {
        split: WindowShape.of(encoder, spec.batch_size, lengths[split], statistics.text_bytes)
        for split in datasets
    }
    shape = shapes["train"]
    copy = partial(
        copied, encoder=encoder, record_bytes=shape.record_bytes, cache=cache_dir, run=run
    )

    @cache
    def probes() -> Probes:
        (result,) = run([lambda _: read_probes(whole, encoder, lengths["train"])])
        return result

    held_out = None
    if data.valid_share:
        count = held_out_count(whole.rows, data.valid_share)
        way = valid_from or data.valid_from
        if way == "auto":
            # A column that only the newer files have sets their rows apart, but by time.
            ids = {name: x for name, x in probes().ids.items() if name not in data.optional}
            always = probes()._replace(ids=ids)
            (key,) = run([partial(grouped_by, whole, count, found.files["train"], encoder, always)])
            way = "random" if key else "end"
            if key:
                note(
                    f"The rows are grouped by {key!r}, so those for validation are drawn at random."
                )
        held_out = HeldOut(whole.rows, count, way)
        shapes["valid"] = shape

    shuffles = False
    train_rows = whole.rows - (held_out.count if held_out else 0)
    if data.shuffle and not shape.holds(train_rows) and (column := ordered_by(probes())):
        note(f"The rows are not mixed, as {column!r} shows. Shuffling them into {cache_dir}.")
        shuffles = True

    if held_out and held_out.way == "random":
        datasets["train"] = copy(whole, Selection(shuffles, held_out))
        datasets["valid"] = copy(whole, Selection(False, held_out, is_valid=True))
    else:
        if held_out:
            datasets["train"], datasets["valid"] = held_out.split(whole)
        if shuffles:
            datasets["train"] = copy(datasets["train"], Selection(shuffles))

    catalogue = None
    if spec.retrieval:
        check_item_lists(spec, found.item_files, lists, found.signs_in_ids)
        read = listed_items if found.item_files else trained_items
        files = found.item_files or found.files["train"]
        (catalogue,) = run([lambda _: read(spec, files)])
        catalogue = counted(catalogue, spec, datasets["train"], run)

    return Splits(
        spec=spec,
        datasets=datasets,
        shapes=shapes,
        scaling=scaling or Scaling.fit(data, datasets["train"], encoder),
        id_statistics=statistics,
        lists=lists,
        skipped={split: count for split, count in skipped.items() if count},
        valid_from=held_out.way if held_out else None,
        signs_in_ids=found.signs_in_ids,
        table_versions=found.table_versions,
        catalogue=catalogue,
    )


def converted(
    files: dict[str, list[UserFile]], spec: DataSpec, cache_dir: str, note: Note, run: Runner
) -> dict[str, Dataset]:
    """Return each split's data set, having converted the files that need it."""
    if sequential := unseekable(files):
        purpose = "to the rows of data.where" if spec.data.where else "for reading in parallel"
        note(f"Converting {len(sequential)} file{'s' * (len(sequential) > 1)} {purpose}.")
    return assemble(files, convert_all(sequential, Encoder.of(spec), cache_dir, run))


def bag_lengths(
    datasets: dict[str, Dataset], encoder: Encoder, run: Runner
) -> dict[str, dict[str, float]]:
    """Return each split's `longest_bags`."""
    (lengths,) = run([lambda _: {name: longest_bags(x, encoder) for name, x in datasets.items()}])
    return dict(lengths)


def measure_ids(
    spec: DataSpec, train: Dataset, lengths: dict[str, float], run: Runner
) -> tuple[IdStatistics, list[str]]:
    """Return the statistics of the first rows' ids, and the features that come as lists."""
    encoder = Encoder.of(spec)
    head = first_rows(train.read(encoder, 0, min(train.rows, HEAD_ROWS)))
    statistics = IdStatistics.measure(encoder, head)
    if spec.keyed or encoder.carried:
        (size,) = run([lambda _: _mean_record(train, encoder, len(head))])
        text_bytes = round(size - record_bytes(encoder, statistics.bag_lengths))
        statistics = replace(statistics, text_bytes=text_bytes)
    # The first rows may be from files that lack a column.
    optional = {name: x for name, x in lengths.items() if name in spec.data.optional}
    return replace(statistics, bag_lengths=statistics.bag_lengths | optional), _lists(spec, head)


def first_rows(samples: Iterable[pa.RecordBatch]) -> pa.RecordBatch:
    return next(rebatch(samples, HEAD_ROWS))


def _mean_record(dataset: Dataset, encoder: Encoder, rows: int) -> float:
    """Return the mean bytes of the first `rows` records."""
    pieces = dataset.read(encoder.packing(), 0, rows)
    return sum(pc.sum(pc.binary_length(x.column(0)), min_count=0).as_py() for x in pieces) / rows


def _lists(spec: DataSpec, samples: pa.RecordBatch) -> list[str]:
    """Return the features that come as lists, with no separator."""
    longest = (pc.max(pc.list_value_length(samples[f"bags{n}"])) for n in range(len(spec.features)))
    pairs = zip(spec.features.items(), longest, strict=True)
    return [name for (name, feature), most in pairs if not feature.separator and most.as_py() > 1]
