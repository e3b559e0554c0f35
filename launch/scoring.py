"""The commands that use a trained model: `predict`, `recommend`, `evaluate` and `export`.

They only read their flags, and leave the work to `actors.score`. That is imported late, as torch
and Ray take seconds to load.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from launch.flags import (
    Columns,
    Decimal,
    Encoding,
    Format,
    Json,
    Overwrite,
    Quoting,
    SkipBadRows,
    as_flag,
    read_options,
    split_commas,
)
from trainer.core.errors import UserError
from trainer.core.sections.tasks import MAX_TOP
from trainer.inference.options import DEFAULT_TOP, IMPORTANCE_ROWS, Options

if TYPE_CHECKING:
    from actors.score.commands import ScoringJob


def _scorer_option(text: str, **more: Any) -> Any:
    return Option(help=text, rich_help_panel="Scorers", show_default=False, **more)


Run = Annotated[str, Argument(help="A run's folder, or one checkpoint's.", metavar="RUN")]
Data = Annotated[
    list[str], Option(help="Files, folders, globs or URIs, in order.", metavar="FILES")
]
# A shell turns `--data *.parquet` into one value and many arguments, which this catches.
More = Annotated[list[str] | None, Argument(hidden=True, metavar="")]
Output = Annotated[str, Option(help="The Parquet file to write.", metavar="FILE")]
Keep = Annotated[
    list[str] | None, Option(help="Columns to pass through.", metavar="A,B", show_default=False)
]
Items = Annotated[
    list[str] | None,
    Option(help="Items in place of the run's catalogue. Quote a glob.", metavar="FILES"),
]
Separator = Annotated[
    str | None,
    Option(help="The sign between a list's ids, if it is not the one in training.", metavar="SIGN"),
]

Scorers = Annotated[
    int | None, _scorer_option("How many share the input. Default: one a GPU.", min=1)
]
Address = Annotated[str | None, _scorer_option("A Ray head to run them on.", metavar="HOST:PORT")]
Device = Annotated[
    Literal["auto", "cpu", "cuda"], _scorer_option("Default: cuda if there is a GPU.")
]
Gpus = Annotated[float, _scorer_option("GPUs that each spreads the tables over. Default: 1.")]
BatchSize = Annotated[int | None, _scorer_option("Default: that of a worker in training.")]
Precision = Annotated[Literal["fp32", "bf16"] | None, _scorer_option("Default: the run's.")]
Compile = Annotated[
    bool,
    Option("--compile", help="On a GPU, replay one compiled graph.", rich_help_panel="Scorers"),
]
Storage = Annotated[
    list[str] | None, _scorer_option("Put a table on device, host or disk.", metavar="TABLE=TIER")
]
StorageDir = Annotated[
    str | None, _scorer_option("For tables on disk. Default: the temporary folder.")
]
HostGb = Annotated[float | None, _scorer_option("RAM that each one's tables may take.")]


def predict(
    run: Run,
    data: Data,
    output: Output,
    more: More = None,
    keep: Keep = None,
    overwrite: Overwrite = False,
    format: Format = None,
    encoding: Encoding = None,
    columns: Columns = None,
    quoting: Quoting = None,
    decimal: Decimal = None,
    skip_bad_rows: SkipBadRows = False,
    separator: Separator = None,
    scorers: Scorers = None,
    address: Address = None,
    device: Device = "auto",
    gpus: Gpus = 1,
    batch_size: BatchSize = None,
    precision: Precision = None,
    compile: Compile = False,
    storage: Storage = None,
    storage_dir: StorageDir = None,
    host_gb: HostGb = None,
) -> None:
    """Score files, with or without labels: a row of Parquet for each of theirs, in order."""
    _check_commas("--keep", keep, more)
    job = _job(locals())
    from actors.score import commands

    commands.predict(job, output, split_commas(keep), overwrite)


def recommend(
    run: Run,
    data: Data,
    output: Output,
    more: More = None,
    top: Annotated[int, Option(help="Items in each list.", min=1, max=MAX_TOP)] = DEFAULT_TOP,
    keep: Keep = None,
    include_seen: Annotated[
        bool, Option("--include-seen", help="Also list the items that a row has seen.")
    ] = False,
    items: Items = None,
    overwrite: Overwrite = False,
    format: Format = None,
    encoding: Encoding = None,
    columns: Columns = None,
    quoting: Quoting = None,
    decimal: Decimal = None,
    skip_bad_rows: SkipBadRows = False,
    separator: Separator = None,
    scorers: Scorers = None,
    address: Address = None,
    device: Device = "auto",
    gpus: Gpus = 1,
    batch_size: BatchSize = None,
    precision: Precision = None,
    compile: Compile = False,
    storage: Storage = None,
    storage_dir: StorageDir = None,
    host_gb: HostGb = None,
) -> None:
    """List a retrieval model's best items: a row of Parquet for each of the files', in order."""
    _check_commas("--keep", keep, more)
    _check_no_strays(items, more)
    job = _job(locals())
    from actors.score import commands

    commands.recommend(job, output, split_commas(keep), overwrite, top, include_seen, items or [])


def evaluate(
    run: Run,
    data: Data,
    more: More = None,
    as_json: Json = False,
    by: Annotated[
        list[str] | None,
        Option(help="Also by each of these columns' values, and by known ids.", metavar="A,B"),
    ] = None,
    importance: Annotated[
        bool, Option("--importance", help="Rank the inputs by what shuffling each one costs.")
    ] = False,
    importance_rows: Annotated[
        int | None, Option(help=f"In that ranking's sample. Default: {IMPORTANCE_ROWS:,}.", min=2)
    ] = None,
    group: Annotated[
        str | None, Option(help="GAUC's column, or '' for none. Default: the run's.")
    ] = None,
    sample_weight: Annotated[
        str | None, Option(help="The weights' column, or '' for none. Default: the run's.")
    ] = None,
    format: Format = None,
    encoding: Encoding = None,
    columns: Columns = None,
    quoting: Quoting = None,
    decimal: Decimal = None,
    skip_bad_rows: SkipBadRows = False,
    separator: Separator = None,
    scorers: Scorers = None,
    address: Address = None,
    device: Device = "auto",
    gpus: Gpus = 1,
    batch_size: BatchSize = None,
    precision: Precision = None,
    compile: Compile = False,
    storage: Storage = None,
    storage_dir: StorageDir = None,
    host_gb: HostGb = None,
) -> None:
    """Print a model's metrics on labelled files."""
    _check_commas("--by", by, more)
    if by and not split_commas(by):
        raise UserError("--by is empty. Name a column.")
    sampled = importance_rows or (IMPORTANCE_ROWS if importance else None)
    job = _job(locals())
    from actors.score import commands

    commands.evaluate(job, group, sample_weight, split_commas(by), sampled, as_json)


def export(
    run: Run,
    output: Annotated[str, Option(help="The folder to write.", metavar="FOLDER")],
    more: More = None,
    precision: Annotated[
        Literal["fp32", "fp16", "int8"] | None,
        Option(help="Of the tables. Default: as trained.", show_default=False),
    ] = None,
    parquet: Annotated[
        list[str] | None, Option(help="Tables to write as Parquet too.", metavar="A,B")
    ] = None,
    ids: Annotated[
        list[str] | None, Option(help="Files with the ids to list there.", metavar="FILES")
    ] = None,
    items: Items = None,
    overwrite: Overwrite = False,
    format: Format = None,
    encoding: Encoding = None,
    columns: Columns = None,
    quoting: Quoting = None,
    decimal: Decimal = None,
    skip_bad_rows: SkipBadRows = False,
) -> None:
    """Write a folder that serves without Shardline, Ray, TorchRec or FBGEMM."""
    reading = read_options(locals())
    _check_no_strays(items, more)
    files = _files("--ids", ids or [], more)
    from actors.score import exporting

    tables = split_commas(parquet)
    exporting.export(run, output, precision, tables, files, items or [], reading, overwrite)


def _job(flags: dict[str, Any]) -> "ScoringJob":
    """Check and gather what the commands with scorers share. `flags` is their `locals()`."""
    given = {name: flags[name] for name in Options.model_fields}
    given["storage"] = dict(map(_tier, flags["storage"] or []))
    given["storage_dir"] = flags["storage_dir"] and str(Path(flags["storage_dir"]).absolute())
    options = Options.checked(as_flag, **given)
    data = _files("--data", flags["data"], flags["more"])
    from actors.score.commands import ScoringJob
    from actors.score.scorer_group import Demand

    demand = Demand(options, flags["scorers"], flags["address"] or None)
    return ScoringJob(
        run=flags["run"],
        data=data,
        reading=read_options(flags),
        separator=flags["separator"],
        demand=demand,
    )


def _check_commas(flag: str, columns: list[str] | None, more: list[str] | None) -> None:
    """Refuse `--keep a b`, in which the b arrives among the files."""
    if columns and more and more[-1].isidentifier() and not Path(more[-1]).exists():
        raise UserError(f"{more[-1]!r} is no file. Separate the columns of {flag} with commas.")


def _check_no_strays(items: list[str] | None, more: list[str] | None) -> None:
    """Refuse `--items *.parquet`, of which all files but the first would go to another flag."""
    if items and more:
        raise UserError(
            f"It is not clear whether {more[0]!r} belongs to --items. Put globs in quotes, or "
            "give each file its own flag."
        )


def _files(flag: str, given: list[str], more: list[str] | None) -> list[str]:
    """Join a flag's values with the arguments that a shell has expanded after it."""
    if more and not given:
        raise UserError(f"{more[0]!r} belongs to no flag. Separate names with commas.")
    if more and len(given) > 1:
        raise UserError(f"{flag}: the files' order is lost. List all after one {flag}.")
    return [*given, *(more or [])]


def _tier(text: str) -> tuple[str, str]:
    """Split TABLE=TIER."""
    table, _, tier = text.rpartition("=")
    if not table:
        raise UserError(f"--storage: write {text!r} as TABLE=TIER, such as user=disk.")
    return table, tier
