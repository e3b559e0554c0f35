"""Scores a Parquet file with a Shardline export, which holds a copy of this script.

python score.py EXPORT DATA.parquet

It prints a column for each label, or for each of a label's classes. For a retrieval model, it
prints each row's best items as a line of JSON. It needs Shardline, but not its training packages.
"""

import json
import sys

import numpy as np
import pyarrow.parquet as pq

import shardline  # a copy outlives this release, so it uses only the public names


def main(folder: str, path: str) -> None:
    export = shardline.load(folder, device="cpu")
    if not isinstance(export, shardline.Export):
        sys.exit(f"{folder} is no export.")
    data = pq.read_table(path)
    if export.is_retrieval:
        for row in export.recommend(data).to_pylist():
            print(json.dumps(row))
    else:
        np.savetxt(sys.stdout, export.score(data), "%.9g")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except shardline.UserError as error:
        sys.exit(str(error))
