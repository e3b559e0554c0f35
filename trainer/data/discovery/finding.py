"""A run's data files, found and checked before Ray starts."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace

from trainer.data.config import SPLITS, DataSpec
from trainer.data.discovery import survey
from trainer.data.discovery.listing import Lister, Note
from trainer.data.discovery.opening import THREADS, check_rows, open_files
from trainer.data.discovery.overlap import kept_apart
from trainer.data.discovery.side_files import without_copies
from trainer.data.sources.parquet import ParquetSource
from trainer.data.sources.source import UserFile
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.values import fold
from trainer.io.outage import storage_threads


@dataclass(frozen=True)
class Found:
    """Each split's files, and what their first rows add to the config."""

    spec: DataSpec  # with `data.vectors` filled in
    files: dict[str, list[UserFile]]
    table_versions: dict[str, int]  # of each Delta Lake table, by its id
    signs_in_ids: dict[str, str]  # by which scoring tells another separator from part of an id


def find_data(
    spec: DataSpec,
    note: Note,
    table_versions: Mapping[str, int] | None = None,
    checks_lists: bool = True,
) -> Found:
    """A resumed run brings its `table_versions`, and has settled how its lists are written."""
    data = spec.data
    lister = Lister(note, table_versions)
    encoder = Encoder.of(spec)
    named = {split: entries for split in SPLITS if (entries := getattr(data, split))}
    if not named:  # they are yet to be generated
        return Found(spec, {}, {}, {})
    listed = {split: lister.files(entries, f"data.{split}") for split, entries in named.items()}
    files = {
        split: open_files(found, data.read_options, encoder, f"data.{split}", note)
        for split, found in kept_apart(listed, note).items()
    }

    first_rows = survey.heads(files["train"], [*data.dense, *spec.features])
    unknown = [name for name in data.dense if name not in data.vectors]
    widths = data.vector_widths | survey.vector_widths(first_rows, unknown)
    spec = replace(spec, data=data.model_copy(update={"vectors": widths}))
    signs = survey.signs_in_ids(first_rows, spec.features)
    if checks_lists:
        survey.check_lists(first_rows, spec.features)
        every_file = [file for split in files.values() for file in split]
        survey.check_each(every_file, signs, lambda head: _check_separators(head, spec, signs))

    encoder = Encoder.of(spec)
    used = set(map(fold, encoder.names))
    held_out: list[UserFile] = []
    for split in reversed(named):  # training comes last, to be compared with the others
        key = f"data.{split}"
        checked = check_rows(
            [_with_constants(x, used) for x in files[split]], encoder, key, named[split]
        )
        files[split] = without_copies(
            checked, encoder, key, note, held_out if split == "train" else ()
        )
        held_out += files[split] if split != "train" else []
    # Or a bad label would be met only after hours of training. Other formats are converted first.
    with storage_threads(THREADS, "check") as pool:
        targets = (x.read(encoder.only_targets()) for x in held_out if isinstance(x, ParquetSource))
        deque(pool.map(lambda samples: deque(samples, maxlen=0), targets), maxlen=0)
    return Found(spec, files, lister.versions, signs)


def _check_separators(head: survey.Head, spec: DataSpec, signs: dict[str, str]) -> None:
    for name, in_ids in signs.items():
        remedy = f"Set features.{name}.separator to {{}}, and join the lists of all files alike."
        survey.check_separator(head, name, spec.features[name], in_ids, remedy)


def _with_constants(file: UserFile, used: set[str]) -> UserFile:
    """Keep only those that the run reads, as they count for the file's fingerprint."""
    return replace(file, constants=tuple(x for x in file.constants if fold(x[0]) in used))
