"""Tells whether a split's files are those of an earlier run, wherever they now lie."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import xxhash

from trainer.data.files import locate, reading

# A split is read up to about this much. Of a file beyond its share, only both ends are.
HASHED_BYTES = 2**28
LEAST_SHARE = 2**16


@dataclass(frozen=True)
class Fingerprint:
    path: str = field(compare=False)
    bytes: int
    checksum: str


Fingerprints = dict[str, list[Fingerprint]]  # by split


def fingerprints(paths: list[str]) -> list[Fingerprint]:
    share = max(HASHED_BYTES // max(len(paths), 1), LEAST_SHARE)

    def of(path: str) -> Fingerprint:
        with reading(path):
            system, inner = locate(path)
            with system.open_input_file(inner) as file:
                size, digest = file.size(), xxhash.xxh3_64()
                half = min(size, share) // 2
                digest.update(file.read_at(half, 0))
                digest.update(file.read_at(rest := min(size, share) - half, size - rest))
        return Fingerprint(path, size, digest.hexdigest())

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(of, paths))
