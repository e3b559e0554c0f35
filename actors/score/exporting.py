"""The `export` command. It needs neither a GPU nor a cluster."""

from collections.abc import Sequence

from actors.cluster.signals import Signals
from actors.score.items import read_items
from actors.tracking.run_folder import lasting
from actors.tracking.terminal import Terminal
from trainer.checkpoint.reader import CheckpointReader
from trainer.core.errors import UserError
from trainer.core.formatting import format_bytes
from trainer.data.discovery.listing import Listed, Lister, Note, some_of
from trainer.data.sources.options import ReadOptions, format_by_name
from trainer.export.export import files_of, write_export
from trainer.export.model import DenseProgram
from trainer.export.tables import Precision
from trainer.export.vectors import distinct_ids
from trainer.inference.inputs.reading import read_options
from trainer.io.folder import Folder
from trainer.outputs.atomic import new_folder
from trainer.planner.budget import HOST_SHARE
from trainer.runtime.memory_stats import node_ram
from trainer.serving.spec import SPEC


def export(
    run: str,
    output: str,
    precision: Precision | None,
    parquet: Sequence[str],
    ids: list[str],
    items: list[str],
    reading: ReadOptions,
    overwrite: bool,
) -> None:
    """Export a run's model to the folder `output`.

    The tables that `parquet` names are also written as Parquet. Their ids are read from the files,
    folders and globs in `ids`, if there are any. Those in `items` take the place of a retrieval
    model's catalogue.
    """
    saved = CheckpointReader.open(lasting(run))
    output = lasting(output)
    terminal = Terminal()
    saved.check_tables(parquet, "--parquet")
    if ids and not parquet:
        raise UserError("--ids: it has no effect without a table. Name one with --parquet.")
    if items and not saved.config.retrieval:
        raise UserError("--items: only a retrieval model has items. For a table's rows, use --ids.")
    options = read_options(saved, reading)
    files = _id_files(ids, options, terminal.say)
    catalogue, _ = read_items(saved, items, reading, terminal) if items else (None, [])

    with Signals().handled(), new_folder(output, overwrite, SPEC, files_of) as temporary:
        terminal.say(f"Checkpoint: {saved}")
        vectors = {
            name: distinct_ids(saved.config, name, files, options) if ids else None
            for name in parquet
        }
        ram = int(HOST_SHARE["cpu"] * node_ram())
        program = DenseProgram(saved.config)
        if program.refusal:
            terminal.warn(f"{program.refusal} Only torch.export.load can run this export.")
        write_export(saved, temporary, precision, vectors, ram, catalogue, program)
        size = sum(Folder(temporary).sizes().values())
    terminal.say(f"Wrote {format_bytes(size)} to {output}.")


def _id_files(entries: list[str], options: ReadOptions, note: Note) -> list[Listed]:
    """List the files of `--ids`, without side files such as a README.

    Each file may have other columns, so only its name can tell whether it holds data.
    """
    files = Lister(note).files(entries, "--ids")
    side = [file.path for file in files if not (file.outright or format_by_name(file.path))]
    if options.format or len(side) in (0, len(files)):
        return files
    note(f"--ids leaves out {some_of(side)}: its name does not tell its format.")
    return [file for file in files if file.path not in side]
