"""Lists the benchmarks, without importing any: some take seconds to import."""

import ast
from pathlib import Path

from benchmarks.harness.report import print_table

ROOT = Path(__file__).parent
MAIN_GUARD = '\nif __name__ == "__main__":'


def commands() -> dict[str, str]:
    """Return each module that `python -m` can run, with the first line of its docstring."""
    found = {}
    for path in sorted(ROOT.rglob("*.py")):
        source = path.read_text()
        parts = path.relative_to(ROOT.parent).with_suffix("").parts
        module = ".".join(parts).removesuffix(".__main__")
        if MAIN_GUARD in source and module != ROOT.name:
            docstring = ast.get_docstring(ast.parse(source)) or ""
            found[module] = docstring.partition("\n")[0]
    return found


def main() -> None:
    print(
        "Run one with `python -m NAME [--flag ...] [key.path=value ...]`, or ask it for --help.\n"
    )
    print_table([{"Name": name, "Measures": summary} for name, summary in commands().items()])


if __name__ == "__main__":
    main()
