"""The Open Inference Protocol (KServe's V2) over HTTP, with Triton's binary tensor extension.

Each column is a tensor whose first dimension is the rows, or 1 for a value that stands for every
row. A column of lists is [rows, length]. If its lists differ in length, it is jagged, as in
TorchRec: the values end to end, and a second tensor `NAME__lengths` [rows]. A column that was
trained as joined text may have one such text in each row.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actors.serve import tensors
from actors.serve.query import LIST_OPTIONS, Query
from trainer.core.errors import UserError, suggest
from trainer.inference.inputs.separators import first_joined
from trainer.serving.export import Export, InputColumn

HEADER_LENGTH = "Inference-Header-Content-Length"  # of the JSON, if binary tensors follow it
LENGTHS = "__lengths"
# For each role, the datatype that holds all its values. Text may stand for a number.
DATATYPES = {
    "id": "BYTES",
    "number": "FP64",
    "weight": "FP64",
    "time": "INT64",
    "expression": "BYTES",
}

Size = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _TensorParameters(msgspec.Struct):
    binary_data_size: Size | None = None
    binary_data: bool | None = None
    # Extensions that this server lacks. To ignore them would give a wrong answer.
    shared_memory_region: str | None = None
    classification: int = 0


class _Tensor(msgspec.Struct):
    """An input, or an output that is asked for, which has only a name and parameters."""

    name: Annotated[str, msgspec.Meta(max_length=1000)]
    shape: Annotated[list[Size], msgspec.Meta(max_length=8)] | None = None
    datatype: str = ""
    data: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    parameters: _TensorParameters = msgspec.field(default_factory=_TensorParameters)


class _InferRequest(msgspec.Struct):
    inputs: list[_Tensor]
    id: str | None = None
    outputs: list[_Tensor] | None = None
    parameters: dict[str, bool | int | float | str] = {}


@dataclass(frozen=True)
class Answer:
    """A response's body. If binary tensors follow its JSON, `json_length` says where."""

    body: bytes
    json_length: int | None = None


def model_metadata(name: str, version: int, export: Export) -> dict[str, Any]:
    """Describe the model. An input may come in any datatype, and this names one that is safe."""
    inputs = [
        _described(column.name, DATATYPES[column.role], [-1, -1] if column.is_list else [-1])
        for column in export.columns
    ]
    outputs = []
    for field in export.outputs:
        is_list = pa.types.is_nested(field.type)
        datatype = tensors.datatype_of(field.type.value_type if is_list else field.type)
        outputs.append(_described(field.name, datatype, [-1, -1] if is_list else [-1]))
    if export.is_retrieval:
        outputs.insert(1, _described(f"items{LENGTHS}", "INT64", [-1]))
    return {
        "name": name,
        "versions": [str(version)],
        "platform": "shardline",
        "inputs": inputs,
        "outputs": outputs,
    }


def infer(body: bytes | bytearray, json_length: str | None, query: Query, version: int) -> Answer:
    """Answer a request: with `recommend`'s lists for a retrieval model, or else with scores."""
    request, binary = _split(memoryview(body), json_length)
    _add_inputs(request.inputs, binary, query)
    query.options = {
        key: request.parameters[key] for key in request.parameters.keys() & LIST_OPTIONS
    }
    results = query.recommend() if query.export.is_retrieval else query.predict()
    return _answer(request, _output_tensors(results), query.settings.name, version)


def _described(name: str, datatype: str, shape: list[int]) -> dict[str, Any]:
    return {"name": name, "datatype": datatype, "shape": shape}


def _split(body: memoryview, json_length: str | None) -> tuple[_InferRequest, memoryview]:
    """Return a request's JSON, and the bytes of its binary tensors."""
    end = len(body)
    if json_length is not None:
        if not json_length.isdecimal() or len(json_length) > 10 or int(json_length) > end:
            raise UserError(f"{HEADER_LENGTH} must be a number of bytes within the body.")
        end = int(json_length)
    try:
        request = msgspec.json.decode(body[:end], type=_InferRequest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UserError(f"The body is not an inference request: {error!s:.200}.") from None
    for tensor in (*request.inputs, *(request.outputs or ())):
        if tensor.parameters.shared_memory_region or tensor.parameters.classification:
            raise UserError(
                f"Tensor {tensor.name!r:.80}: the server has neither the shared memory nor the "
                "classification extension."
            )
    return request, body[end:]


def _add_inputs(inputs: list[_Tensor], binary: memoryview, query: Query) -> None:
    names = {tensor.name for tensor in inputs}
    given: dict[str, tuple[_Tensor, memoryview]] = {}
    for tensor in inputs:
        if tensor.name in given:
            raise UserError(f"Column {tensor.name!r:.80} is given twice.")
        size = tensor.parameters.binary_data_size or 0
        if size > len(binary):
            raise UserError(f"Column {tensor.name!r:.80}: the body ends within its binary data.")
        given[tensor.name] = tensor, binary[:size]
        binary = binary[size:]
    if binary:
        raise UserError(f"The body has {len(binary):,} bytes that belong to no input.")
    for name, (tensor, data) in given.items():
        is_lengths = name.endswith(LENGTHS) and name.removesuffix(LENGTHS) in names
        if not is_lengths and (column := query.declare(name)):
            _add_input(tensor, data, given.get(name + LENGTHS), column, query)


def _add_input(
    tensor: _Tensor,
    data: memoryview,
    lengths: tuple[_Tensor, memoryview] | None,
    column: InputColumn,
    query: Query,
) -> None:
    name = tensor.name
    shape = _shape(tensor)
    rows = math.prod(_shape(lengths[0])) if lengths else shape[0]
    query.check_rows(name, rows)
    is_nested = bool(lengths) or shape[1:] not in ([], [1])
    is_list = is_nested if column.is_list is None else column.is_list
    has_one_text = tensor.datatype == "BYTES" and not is_nested  # in each row
    if has_one_text and column.separator:
        is_list = False  # the encoder splits it
    if is_list and not lengths and len(shape) != 2:
        raise UserError(
            f"Column {name!r} has a list in each row, so the shape {shape} is ambiguous. Send "
            "[1, length] for one list that stands for every row, [rows, length] for a list for "
            f"each row, or the values and a tensor {name + LENGTHS!r}."
        )
    if is_nested and not is_list:
        raise UserError(
            f"Column {name!r} has one value in each row. Send the shape [1] for one that stands "
            "for every row, or [rows], and no lengths."
        )
    values = _values(tensor, data)
    if is_list and has_one_text and (text := first_joined(values)):
        raise UserError(
            f"Column {name!r}: {text!r:.80} looks like joined text, and the model was trained on "
            f"lists. Send each id as an element. If it is one id, add a tensor {name + LENGTHS!r}."
        )
    if is_list:
        counts = _lengths(*lengths, len(values)) if lengths else np.full(rows, shape[1])
        offsets = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
        values = pa.ListArray.from_arrays(offsets, values)
    query.add(name, values[0] if rows == 1 else values, rows, len(data) + len(tensor.data))


def _shape(tensor: _Tensor) -> list[int]:
    if tensor.shape is None:
        raise UserError(f"Column {tensor.name!r} has no shape.")
    return tensor.shape or [1]


def _values(tensor: _Tensor, data: memoryview) -> pa.Array:
    """Return a tensor's elements, flat."""
    count = math.prod(_shape(tensor))
    try:
        if tensor.parameters.binary_data_size is None:
            return tensors.from_json(tensor.data, tensor.datatype, count)
        return tensors.from_binary(data, tensor.datatype, count)
    except (ValueError, OverflowError, msgspec.DecodeError, pa.ArrowException) as error:
        raise UserError(f"Column {tensor.name!r}: {error!s:.300}") from None


def _lengths(tensor: _Tensor, data: memoryview, total: int) -> np.ndarray:
    counts = _values(tensor, data).to_numpy(zero_copy_only=False)
    is_in_range = counts.dtype.kind in "iu" and ((counts >= 0) & (counts <= total)).all()
    if not is_in_range or counts.sum() != total:
        raise UserError(
            f"Column {tensor.name!r} must have integers from 0 that add up to {total:,}, the "
            "number of values."
        )
    return counts.astype(np.int64)


def _output_tensors(results: pa.Table) -> dict[str, tuple[pa.Array, list[int]]]:
    """Return each result's flat values and shape. Short lists of items are padded."""
    found = {}
    for name, chunks in zip(results.column_names, results.columns, strict=True):
        column = chunks.combine_chunks()
        if not pa.types.is_nested(column.type):
            found[name] = column, [len(column)]
            continue
        lengths = pc.list_value_length(column).cast(pa.int64())
        width = pc.max(lengths).as_py() or 0
        values = column.flatten()
        if len(values) < width * len(column):
            padding = "" if tensors.datatype_of(values.type) == "BYTES" else 0
            padded = [row + [padding] * (width - len(row)) for row in column.to_pylist()]
            values = pa.array(padded, column.type).flatten()
        found[name] = values, [len(column), width]
        if name == "items":
            found[name + LENGTHS] = lengths, [len(column)]
    return found


def _answer(
    request: _InferRequest, results: dict[str, tuple[pa.Array, list[int]]], name: str, version: int
) -> Answer:
    all_binary = request.parameters.get("binary_data_output") is True
    asked = {x.name: x.parameters.binary_data for x in request.outputs or ()}
    outputs = []
    binary = []
    for output, is_binary in (asked or dict.fromkeys(results)).items():
        if output not in results:
            raise UserError(f"The model has no output {output!r:.80}. {suggest(output, results)}")
        values, shape = results[output]
        entry = _described(output, tensors.datatype_of(values.type), shape)
        if all_binary if is_binary is None else is_binary:
            binary.append(tensors.to_binary(values))
            entry["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            entry["data"] = values.to_pylist()
        outputs.append(entry)
    answer = {"model_name": name, "model_version": str(version), "outputs": outputs}
    text = msgspec.json.encode(answer if request.id is None else answer | {"id": request.id})
    return Answer(b"".join([text, *binary]), len(text) if binary else None)
