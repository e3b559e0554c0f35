"""The command line of every benchmark: `python -m NAME [--flag ...] [key.path=value ...]`."""

import sys
from argparse import ArgumentParser


def new_parser(description: str | None, takes_overrides: bool = True) -> ArgumentParser:
    """Return a parser to which a benchmark adds its own flags."""
    spec = sys.modules["__main__"].__spec__
    program = f"python -m {spec.name.removesuffix('.__main__')}" if spec else None
    parser = ArgumentParser(prog=program, description=description)
    if takes_overrides:
        parser.add_argument(
            "overrides",
            nargs="*",
            metavar="key.path=value",
            help="changes to the config, as `shardline train` takes them",
        )
    return parser


def add_small(parser: ArgumentParser) -> None:
    parser.add_argument("--small", action="store_true", help="on the CPU, with less of everything")


def add_stock(parser: ArgumentParser, default: str = "all") -> None:
    parser.add_argument(
        "--stock",
        action="append",
        metavar="PATTERN",
        help=f"peers, as PIPELINE/PRECISION/MODE with wildcards; by default {default}",
    )
