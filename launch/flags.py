"""Arguments that several commands take."""

from typing import Annotated, Any

from typer import Argument, Option

from trainer.core.errors import UserError
from trainer.data.sources import options

ConfigName = Annotated[
    str, Argument(help="A YAML file, or a recipe such as quickstart.", metavar="CONFIG")
]
Overrides = Annotated[
    list[str] | None, Argument(help="Settings as key.path=value.", show_default=False)
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _reading(text: str, *flags: str, **more: Any) -> Any:
    return Option(*flags, help=text, rich_help_panel="Reading files", show_default=False, **more)


Format = Annotated[options.Format | None, _reading("For files whose names do not tell.")]
Encoding = Annotated[str | None, _reading("Of text that is not UTF-8.", metavar="NAME")]
Columns = Annotated[
    list[str] | None, _reading("Of text with no header, in order.", metavar="A,B,...")
]
Quoting = Annotated[options.Quoting | None, _reading("none: a quote is plain text.")]
Decimal = Annotated[options.DecimalSign | None, _reading("The decimal sign of text.")]
SkipBadRows = Annotated[
    bool, _reading("Skip rows with the wrong number of fields.", "--skip-bad-rows")
]


def read_options(flags: dict[str, Any]) -> options.ReadOptions:
    """Gather the flags above from a command's arguments."""
    columns = [name.strip() for text in flags["columns"] or [] for name in text.split(",")]
    if "" in columns or len(set(columns)) < len(columns):
        raise UserError("--columns: give each column a name of its own, also one that is not used.")
    try:
        encoding = flags["encoding"] and options.checked_encoding(flags["encoding"])
    except ValueError as error:
        raise UserError(f"--encoding: {error}") from None
    return options.ReadOptions(
        format=flags["format"],
        encoding=encoding or None,
        columns=tuple(columns),
        quoting=flags["quoting"],
        decimal=flags["decimal"],
        skips_bad_rows=flags["skip_bad_rows"],
    )


def names(given: list[str] | None) -> list[str]:
    """A flag may be repeated, or have commas."""
    listed = (name.strip() for text in given or [] for name in text.split(","))
    return list(dict.fromkeys(filter(None, listed)))
