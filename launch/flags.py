"""The arguments and options that several commands share, as annotated types for typer."""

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


def _reading_option(text: str, *flags: str, **more: Any) -> Any:
    return Option(*flags, help=text, rich_help_panel="Reading files", show_default=False, **more)


Format = Annotated[options.Format | None, _reading_option("For files whose names do not tell.")]
Encoding = Annotated[str | None, _reading_option("Of text that is not UTF-8.", metavar="NAME")]
Columns = Annotated[
    list[str] | None, _reading_option("Of text with no header, in order.", metavar="A,B,...")
]
Quoting = Annotated[options.Quoting | None, _reading_option("none: a quote is plain text.")]
Decimal = Annotated[options.DecimalSign | None, _reading_option("The decimal sign of text.")]
SkipBadRows = Annotated[
    bool, _reading_option("Skip rows with the wrong number of fields.", "--skip-bad-rows")
]


def read_options(flags: dict[str, Any]) -> options.ReadOptions:
    """Check and gather the options for reading files. `flags` is a command's `locals()`."""
    columns = _comma_separated(flags["columns"])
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


def as_flag(name: str) -> str:
    """Return a parameter's name as it is typed on the command line."""
    return f"--{name.replace('_', '-')}"


def split_commas(given: list[str] | None) -> list[str]:
    """Return the distinct names in an option that may be repeated, have commas, or both."""
    return list(dict.fromkeys(name for name in _comma_separated(given) if name))


def _comma_separated(given: list[str] | None) -> list[str]:
    return [name.strip() for text in given or [] for name in text.split(",")]
