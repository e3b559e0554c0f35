"""The story of `export`. It needs neither a GPU nor a cluster."""

from collections.abc import Sequence

from actors.run_folder import lasting
from actors.signals import Signals
from actors.terminal import Terminal
from trainer.amounts import amount
from trainer.checkpoint.saved import Saved
from trainer.data.files import format_by_name
from trainer.data.listing import Listed, Lister, Note, some_of
from trainer.data.options import ReadOptions
from trainer.embeddings.budget import HOST_SHARE
from trainer.errors import UserError
from trainer.export.export import SPEC, files_of, write_export
from trainer.export.tables import Precision
from trainer.export.vectors import distinct_ids
from trainer.folder import Folder
from trainer.memory import node_ram
from trainer.output import new_folder
from trainer.scoring.reading import read_options


def export(
    run: str,
    output: str,
    precision: Precision | None,
    parquet: Sequence[str],
    ids: list[str],
    reading: ReadOptions,
    overwrite: bool,
) -> None:
    saved, output, terminal = Saved.open(lasting(run)), lasting(output), Terminal()
    saved.check_tables(parquet, "--parquet")
    if ids and not parquet:
        raise UserError("--ids: it has no effect without a table. Name one with --parquet.")
    options = read_options(saved, reading)
    files = _id_files(ids, options, terminal.say)

    with Signals().handled(), new_folder(output, overwrite, SPEC, files_of) as partial:
        terminal.say(f"Checkpoint: {saved}")
        vectors = {
            name: distinct_ids(saved.config, name, files, options) if ids else None
            for name in parquet
        }
        ram = int(HOST_SHARE["cpu"] * node_ram())
        write_export(saved, partial, precision, vectors, ram)
        size = sum(Folder(partial).sizes().values())
    terminal.say(f"Wrote {amount(size)} to {output}.")


def _id_files(entries: list[str], options: ReadOptions, note: Note) -> list[Listed]:
    """Each may have another column, so only its name tells a side file."""
    files = Lister(note).files(entries, "--ids")
    side = [file.path for file in files if not (file.outright or format_by_name(file.path))]
    if options.format or len(side) in (0, len(files)):
        return files
    note(f"--ids leaves out {some_of(side)}: its name does not tell its format.")
    return [file for file in files if file.path not in side]
