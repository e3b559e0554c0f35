"""An export's files, and which of them are checked against their checksums as it is opened."""

from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainer.checkpoint.manifest import checksum
from trainer.serving.spec import ExportSpec, refusing_damage

# Of the tables' files, the smallest first. To read them all would take a large export minutes.
VERIFIED_BYTES = 2**28


def verify_files(folder: Path, spec: ExportSpec, everything: bool) -> None:
    """Refuse an export unless its files have the checksums that its spec lists, if it has any.

    The model and the items are always checked, as they are read whole anyway.
    """
    of_tables = {name for table in spec.tables.values() for name in table.files}
    tables = sorted((x for x in spec.files if x.file in of_tables), key=lambda file: file.bytes)
    totals = accumulate(file.bytes for file in tables)
    fitting = sum(everything or total <= VERIFIED_BYTES for total in totals)
    for file in (*(x for x in spec.files if x.file not in of_tables), *tables[:fitting]):
        with refusing_damage(folder / file.file):
            if checksum(mapped(folder / file.file).data) != file.checksum:
                raise ValueError("it does not match its checksum")


def mapped(path: Path) -> np.ndarray:
    """Return a file's bytes as a read-only map, which holds no file descriptor."""
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8)
