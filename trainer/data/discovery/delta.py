"""Finds the live files of a Delta Lake table, whose folder also keeps deleted and replaced ones.

The `deltalake` package only reads the log. The files are then read as plain Parquet, so a table is
refused if it uses a feature under which that would give other rows.
"""

import os
import re
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import unquote

import pyarrow as pa

from trainer.core.errors import UserError
from trainer.io.access import Denied
from trainer.io.outage import Outage, patiently
from trainer.io.paths import QUICK_RETRIES, local_path

LOG = "_delta_log"
COPY_ADVICE = "Copy its rows to plain Parquet files, and name those."

# The version to read of each table, by the table's id, which stays the same if the table moves.
Versions = dict[str, int]

# deltalake puts a coloured arrow on a new line in place of each colon of an error.
_CAUSED_BY = re.compile(r"\s*(\x1b\[\d+m)?↳(\x1b\[0m)?\s*")
_STATS = ("size_bytes", "modification_time")
# Reader features that change nothing in plain Parquet files, or whose use is checked below.
_SUPPORTED_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}


@dataclass(frozen=True)
class DeltaTable:
    """The columns and the live files of one version of a table."""

    root: str
    columns: tuple[str, ...]  # a file from before a column was added lacks it
    files: dict[str, dict[str, str | None]]  # each one's partition values, by its path or URI
    # Each one's bytes, and its time in milliseconds since 1970.
    stats: dict[str, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def load(cls, root: str, versions: Versions) -> Self:
        """Read the version that `versions` pins. If it has none, read the newest and pin that."""
        import deltalake  # slow to import, and most runs have no such table

        location = str(local_path(root) or root)
        options = {"max_retries": str(QUICK_RETRIES)} if "://" in location else None
        if options and os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://"):
            options["allow_http"] = "true"
        subject = f"The Delta Lake table {root}"

        def read_log() -> tuple[tuple[str, ...], pa.Table]:
            nonlocal subject
            try:
                table = deltalake.DeltaTable(location, storage_options=options)
                version = versions.setdefault(str(table.metadata().id), table.version())
                if version != table.version():
                    subject = (
                        f"Version {version} of the Delta Lake table {root}, which the run reads,"
                    )
                    table.load_as_version(version)
                if feature := _unsupported_feature(table):
                    raise UserError(
                        f"{subject} uses {feature}, which Shardline cannot read. {COPY_ADVICE}"
                    )
                actions = pa.table(table.get_add_actions(flatten=False))
            except (deltalake.exceptions.DeltaError, OSError) as error:
                raise OSError(_CAUSED_BY.sub(": ", str(error))) from None
            return tuple(column.name for column in table.schema().fields), actions

        try:
            columns, actions = patiently(read_log)
        except (Outage, Denied):
            raise
        except OSError as error:
            raise UserError(f"{subject} cannot be read: {str(error).strip():.300}") from None
        files = _live_files(root, actions)
        sizes, times = (actions[x].cast(pa.int64()).to_pylist() for x in _STATS)
        return cls(
            root, columns, files, dict(zip(files, zip(sizes, times, strict=True), strict=True))
        )


def _unsupported_feature(table: Any) -> str | None:
    """Name a feature of a `deltalake.DeltaTable` that plain Parquet readers would get wrong."""
    features = set(table.protocol().reader_features or ())
    if unknown := sorted(features - _SUPPORTED_FEATURES):
        return f"the feature {unknown[0]}"
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        return "column mapping"
    if "deletionVectors" in features and any(rows.num_rows for rows in table.deletion_vectors()):
        return "deletion vectors"
    return None


def full_paths(root: str, logged: list[str]) -> list[str]:
    """Return the path or URI of each file that a table's log names."""
    paths = list(map(unquote, logged))
    if any(path.startswith("/") or ":/" in path for path in paths):
        raise UserError(
            f"The Delta Lake table {root} has files outside its folder, as a shallow clone does, "
            f"which Shardline cannot read. {COPY_ADVICE}"
        )
    return [f"{root}/{path}" for path in paths]


def _live_files(root: str, actions: pa.Table) -> dict[str, dict[str, str | None]]:
    """Return `DeltaTable.files`, given the log's `add` actions."""
    paths = full_paths(root, actions["path"].to_pylist())
    partitions: list[dict[str, str | None]] = [{}] * len(paths)
    if "partition" in actions.column_names:
        as_text = pa.struct([(key.name, pa.string()) for key in actions["partition"].type])
        partitions = actions["partition"].cast(as_text).to_pylist()
    return dict(zip(paths, partitions, strict=True))
