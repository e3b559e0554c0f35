"""Finds and checks a run's data files before Ray starts, so that bad data fails early."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from trainer.core.errors import UserError, suggest
from trainer.core.schema import Retrieval
from trainer.core.sections.tasks import TaskConfig, check_tasks
from trainer.data.config import SPLITS, DataSpec
from trainer.data.discovery import survey
from trainer.data.discovery.completion import completed
from trainer.data.discovery.items import item_files
from trainer.data.discovery.label_fitting import fit_tasks
from trainer.data.discovery.listing import Listed, Lister, Note, some_of
from trainer.data.discovery.opening import THREADS, check_rows, open_files
from trainer.data.discovery.overlap import kept_apart
from trainer.data.discovery.side_files import without_copies
from trainer.data.sources.parquet import ParquetSource
from trainer.data.sources.source import UserFile
from trainer.data.synthetic import DrawnFile
from trainer.data.transforms.derivation import Derivation
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.values import fold
from trainer.io.outage import storage_threads


@dataclass(frozen=True)
class DiscoveredData:
    """Each split's files, and what their first rows add to the config."""

    spec: DataSpec  # with `data.vectors`, `data.types`, the boundaries and the tasks filled in
    files: dict[str, list[UserFile]]
    table_versions: dict[str, int]  # of each Delta Lake table, by its id
    # By feature, the possible separators that occur inside its ids. Scoring needs them to tell a
    # wrong separator from part of an id.
    signs_in_ids: dict[str, str]
    item_files: list[UserFile] = field(default_factory=list)  # of a retrieval task's `items`


def find_data(
    spec: DataSpec,
    note: Note,
    table_versions: Mapping[str, int] | None = None,
    checks_lists: bool = True,
    continued: Callable[[dict[str, TaskConfig]], dict[str, TaskConfig]] = dict,
    train: list[Listed] | None = None,
) -> DiscoveredData:
    """List each split's files, check their columns and first rows, and drop duplicates.

    `note` shows the user a message. A resumed run passes the `table_versions` that it started with,
    and turns `checks_lists` off, as it has settled how its lists are written. A warm start has
    the tasks that were fitted to the data `continued` from its checkpoint's. A followed run lists
    its first files itself, as `train`, and passes none once its spec is complete.
    """
    data = spec.data
    _check_expressions(spec)
    if spec.retrieval:
        _check_sides(spec, spec.retrieval)
    lister = Lister(note, table_versions)
    encoder = Encoder.of(spec)
    named = {split: getattr(data, split) for split in SPLITS if getattr(data, split)}
    if not named:  # the data is yet to be generated
        spec = completed(spec, [DrawnFile.of(data, spec.seed)])
        return DiscoveredData(spec, files={}, table_versions={}, signs_in_ids={})
    listed = {
        split: train if split == "train" and train is not None else lister.files(x, f"data.{split}")
        for split, x in named.items()
    }
    files = {
        split: open_files(found, data.read_options, encoder, f"data.{split}", note)
        for split, found in kept_apart(listed, note).items()
    }

    newest = [_last_with(name, files["train"], note) for name in data.optional]
    spec = completed(spec, files["train"])
    data = spec.data
    encoder = Encoder.of(spec)
    columns = [feature.column_or(name) for name, feature in spec.features.items()]
    reader = encoder.reading([*data.dense, *columns])
    first_rows = survey.heads(files["train"], reader)
    for file in filter(None, newest):
        first_rows += survey.heads([file], reader)
    unknown = [name for name in data.dense if name not in data.vectors]
    widths = data.vector_widths | survey.vector_widths(first_rows, unknown)
    spec = replace(spec, data=data.model_copy(update={"vectors": widths}))
    signs = survey.signs_in_ids(first_rows, spec.features)
    if checks_lists:
        of_ids = {name: x for name, x in spec.features.items() if not x.bucket_count}
        survey.check_lists(first_rows, of_ids)
        every_file = [file for split in files.values() for file in split]
        joined = encoder.reading_features(signs)
        survey.check_each(every_file, joined, lambda head: check_separators(head, spec, signs))
        seen = spec.retrieval.seen if spec.retrieval else None
        if seen and fold(str(seen.column)) not in map(fold, columns):
            remedy = f"Split them in data.derive, with string_split({seen.column}, {{}})."
            check = partial(survey.check_seen, seen=seen, remedy=remedy)
            survey.check_each(every_file, encoder.reading([str(seen.column)]), check)

    encoder = Encoder.of(spec)
    used = set(map(fold, encoder.names))
    held_out: list[UserFile] = []
    for split in reversed(named):  # training comes last, to be compared with the others
        key = f"data.{split}"
        trimmed = [_with_used_constants(file, used) for file in files[split]]
        is_followed = split == "train" and train is not None  # so its rows may be yet to come
        checked = check_rows(trimmed, encoder, key, None if is_followed else named[split])
        if split == "train":
            files[split] = without_copies(checked, encoder, key, note, held_out)
        else:
            files[split] = without_copies(checked, encoder, key, note)
            held_out += files[split]
    tasks = continued(fit_tasks(spec.tasks, files["train"], encoder, note))
    try:
        check_tasks(tasks, data.label)  # again, now that the classes are known
    except ValueError as error:
        raise UserError(str(error)) from None
    spec = replace(spec, tasks=tasks)
    _check_targets(held_out, Encoder.of(spec))
    items = []
    if (retrieval := spec.retrieval) and retrieval.task.items:
        items = item_files(spec, retrieval.task.items, f"tasks.{retrieval.label}.items", note)
    return DiscoveredData(spec, files, lister.versions, signs, items)


def _check_expressions(spec: DataSpec) -> None:
    """Refuse any that is not allowed, and optional columns that neither they nor the model read."""
    inputs = [*Derivation.of(spec.data).whole_query().inputs, *Encoder.of(spec).only_inputs().names]
    for name in spec.data.optional:
        if fold(name) not in map(fold, inputs):
            raise UserError(
                f"data.optional: {name!r} is not among the stored columns that the model or an "
                f"expression reads, and only they may be empty. {suggest(name, inputs)}"
            )


def _check_sides(spec: DataSpec, retrieval: Retrieval) -> None:
    """Refuse expressions by which the query would know its item.

    Both may be cut from one column, as a history and its last item are.
    """
    derivation = Derivation.of(spec.data)
    of_query = [x for _, x in retrieval.columns(spec, spec.data.dense, of_items=False)]
    stored = {fold(x) for x in of_query if not derivation.derived(x)}
    for column in spec.item_columns:
        inputs = derivation.query([column]).inputs
        if inputs and stored.issuperset(map(fold, inputs)):
            raise UserError(
                f"data.derive.{column}: the query reads all that this column of the item is made "
                f"from, which gives the answer away. Take {min(inputs)!r} out of its inputs."
            )
    of_items = set(map(fold, spec.item_columns))
    for column in (*of_query, *([str(retrieval.seen.column)] if retrieval.seen else [])):
        query = derivation.query([column])
        for read in (*query.expressions, *query.inputs):
            if fold(read) in of_items:
                raise UserError(
                    f"data.derive.{column}: it describes the query, and is made from the item's "
                    f"{read!r}, which gives the answer away. Remove it, or add it to "
                    f"tasks.{retrieval.label}.item_features."
                )


def _last_with(name: str, files: list[UserFile], note: Note) -> UserFile | None:
    """If some files lack an optional column, say which, and return the last that has it."""
    lacking = [file.path for file in files if file.lacks(name)]
    if not lacking:
        return None
    if len(lacking) == len(files):
        stored = [x for x in files[-1].stored_schema().names if x != name]
        raise UserError(
            f"data.optional: no training file has a column {name!r}. {suggest(name, stored)}"
        )
    note(f"{name!r} counts as empty in {some_of(lacking)}.")
    return [file for file in files if not file.lacks(name)][-1]


def _check_targets(held_out: list[UserFile], encoder: Encoder) -> None:
    """Read all held-out labels now, or a bad one would be met only after hours of training.

    Only Parquet needs it, as other formats and filtered rows are converted, and so read, before
    training.
    """

    def read_all(file: UserFile) -> None:
        deque(file.read(encoder.only_targets()), maxlen=0)

    with storage_threads(THREADS, "check") as pool:
        tables = (file for file in held_out if isinstance(file, ParquetSource))
        list(pool.map(read_all, () if encoder.filters else tables))


def check_separators(head: survey.FileHead, spec: DataSpec, signs: dict[str, str]) -> None:
    """Refuse a file whose lists are joined otherwise than those that `signs` were found in."""
    for name, in_ids in signs.items():
        remedy = f"Set features.{name}.separator to {{}}, and join the lists of all files alike."
        survey.check_separator(head, name, spec.features[name], in_ids, remedy)


def _with_used_constants(file: UserFile, used: set[str]) -> UserFile:
    """Drop the constant columns that the run does not read, or they would be fingerprinted."""
    constants = tuple((name, value) for name, value in file.constants if fold(name) in used)
    return replace(file, constants=constants)
