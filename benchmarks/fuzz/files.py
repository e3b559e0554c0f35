"""Damages one file of a folder, by its format, and may recompute the checksums that cover it.

It shares no code with the product's readers, and follows docs/reference/formats.md.
"""

import io
import json
import math
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from random import Random
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from safetensors.numpy import load, save

from benchmarks.fuzz.mutations import mutate_bytes, mutate_json

Files = dict[str, bytes]  # by their paths in a folder

# The JSON files that list others with their checksums. Each may list one that comes before it.
LISTINGS = ("spec.json", "files.json", "delta.json", "versions.json", "manifest.json")


@dataclass(frozen=True)
class Damage:
    """A folder's files after one of them was changed."""

    files: Files
    file: str
    description: str
    is_resealed: bool  # the checksums fit the damaged file, so only its content can give it away
    is_malformed: bool  # no writer could have meant it, whatever the checksums say


@dataclass(frozen=True)
class _Change:
    data: bytes
    description: str
    is_malformed: bool = False


def read_files(folder: Path) -> Files:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def write_files(files: Files, folder: Path) -> None:
    """Replace a folder. No file is overwritten, as the last case's may still be mapped."""
    shutil.rmtree(folder, ignore_errors=True)
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def damage(random: Random, files: Files, index: str) -> Damage:
    """Change one file. The `index` is never removed, as it alone says what the folder is."""
    suffixes = sorted({PurePosixPath(name).suffix for name in files} & _BY_SUFFIX.keys())
    suffix = random.choice(suffixes)
    alike = [name for name in files if name.endswith(suffix)]
    name = random.choice(alike)
    way = random.choices(["format", "bytes", "swap", "remove"], [30, 10, 2, 1])[0]
    if way == "remove" and not name.endswith(index):
        others = {key: data for key, data in files.items() if key != name}
        return Damage(others, name, f"remove {name}", is_resealed=False, is_malformed=True)
    if way == "format":
        change = _BY_SUFFIX[suffix](random, files[name])
    elif way == "swap":
        other = random.choice(alike)
        change = _Change(files[other], f"replace with {other}")
    else:
        change = _Change(*mutate_bytes(random, files[name]))
    changed = files | {name: change.data}
    is_resealed = random.random() < (0.8 if way == "format" else 0.4)
    if is_resealed:
        _reseal(changed, name)
    description = f"{name}: {change.description}{', resealed' * is_resealed}"
    return Damage(changed, name, description, is_resealed, change.is_malformed)


def _reseal(files: Files, name: str) -> None:
    """Bring up to date each size and checksum that depends on a changed file."""
    changed = {name}
    for listing in (x for kind in LISTINGS for x in files if PurePosixPath(x).name == kind):
        with suppress(ValueError, RecursionError):  # the damaged file itself may be no JSON
            body = json.loads(files[listing])
            base = listing.removesuffix("spec.json") if listing.endswith("spec.json") else ""
            stale = [x for x in _entries(body) if f"{base}{x['file']}" in changed]
            for entry in stale:
                data = files[base + entry["file"]]
                entry |= {"bytes": len(data), "checksum": xxhash.xxh3_64_hexdigest(data)}
            if not (stale or listing == name):
                continue
            if isinstance(body, dict) and "checksum" in body:
                rest = {key: value for key, value in body.items() if key != "checksum"}
                covered = body.get("versions") if listing == "versions.json" else rest
                text = json.dumps(covered, sort_keys=True)
                body["checksum"] = xxhash.xxh3_64_hexdigest(text.encode())
            files[listing] = json.dumps(body).encode()
            changed.add(listing)


def _entries(branch: Any) -> Iterator[dict[str, Any]]:
    if isinstance(branch, dict) and {"file", "checksum"} <= branch.keys():
        yield branch
    elif isinstance(branch, dict | list):
        for each in branch.values() if isinstance(branch, dict) else branch:
            yield from _entries(each)


def _mutate_tensors(random: Random, data: bytes) -> _Change:
    """Change a safetensors file's header, or one tensor's values, shape or type."""
    way = random.choice(["header", "values", "form"])
    if way == "header":
        end = 8 + int.from_bytes(data[:8], "little")
        header, description = mutate_json(random, data[8:end])
        header += b" " * (-len(header) % random.choice([8, 8, 8, 1]))
        return _Change(len(header).to_bytes(8, "little") + header + data[end:], description)
    tensors = {name: x.copy() for name, x in sorted(load(data).items())}
    holds_rows = "ids" in tensors or "weights" in tensors
    name = random.choice([*tensors, *tensors.keys() & {"ids"}])
    tensor = tensors.pop(name)
    if way == "values" and tensor.size:
        flat = tensor.reshape(-1)
        odd = [math.nan, math.inf, 0, 1e4]
        if tensor.dtype.kind != "f":
            limits = np.iinfo(tensor.dtype)
            odd = [limits.min, limits.max, limits.max // 2, max(limits.min, -1), 0, 100, *flat[:3]]
        at = random.choice([0, flat.size - 1, random.randrange(flat.size)])
        flat[at] = random.choice(odd)
        return _Change(save(tensors | {name: tensor}), f"set {name}[{at}] to {flat[at]}")
    rows = np.atleast_1d(tensor)
    dtype = random.choice(["i8", "i4", "i1", "u1", "f8", "f4", "f2", "?"])
    with np.errstate(all="ignore"):
        cast = tensor.astype(dtype)
    forms = {
        "remove": {},
        "rename": {f"{name}x": tensor},
        "add a copy of": {name: tensor, "extra": tensor},
        f"cast to {dtype}": {name: cast},
        "drop a row of": {name: rows[1:]},
        "keep one row of": {name: rows[:1]},
        "empty": {name: rows[:0]},
        "double": {name: np.concatenate([rows, rows])},
        "keep one column of": {name: rows[..., :1]},
        "flatten": {name: tensor.reshape(-1)},
        "add an axis to": {name: tensor[..., None]},
    }
    form = random.choice(list(forms))
    tensors |= {key: np.ascontiguousarray(x) for key, x in forms[form].items()}
    # A delta may have either type of weights, and a model's class may change its dense file.
    return _Change(save(tensors), f"{form} {name}", holds_rows and not form.startswith("cast to f"))


def _mutate_archive(random: Random, data: bytes) -> _Change:
    """Change one member of model.pt2, and write a sound zip archive of the result."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    graphs = [name for name in members if name.endswith("model.json")]
    configs = [name for name in members if name.endswith("config.json")]
    name = random.choice(random.choice([graphs, graphs, configs, list(members)]))
    if random.random() < 0.03:
        del members[name]
        description = "remove"
    else:
        mutate = mutate_json if name.endswith(".json") else mutate_bytes
        members[name], description = mutate(random, members[name])
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for key, member in members.items():
            archive.writestr(zipfile.ZipInfo(key), member)
    return _Change(file.getvalue(), f"in {name}, {description}")


def _mutate_table(random: Random, data: bytes) -> _Change:
    """Change the rows or one column of a Parquet file."""
    table = pq.read_table(pa.BufferReader(data))
    index = random.randrange(table.num_columns)
    name = table.column_names[index]
    values = table[name].to_pylist()

    def with_column(values: list[Any], kind: pa.DataType | None = None) -> pa.Table:
        return table.set_column(index, name, pa.array(values, kind))

    tables = {
        "drop all rows": table[:0],
        "drop a row": table[1:],
        "repeat a row": pa.concat_tables([table[:1], table[:-1]]),
        "reverse the rows": table[::-1],
        f"remove {name}": table.remove_column(index),
        f"repeat {name}": table.append_column(name, table[name]),
        f"put a null in {name}": with_column([None, *values[1:]]),
        f"make text of {name}": with_column(list(map(str, values))),
        f"make lists of {name}": with_column([[x] for x in values]),
        f"make floats of {name}": with_column([0.5] * len(values)),
        f"make doubles of {name}": with_column([[0.5] * 4] * len(values)),
        f"make {name} negative": with_column([-1] * len(values)),
    }
    description = random.choice(list(tables))
    file = io.BytesIO()
    pq.write_table(tables[description], file)
    return _Change(file.getvalue(), description)


_BY_SUFFIX: dict[str, Callable[[Random, bytes], _Change]] = {
    ".json": lambda random, data: _Change(*mutate_json(random, data)),
    ".safetensors": _mutate_tensors,
    ".pt2": _mutate_archive,
    ".parquet": _mutate_table,
}
