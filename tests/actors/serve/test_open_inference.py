"""The Open Inference Protocol, as NVIDIA's `tritonclient` speaks it."""

import json
from itertools import chain

import numpy as np
import pytest
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from actors.serve.open_inference import HEADER_LENGTH
from tests.actors.serve.support import REQUEST
from tests.support.server import TOKEN

AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}
INFER = "/v2/models/model/infer"
TENSORS = {
    "user": np.array([7], np.uint64),
    "history": np.array(REQUEST["history"], object),
    "dwell": np.array(REQUEST["dwell"], np.float32),
    "recent": np.array(REQUEST["recent"], object),
    "recency": np.array(REQUEST["recency"], np.float64),
    "seen": np.array(REQUEST["seen"], np.int16),
    "item": np.array(REQUEST["item"], object),
    "price": np.array([[3.5], [np.nan], [80]], np.float32),
    "tags": np.array([*chain(*REQUEST["tags"])]),
    "tags__lengths": np.array([*map(len, REQUEST["tags"])], np.int32),
    "flag": np.array(REQUEST["flag"], bool),
}


def inputs(arrays, binary=True):
    return [
        InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(
            x,
            binary or name == "price",  # JSON has no NaN
        )
        for name, x in arrays.items()
    ]


@pytest.fixture
def triton(server):
    with InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def test_health_and_metadata(triton):
    assert triton.is_server_live()
    assert triton.is_server_ready()
    assert triton.is_model_ready("model", headers=AUTHORIZED)
    assert triton.is_model_ready("model", "1", headers=AUTHORIZED)
    assert not triton.is_model_ready("model", "2", headers=AUTHORIZED)
    assert not triton.is_model_ready("other", headers=AUTHORIZED)
    assert triton.get_server_metadata(AUTHORIZED)["extensions"] == ["binary_tensor_data"]
    metadata = triton.get_model_metadata("model", headers=AUTHORIZED)
    assert metadata["versions"] == ["1"]
    described = {x["name"]: (x["datatype"], x["shape"]) for x in metadata["inputs"]}
    assert described.keys() == REQUEST.keys()
    assert described["price"] == ("FP64", [-1])
    assert described["history"] == ("BYTES", [-1, -1])
    result = triton.infer("model", inputs(TENSORS), headers=AUTHORIZED).get_response()
    assert [(x["name"], x["datatype"]) for x in result["outputs"]] == [
        (x["name"], x["datatype"]) for x in metadata["outputs"]
    ]


@pytest.mark.parametrize("binary", [True, False])
def test_tensors_get_the_scores_of_the_same_columns(triton, expected, binary):
    outputs = [InferRequestedOutput("score", binary)]
    result = triton.infer(
        "model", inputs(TENSORS, binary), "1", outputs, request_id="r1", headers=AUTHORIZED
    )
    assert result.as_numpy("score").tolist() == expected
    response = result.get_response()
    assert (response["id"], response["model_version"]) == ("r1", "1")
    (output,) = response["outputs"]
    assert ("data" in output) != binary


@pytest.mark.parametrize("shape", [[3], [3, 1]])
def test_a_column_that_was_trained_as_joined_text_is_split(joining, shape):
    others = {"user": [7], "item": [1, 2, 3], "price": [4]}
    arrays = {name: np.array(values) for name, values in others.items()}
    arrays["tags"] = np.array(["1|2", "", "3"], object).reshape(shape)
    with InferenceServerClient(f"127.0.0.1:{joining.port}") as triton:
        scores = triton.infer("model", inputs(arrays)).as_numpy("score")
    lists = {"user": 7, "item": [1, 2, 3], "price": 4, "tags": [[1, 2], [], [3]]}
    assert scores.tolist() == joining.predict(lists)["score"]


def test_a_uint64_id_keeps_every_digit(triton, server):
    ids = [2**64 - 1, 2**64 - 2, 2**63]
    for binary in (True, False):
        given = inputs(TENSORS | {"user": np.array(ids, np.uint64)}, binary)
        scores = triton.infer("model", given, headers=AUTHORIZED).as_numpy("score")
        assert scores.tolist() == server.predict(REQUEST | {"user": ids})["score"]


@pytest.mark.parametrize(
    ("name", "array", "status"),
    [
        ("seen", np.array([4, 2, 1]), 400),
        ("seen", np.zeros((1, 2, 2), int), 400),
        ("history", np.array([["item-5|item-9"]], object), 400),
        ("user", np.array([[7, 8, 9]]), 400),
        ("flag", np.array([0, 1]), 400),
        ("item", np.array([b"\xff"] * 3, object), 400),
        ("tags__lengths", np.array([2, 2, 1]), 400),
        ("tags__lengths", np.array([4, -1, 0]), 400),
        ("tags__lengths", np.array([2.0, 0, 1]), 400),
        ("item", np.arange(301), 413),
        ("seen", np.zeros((2**30, 0), int), 413),
    ],
)
def test_a_bad_tensor_is_named(triton, name, array, status):
    with pytest.raises(InferenceServerException, match=repr(name)) as raised:
        triton.infer("model", inputs(TENSORS | {name: array}), headers=AUTHORIZED)
    assert raised.value.status() == str(status)


@pytest.mark.parametrize(
    ("changes", "binary"),
    [
        ({"data": [1, 2]}, b""),
        ({"data": [2**63]}, b""),
        ({"data": [1.5]}, b""),
        ({"data": [[[1]]]}, b""),
        ({}, b""),
        ({"data": [1], "shape": None}, b""),
        ({"data": [1], "datatype": "BF16"}, b""),
        ({"data": [1], "parameters": {"shared_memory_region": "a"}}, b""),
        ({"parameters": {"binary_data_size": 8}}, b"1234"),
        ({"parameters": {"binary_data_size": 4}}, b"1234"),
        ({"parameters": {"binary_data_size": 5}, "datatype": "BYTES"}, b"\xff\xff\xff\xffa"),
    ],
)
def test_a_malformed_tensor_is_named(server, changes, binary):
    tensor = {"name": "user", "shape": [1], "datatype": "INT64"} | changes
    text = json.dumps({"inputs": [tensor]}).encode()
    reply = server.post(INFER, text + binary, {HEADER_LENGTH: str(len(text))})
    assert reply.refusal().startswith(("Column 'user'", "Tensor 'user'"))


def test_a_malformed_request_is_refused(server, triton):
    assert "inputs" in server.post(INFER, REQUEST).refusal()
    assert HEADER_LENGTH in server.post(INFER, b"{}", {HEADER_LENGTH: "3"}).refusal()
    reply = server.post(INFER, b'{"inputs":[]}12', {HEADER_LENGTH: "13"})
    assert "2 bytes" in reply.refusal()
    with pytest.raises(InferenceServerException, match="'user' is given twice"):
        triton.infer("model", inputs(TENSORS) + inputs(TENSORS)[:1], headers=AUTHORIZED)
    with pytest.raises(InferenceServerException, match="Did you mean 'score'"):
        triton.infer(
            "model", inputs(TENSORS), "", [InferRequestedOutput("scor")], headers=AUTHORIZED
        )


def test_a_retrieval_model_answers_with_padded_lists_and_their_lengths(retrieving):
    histories = [["item-1", "item-2"], []]
    query = {"user": [3, 4], "hour": 0.5, "history": histories, "top": 45}
    lists = retrieving.post("/recommend", query).answer()
    arrays = {
        "user": np.array([3, 4]),
        "hour": np.array([0.5]),
        "history": np.array(histories[0], object),
        "history__lengths": np.array([2, 0]),
    }
    with InferenceServerClient(f"127.0.0.1:{retrieving.port}") as triton:
        result = triton.infer("films", inputs(arrays), parameters={"top": 45})
        outputs = triton.get_model_metadata("films")["outputs"]
    assert [x["name"] for x in outputs] == [x["name"] for x in result.get_response()["outputs"]]
    assert result.as_numpy("items__lengths").tolist() == [40, 42]
    items = [[item.decode() for item in row] for row in result.as_numpy("items")]
    assert items == [lists["items"][0] + ["", ""], lists["items"][1]]
    assert result.as_numpy("scores").tolist() == [lists["scores"][0] + [0, 0], lists["scores"][1]]
