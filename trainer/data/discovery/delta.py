"""The live files of a Delta Lake table. Its folder also keeps deleted and replaced ones."""

import os
import re
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import unquote

import pyarrow as pa

from trainer.core.errors import UserError
from trainer.io.access import Denied
from trainer.io.outage import Outage, patiently
from trainer.io.paths import QUICK_RETRIES, local_path

LOG = "_delta_log"
COPY_IT = "Copy its rows to plain Parquet files, and name those."

# The version to read of each table, by the table's id, which stays the same if the table moves.
Versions = dict[str, int]

# deltalake puts a coloured arrow on a new line in place of each colon of an error.
_CAUSED_BY = re.compile(r"\s*(\x1b\[\d+m)?↳(\x1b\[0m)?\s*")
# Reader features that change nothing in plain Parquet files, or whose use is checked below.
_HARMLESS = {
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
    """One version of a table."""

    root: str
    columns: tuple[str, ...]  # a file from before a column was added lacks it
    files: dict[str, dict[str, str | None]]  # each one's partition values, by its path or URI

    @classmethod
    def load(cls, root: str, versions: Versions) -> Self:
        """Read the version that `versions` names, or else the newest, and enter that there."""
        import deltalake  # only those who have such a table wait for the import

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
                        f"{subject} uses {feature}, which Shardline cannot read. {COPY_IT}"
                    )
                actions = pa.table(table.get_add_actions(flatten=False))
            except (deltalake.exceptions.DeltaError, OSError) as error:
                raise OSError(_CAUSED_BY.sub(": ", str(error))) from None
            return tuple(field.name for field in table.schema().fields), actions

        try:
            columns, actions = patiently(read_log)
        except (Outage, Denied):
            raise
        except OSError as error:
            raise UserError(f"{subject} cannot be read: {str(error).strip():.300}") from None
        return cls(root, columns, _live_files(root, actions))


def _unsupported_feature(table: Any) -> str | None:
    features = set(table.protocol().reader_features or ())
    if unknown := sorted(features - _HARMLESS):
        return f"the feature {unknown[0]}"
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        return "column mapping"
    if "deletionVectors" in features and any(rows.num_rows for rows in table.deletion_vectors()):
        return "deletion vectors"
    return None


def _live_files(root: str, actions: pa.Table) -> dict[str, dict[str, str | None]]:
    paths = [unquote(path) for path in actions["path"].to_pylist()]
    if any(path.startswith("/") or ":/" in path for path in paths):
        raise UserError(
            f"The Delta Lake table {root} has files outside its folder, as a shallow clone does, "
            f"which Shardline cannot read. {COPY_IT}"
        )
    partitions: list[dict[str, str | None]] = [{}] * len(paths)
    if "partition" in actions.column_names:
        as_text = pa.struct([(field.name, pa.string()) for field in actions["partition"].type])
        partitions = actions["partition"].cast(as_text).to_pylist()
    return {f"{root}/{path}": values for path, values in zip(paths, partitions, strict=True)}
