"""The arguments of `shardline prepare`, which imports little until they are checked."""

from dataclasses import fields
from typing import Annotated, Any

from typer import Argument, Option

from launch.flags import (
    Columns,
    Decimal,
    Encoding,
    Format,
    Overwrite,
    Quoting,
    SkipBadRows,
    read_options,
    split_commas,
)
from launch.prepare.request import DEFAULT_MEMORY_GB, PrepareRequest, Split, Task
from trainer.core.schema import MAX_SEQUENCE_LENGTH


def _option(text: str, metavar: str | None = "COLUMN", **more: Any) -> Any:
    return Option(help=text, metavar=metavar, show_default=False, **more)


def _joining(text: str, metavar: str) -> Any:
    return _option(text, metavar, rich_help_panel="Attributes")


def _splitting(text: str, metavar: str | None) -> Any:
    return _option(text, metavar, rich_help_panel="The split")


def prepare(
    events: Annotated[list[str], Argument(help="Files, folders, globs or URIs of the log.")],
    user: Annotated[str, _option("Who acted.")],
    item: Annotated[str, _option("On what.")],
    task: Annotated[Task, _option("What the model is to learn.", None)],
    output: Annotated[str, _option("For the splits and config.yaml.", "FOLDER")],
    time: Annotated[str | None, _option("When. Default: the files' order.")] = None,
    action: Annotated[str | None, _option("What was done, such as a rating.")] = None,
    label: Annotated[list[str] | None, _option("For ranking: a column, or NAME=SQL.")] = None,
    context: Annotated[
        list[str] | None, _option("For retrieval: columns that a request knows.", "A,B,...")
    ] = None,
    max_length: Annotated[
        int | None,
        _option(
            "Of a history. Default: 20, or by the log for next_item.",
            "N",
            min=1,
            max=MAX_SEQUENCE_LENGTH,
        ),
    ] = None,
    users: Annotated[str | None, _joining("A table with a row a user.", "FILE")] = None,
    users_key: Annotated[str | None, _joining("Its ids. Default: as --user.", "COLUMN")] = None,
    items: Annotated[str | None, _joining("A table with a row an item.", "FILE")] = None,
    items_key: Annotated[str | None, _joining("Its ids. Default: as --item.", "COLUMN")] = None,
    split: Annotated[
        Split | None, _splitting("Default: time, but each user's last two for next_item.", None)
    ] = None,
    valid_share: Annotated[float | None, _splitting("By time. Default: 0.1.", "SHARE")] = None,
    test_share: Annotated[float | None, _splitting("By time. Default: 0.1.", "SHARE")] = None,
    memory_gb: Annotated[
        float, Option(help="The RAM to stay within.", min=2, max=1e6, metavar="GB")
    ] = DEFAULT_MEMORY_GB,
    spill_dir: Annotated[
        str | None, _option("For what does not fit. Default: beside the output.", "FOLDER")
    ] = None,
    format: Format = None,
    encoding: Encoding = None,
    columns: Columns = None,
    quoting: Quoting = None,
    decimal: Decimal = None,
    skip_bad_rows: SkipBadRows = False,
    overwrite: Overwrite = False,
) -> None:
    """Turn a log of events into three splits with histories, and a config that trains on them."""
    given = dict(locals())
    given |= {
        "label": label or [],
        "context": split_commas(context),
        "reading": read_options(given),
    }
    request = PrepareRequest(**{field.name: given[field.name] for field in fields(PrepareRequest)})
    from launch.prepare import command

    print(*command.prepare(request), sep="\n")
