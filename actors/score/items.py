"""Reads `--items`, with which `recommend` and `export` use other items than the run's."""

from dataclasses import replace

from actors.tracking.terminal import Terminal
from trainer.checkpoint.reader import CheckpointReader
from trainer.core.hashing import NO_INDEX
from trainer.data.catalogue import Catalogue
from trainer.data.discovery.items import item_files
from trainer.data.sources.options import ReadOptions
from trainer.inference.inputs.reading import read_options
from trainer.inference.items import other_catalogue


def read_items(
    saved: CheckpointReader, entries: list[str], reading: ReadOptions, terminal: Terminal
) -> tuple[Catalogue, list[str]]:
    """Return the items of these files, folders and globs, and the files' paths.

    Without any `entries`, they are the run's own.
    """
    own = saved.catalogue()
    if not entries:
        return own, []
    options = read_options(saved, reading)
    notation = {key: getattr(options, key) for key in ("encoding", "quoting", "decimal")}
    spec = replace(saved.config.data_spec, data=saved.config.data.model_copy(update=notation))
    files = item_files(spec, entries, "--items", terminal.say)
    catalogue = other_catalogue(saved, files)
    # They may be meant, or be a spreadsheet's row of totals, or ids of another kind.
    if len(new := catalogue.ids.filter(own.find(catalogue.keys) == NO_INDEX)):
        terminal.warn(
            f"--items: the run's catalogue lacks {len(new):,} of these {len(catalogue):,} items, "
            f"such as {new[0].as_py()!r:.60}. They may be recommended too."
        )
    return catalogue, [file.path for file in files]
