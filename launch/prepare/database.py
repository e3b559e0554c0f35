"""The DuckDB that joins and sorts a log: within a memory limit, and with a folder to spill into."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from trainer.core.errors import RunError
from trainer.data.loader.arrow_ops import rebatch

# Of `--memory-gb`. The rest is for the libraries, the rows in flight, and what DuckDB leaves out.
ENGINE_SHARE = 0.35
GB_A_THREAD = 0.3  # of DuckDB's memory, as each thread sorts a run of its own


class Database:
    """Queries over Parquet files in the scratch `folder`, each of which is a view."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, folder: Path) -> None:
        self._connection = connection
        self._folder = folder

    def path(self, view: str) -> Path:
        """Return where to write the file that `attach` makes this view of."""
        return self._folder / f"{view}.parquet"

    def attach(self, view: str) -> None:
        path = glob.escape(str(self.path(view)))
        self._connection.read_parquet(path, hive_partitioning=False).create_view(view)

    def execute(self, sql: str) -> None:
        self._connection.execute(sql)

    def rows(self, sql: str) -> list[tuple[Any, ...]]:
        return self._connection.execute(sql).fetchall()

    def stream(self, sql: str, rows: int) -> Iterator[pa.RecordBatch]:
        """Yield a result in batches of so many rows. No other query may run meanwhile.

        DuckDB's own batches depend on its threads, and the files that are written must not.
        """
        yield from rebatch(self._connection.sql(sql).to_arrow_reader(rows), rows)


@contextmanager
def open_database(folder: Path, memory_gb: float) -> Iterator[Database]:
    engine_gb = ENGINE_SHARE * memory_gb
    settings: dict[str, Any] = {
        "memory_limit": f"{engine_gb:.3f}GB",
        "temp_directory": str(folder / "spill"),
        "threads": max(min(len(os.sched_getaffinity(0)), int(engine_gb / GB_A_THREAD)), 1),
        "preserve_insertion_order": True,  # without it, even a sorted stream comes out of order
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
    }
    try:
        with duckdb.connect(":memory:", config=settings) as connection:
            connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            yield Database(connection, folder)
    except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
        gist = str(error).partition("\n")[0].rstrip(".")
        raise RunError(
            f"The events cannot be sorted: {gist}. Raise --memory-gb, or name a --spill-dir with "
            "more room."
        ) from None
