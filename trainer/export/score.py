"""Scores from a Shardline export, which holds a copy of this file. It assumes clean input.

python score.py EXPORT DATA.parquet

For a retrieval model, it prints each row's best items as a line of JSON.
"""

import json
import math
import re
import sys
import warnings
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.numpy import load_file

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
SPELLINGS = {"false": "0", "true": "1", "null": "", "nan": "", "<na>": "", "\\n": ""}
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
PRINTED_LIST = re.compile(r"\s*[\[{]([-+e\d\s.,]*|['\"].*)[\]}]\s*", re.DOTALL)


def mix(x: np.ndarray) -> np.ndarray:
    """The finaliser of splitmix64, on uint64."""
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31


def steps(count: int) -> np.ndarray:
    """Return the first `count` multiples of GOLDEN, modulo 2**64."""
    return np.arange(1, count + 1, dtype=np.uint64) * GOLDEN


def key_of(value: Any) -> int | None:
    """Return an id's 64-bit key, or None if the value is no id.

    An integer is its own key, however it is written. Any other text is hashed.
    """
    if value is None:
        return None
    text = value.decode() if isinstance(value, bytes) else str(value)
    if value == 0:  # also -0.0, and a decimal that prints as 0E-18
        text = "0"
    text = SPELLINGS.get(text.strip().lower(), text.strip())
    if not text:
        return None
    integer = re.fullmatch(r"(-?(0|[1-9][0-9]*))(\.0+)?", text)
    if integer and -(2**63) <= int(integer[1]) < 2**63:
        return int(integer[1]) % 2**64
    data = text.encode()
    words = np.frombuffer(data + bytes(-len(data) % 8), "<u8")
    return (len(data) + int(mix(words + steps(len(words))).sum())) % 2**64


def listed(cell: Any, separator: str | None) -> list[Any]:
    """Return a cell as a list. A single value is a list of one."""
    if isinstance(cell, str) and PRINTED_LIST.fullmatch(cell):
        raise ValueError(f"{cell!r:.60} is a printed list. Give it as a list.")
    if isinstance(cell, str) and separator:
        return cell.split(separator)
    return cell if isinstance(cell, list) else [cell]


def bag_of(cell: Any, weights: Any, feature: dict[str, Any]) -> list[tuple[int, float, int]]:
    """Return a row's keys, each with its weight and its index in the cell."""
    ids = listed(cell, feature["separator"])
    weights = listed(weights, feature["separator"]) if feature["weights"] else [1] * len(ids)
    if sign := feature.get("weight_separator"):
        pairs = [(text or "").rsplit(sign, 1) for text in ids]
        ids = [pair[0] for pair in pairs]
        weights = [pair[-1] for pair in pairs]
    padding = key_of(feature.get("padding"))
    keys = enumerate(map(key_of, ids))
    bag = [(key, n) for n, key in keys if key is not None and key != padding]
    if feature["max_length"]:
        bag = bag[-feature["max_length"] :]
    return [(key, float(weights[n]), n) for key, n in bag]


def seconds_of(time: Any, unit: str) -> int:
    """Return whole seconds since 1970, of a number, a time, or one in ISO 8601. No zone is UTC."""
    if isinstance(time, str):
        is_date = re.match(r"\s*\d{4}-", time)
        time = datetime.fromisoformat(time.strip()) if is_date else float(time)
    if not isinstance(time, date):
        return int(time // PER_SECOND[unit])
    if not isinstance(time, datetime):
        time = datetime(time.year, time.month, time.day)
    return math.floor(time.replace(microsecond=0, tzinfo=time.tzinfo or UTC).timestamp())


def bucket_of(value: Any, boundaries: np.ndarray) -> int | None:
    """Return how many float32 `boundaries` lie below a number, or None for a gap."""
    largest = np.finfo("f4").max  # which is a boundary where many numbers are infinite
    given = np.float64(np.nan if value in (None, "") else value)
    number = np.float32(np.clip(given, -largest, largest))
    return None if np.isnan(number) else int(boundaries.searchsorted(number))


def column_of(data: pa.Table, name: str) -> pa.Array:
    """Return a column or, as in `user.age`, a field of a struct. Case does not count."""
    while True:
        alike = [column for column in data.column_names if column.lower() == name.lower()]
        if alike:
            return data[name if name in alike else alike[0]].combine_chunks()
        if not any(map(pa.types.is_struct, data.schema.types)):
            raise ValueError(f"The data has no column {name!r}.")
        data = data.flatten()


def query_of(spec: dict[str, Any]) -> Any:
    """Return the spec's expressions as a function, having refused any that is not harmless."""
    if __package__:
        from trainer.data.sql.query import Query
    else:  # an export has a copy of that package beside this file
        sys.path.append(str(Path(__file__).parent))
        from shardline_sql.query import Query  # type: ignore[import-not-found, no-redef]
    return Query(spec["derive"], spec["types"], spec["derive"])


def vectors_of(column: pa.ChunkedArray, width: int) -> np.ndarray:
    """Return [rows, width] from lists of numbers, with NaN where one is missing."""
    if not pa.types.is_nested(column.type) and column.null_count < len(column):
        raise ValueError("Give each vector as a list of numbers.")
    rows = [cell or [None] * width for cell in column.to_pylist()]
    return np.array(rows, "f4").reshape(len(column), width).astype("f8")


class Table:
    """An embedding table. A row that is not in its files is the unknown one, or as it began."""

    def __init__(self, folder: Path, spec: dict[str, Any]) -> None:
        files = [load_file(folder / name) for name in spec["files"]]
        self.spec = spec
        self.tensors = {name: np.concatenate([file[name] for file in files]) for name in files[0]}

    def look_up(self, keys: np.ndarray) -> np.ndarray:
        """Return the float32 embeddings [ids, dim] of uint64 `keys` [ids]."""
        spec = self.spec
        tensors = self.tensors
        rows = (mix(keys + GOLDEN) >> 1) % spec["rows"] if spec["ids"] == "hash" else keys
        if spec["ids"] == "direct" and (rows >= spec["rows"]).any():
            raise ValueError(f"A direct id is not one of its table's {spec['rows']} rows.")
        if spec["ids"] == "keyed":
            values = np.tile(np.array(spec["unknown"], "f4"), (len(rows), 1))
        else:  # initial values are a function of the table's key and the row
            initial = spec["initial"]
            bits = mix(mix(rows * GOLDEN + int(initial["key"], 16))[:, None] + steps(spec["dim"]))
            values = (bits.view(np.int64) >> 40).astype("f4") * np.float32(initial["scale"] / 2**23)
            values = values.astype("f2" if initial["precision"] == "fp16" else "f4").astype("f4")

        # Stored rows replace them.
        rows = rows.view(np.int64)
        index = rows
        stored = np.ones(len(rows), bool)
        if not spec["whole"]:
            index = tensors["ids"].searchsorted(rows)
            stored = tensors["ids"].searchsorted(rows, "right") > index
        index = index[stored]
        found = tensors["weights"][index]
        if spec["precision"] == "int8":
            found = tensors["offset"][index, None] + tensors["scale"][index, None] * found
        values[stored] = found
        return values


class Export:
    """An export's folder, loaded into memory: its spec, dense model and tables."""

    def __init__(self, folder: str | Path) -> None:
        self.spec = json.loads(Path(folder, "spec.json").read_text())
        self.query = query_of(self.spec) if self.spec.get("derive") else None
        self.model = torch.export.load(Path(folder, self.spec["model"]["file"])).module()
        self.tables = {name: Table(Path(folder), t) for name, t in self.spec["tables"].items()}
        plain = [{"kind": "binary", "offset": 0}] * len(self.spec["labels"])
        self.tasks = self.spec.get("tasks", plain)
        self.retrieval = self.spec.get("retrieval")
        if self.retrieval:
            self.items = pq.read_table(Path(folder, self.retrieval["file"])).combine_chunks()
            values = self.items["embedding"].chunk(0).flatten().to_numpy()
            self.vectors = values.reshape(len(self.items), -1)  # [items, width]

    def queries(self, data: pa.Table) -> np.ndarray:
        """Return a retrieval model's [rows, width]. A score is the dot product with `vectors`."""
        if not self.retrieval:
            raise ValueError("This model ranks given candidates. Use score or predict.")
        return self.logits(data).numpy()

    def recommend(self, data: pa.Table, top: int = 10, include_seen: bool = False) -> pa.Table:
        """Return each row's best `items` and their `scores`, as lists."""
        queries = self.queries(data)
        seen = None if include_seen else self.retrieval["seen"]
        cells = self.columns(data, [seen["column"]])[0].to_pylist() if seen else []
        keys = self.items["key"].to_numpy().view(np.uint64)
        lists: dict[str, list[Any]] = {"items": [], "scores": []}
        for row, query in enumerate(queries):
            scores = self.vectors @ query
            order = np.argsort(-scores, kind="stable")
            if seen:
                hidden = np.array([key for key, *_ in bag_of(cells[row], None, seen)], np.uint64)
                order = order[~np.isin(keys[order], hidden)]
            lists["items"].append(self.items["id"].take(order[:top]).to_pylist())
            lists["scores"].append(scores[order[:top]])
        types = {"items": pa.list_(self.items["id"].type), "scores": pa.list_(pa.float32())}
        return pa.table(lists, pa.schema(types))

    def score(self, data: pa.Table) -> np.ndarray:
        """Return [rows, outputs]: each label's probability or value, or that of each class."""
        if self.retrieval:
            raise ValueError("This model retrieves items. Use recommend or queries.")
        logits = self.logits(data)
        scores = []
        for task in self.tasks:
            own, logits = logits.tensor_split([len(task.get("classes", ())) or 1], dim=1)
            if task["kind"] == "multiclass":
                scores.append(own.double().softmax(dim=1))
            elif task["kind"] == "binary":
                scores.append((own + task["offset"]).double().sigmoid())
            else:
                values = task["offset"] + task["scale"] * own.double()
                scores.append(values.exp() if task["link"] == "log" else values)
        return torch.cat(scores, dim=1).numpy()

    def predict(self, data: pa.Table) -> dict[str, np.ndarray]:
        """Return each label's score [rows]: a probability, a value, or the likeliest class."""
        scores = self.score(data)
        found = {}
        for label, task in zip(self.spec["labels"], self.tasks, strict=True):
            classes = task.get("classes")
            own, scores = np.hsplit(scores, [len(classes) if classes else 1])
            found[label] = np.array(classes)[own.argmax(axis=1)] if classes else own[:, 0]
        return found

    def logits(self, data: pa.Table) -> torch.Tensor:
        """Return the dense model's output [rows, outputs]."""
        features = self.spec["features"]
        names = [feature.get(key) for feature in features for key in ("column", "weights", "times")]
        data = self.columns(data, [*self.spec["dense"]["columns"], *filter(None, names)])
        pooled = [np.zeros((len(data), 0), "f4")]
        sequences = []
        lengths = {}
        times = []
        for feature in self.spec["features"]:
            embeddings, length, seconds = self.embed(data, feature)
            if feature["pooling"] == "sequence":
                sequences.append(embeddings)
                lengths[feature["name"]] = length
                times += [seconds] if feature.get("times") else []
            else:
                pooled.append(embeddings)
        for feature in (x for x in self.spec["features"] if x.get("actions")):
            if (lengths[feature["name"]] != lengths[feature["actions"]]).any():
                raise ValueError(f"Give each id of {feature['name']!r} one action.")
        inputs = self.dense(data), np.hstack(pooled), *sequences, *lengths.values(), *times
        return self.model(*map(torch.from_numpy, inputs)).detach()

    def columns(self, data: pa.Table, names: list[str]) -> pa.Table:
        """Return some of the columns that the spec names, stored or derived, given the raw ones."""
        derived = {}
        if self.query:
            inputs = {name: column_of(data, name) for name in self.query.inputs}
            derived = {name.lower(): x for name, x in self.query(inputs, len(data)).items()}
        return pa.table(
            {x: derived[x.lower()] if x.lower() in derived else column_of(data, x) for x in names}
        )

    def dense(self, data: pa.Table) -> np.ndarray:
        """Return [rows, width]: the dense values and, if scaled, each column's missing flag."""
        spec = self.spec["dense"]
        values = [np.zeros((len(data), 0))]
        flags = []
        for n, name in enumerate(spec["columns"]):
            if width := spec.get("vectors", {}).get(name):
                raw = vectors_of(data[name], width)
            else:
                raw = data[name].cast(pa.float64(), safe=False).to_numpy()[:, None]
            scaled = raw
            scaling = spec["scaling"]
            if scaling and width:
                scaled = raw / scaling["std"][n]
            elif scaling:
                logs = np.sign(raw) * np.log1p(np.abs(raw))
                scaled = (logs - scaling["mean"][n]) / scaling["std"][n]
                scaled = scaled.clip(-scaling["limit"], scaling["limit"])
            values.append(np.where(np.isnan(raw), 0, scaled))
            if scaling:
                flags.append(np.isnan(raw).any(axis=1, keepdims=True))
        return np.hstack(values + flags).astype("f4")

    def embed(self, data: pa.Table, feature: dict[str, Any]) -> tuple[np.ndarray, ...]:
        """Return [rows, dim] or a sequence's [rows, max_length, dim], the lengths, any times."""
        found = []  # for each id: its sample, its index in the bag, its key and its weight
        weights = data[feature["weights"] or feature["column"]].to_pylist()
        times = data[feature["times"]].to_pylist() if feature.get("times") else []
        seconds = np.zeros((len(times), feature["max_length"] or 0), "i8")
        boundaries = np.array(feature.get("boundaries") or [], "f4")
        for sample, cell in enumerate(data[feature["column"]].to_pylist()):
            if len(boundaries):
                cell = [bucket_of(x, boundaries) for x in listed(cell, feature["separator"])]
            bag = bag_of(cell, weights[sample], feature)
            total = sum(weight for _, weight, _ in bag) if feature["pooling"] == "mean" else 1
            found += [(sample, n, key, w / (total or 1)) for n, (key, w, _) in enumerate(bag)]
            if times and bag:
                own = listed(times[sample], feature["separator"])
                if len(own) != len(listed(cell, feature["separator"])):
                    raise ValueError(f"Give each id of {feature['name']!r} one time.")
                unit = feature.get("time_unit", "s")
                seconds[sample, : len(bag)] = [seconds_of(own[n], unit) for *_, n in bag]
        ids = np.array(found, [("sample", "i8"), ("index", "i8"), ("key", "u8"), ("weight", "f4")])
        rows = self.tables[feature["table"]].look_up(ids["key"]) * ids["weight"][:, None]
        if feature["pooling"] == "sequence":
            embeddings = np.zeros((len(data), feature["max_length"], rows.shape[1]), "f4")
            embeddings[ids["sample"], ids["index"]] = rows
        else:
            embeddings = np.zeros((len(data), rows.shape[1]), "f4")
            np.add.at(embeddings, ids["sample"], rows)
        return embeddings, np.bincount(ids["sample"], minlength=len(data)), seconds


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The given buffer is not writable")  # torch's own, on loading
    export = Export(sys.argv[1])
    data = pq.read_table(sys.argv[2])
    if export.retrieval:
        for row in export.recommend(data).to_pylist():
            print(json.dumps(row))
    else:
        np.savetxt(sys.stdout, export.score(data), "%.9g")
