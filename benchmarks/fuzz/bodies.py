"""Writes good requests in each of the server's protocols, and reads any that it has accepted.

It shares no code with the server, and follows docs/reference/http.md.
"""

import json
import struct
from random import Random
from typing import Any

import numpy as np

LENGTHS = "__lengths"

Columns = dict[str, list[Any]]  # each has a value for every row, or one for all


def as_json(columns: Columns) -> bytes:
    """Return the body of /predict or /recommend."""
    single = {k: x[0] for k, x in columns.items() if len(x) == 1 and not isinstance(x[0], list)}
    return json.dumps(columns | single).encode()


def from_json(body: bytes) -> dict[str, Any]:
    columns = json.loads(body.decode("utf-8-sig", "replace"))
    return {name: x if isinstance(x, list) else [x] for name, x in columns.items()}


def as_tensors(random: Random, columns: Columns, options: dict[str, Any]) -> tuple[bytes, bytes]:
    """Return an inference request's JSON, and its binary tensors, of which it has any number."""
    flat = {}
    for name, values in columns.items():
        flat[name] = values
        if any(isinstance(x, list) for x in values):
            flat[name] = [item for row in values for item in row or ()]
            flat[name + LENGTHS] = [len(row or ()) for row in values]
    inputs = []
    binary = b""
    share = random.choice([0, 0.5, 1])
    for name, values in flat.items():
        kinds = {type(x) for x in values}
        datatype = "BYTES" if str in kinds else "FP64" if float in kinds else "INT64"
        tensor: dict[str, Any] = {"name": name, "shape": [len(values)], "datatype": datatype}
        if None in values or random.random() >= share:
            tensor["data"] = values
        else:
            data = _packed(values, datatype)
            tensor["parameters"] = {"binary_data_size": len(data)}
            binary += data
        inputs.append(tensor)
    parameters = options | {"binary_data_output": random.random() < 0.5}
    return json.dumps({"id": "7", "inputs": inputs, "parameters": parameters}).encode(), binary


def from_tensors(body: bytes, json_length: str | None, key: str) -> tuple[Columns, dict[str, Any]]:
    """Return the columns under the `key` `inputs` or `outputs`, and the message's parameters."""
    end = int(json_length or len(body))
    message = json.loads(body[:end].decode(errors="replace"))
    columns: Columns = {}
    for tensor in message[key]:
        size = (tensor.get("parameters") or {}).get("binary_data_size")
        data = tensor.get("data") if size is None else body[end : end + size]
        end += size or 0
        try:
            columns[tensor["name"]] = _rows(data, tensor["datatype"], tensor["shape"] or [1])
        except (ValueError, TypeError, LookupError, struct.error):
            continue  # the server does not read an input that the model has no use for
    for name in [x for x in columns if x + LENGTHS in columns]:
        rows = columns[name]
        lengths = _flat(columns.pop(name + LENGTHS))
        if key == "outputs":  # which are padded
            columns[name] = [row[:length] for row, length in zip(rows, lengths, strict=True)]
        else:
            ends = np.cumsum(lengths, dtype=np.int64).tolist()
            columns[name] = [_flat(rows)[a:b] for a, b in zip([0, *ends], ends, strict=False)]
    return columns, message.get("parameters", {})


def _packed(values: list[Any], datatype: str) -> bytes:
    if datatype != "BYTES":
        return np.array(values, _dtype(datatype)).tobytes()
    return b"".join(struct.pack("<I", len(x)) + x for x in map(str.encode, values))


def _rows(data: Any, datatype: str, shape: list[int]) -> list[Any]:
    """Return a tensor's values or, if it has more than one dimension, each row's as a tuple."""
    values = []
    if not isinstance(data, bytes):
        values = _flat(data)
    elif datatype != "BYTES":
        values = np.frombuffer(data, _dtype(datatype)).tolist()
    else:
        while data:
            end = 4 + struct.unpack_from("<I", data)[0]
            values.append(data[4:end].decode())
            data = data[end:]
    if datatype.startswith("FP"):
        values = [x if x is None else float(_dtype(datatype).type(x)) for x in values]
    if len(shape) == 1:
        return values
    return list(map(tuple, np.array(values, object).reshape(shape[0], -1 if values else 0)))


def _flat(rows: list[Any]) -> list[Any]:
    return [x for row in rows for x in (row if isinstance(row, list | tuple) else [row])]


def _dtype(datatype: str) -> np.dtype[Any]:
    return np.dtype(datatype.lower().replace("fp", "float"))
