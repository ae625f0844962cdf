"""What a caller is told about a request that does not fit the model."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException

from tests.support import graphs
from tests.support.manifests import tensor
from tests.support.servers import Served

X = tensor("x", shape=[1, 2], data=[1, 2])
MASK = {**X, "name": "mask"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("requests")
    server = Served.of(folder, graphs.masked_mean(), {"maxLengths": {"seq": 4}}, {})
    yield server
    server.stop()


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize(
    ("shape", "sent", "words"),
    [
        (
            ["batch", 10, 10, 60, 16],
            [10, 10, 60, 16],
            "takes [batch,10,10,60,16]. Send [1,10,10,60,16]",
        ),
        (["batch", "seq"], [2], "takes [batch,seq]. Send [2,1] or [1,2]"),
        (["batch", 3, 8, 8], [2, 8, 8, 3], "Transpose the data, and send [2,3,8,8]"),
        (["batch", 3, 8, 8], [8, 8, 3], "Transpose the data, and send [1,3,8,8]"),
        (["batch", 3, "h", "w"], [1, 8, 6, 3], "Transpose the data, and send [1,3,8,6]"),
        (["batch", 4], [2, 5], "takes [batch,4]. Send [2,4]"),
    ],
)
def test_a_wrong_shape_is_told_the_shape_to_send(serve, protocol, shape, sent, words):
    with pytest.raises(InferenceServerException) as caught:
        serve(graphs.identity(shape)).infer(np.zeros(sent, np.float32), protocol)
    assert words in caught.value.message()
    assert caught.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


def both(**changes):
    return {"inputs": [{**X, **changes}, {**MASK, **changes}]}


# fmt: off
BAD = [
    ({"inputs": [X]}, 'missing 1 input: add "mask" (FP32 [batch,seq])'),
    ({"inputs": [X, {**X, "name": "maks"}]}, 'did you mean "mask"?'),
    ({"inputs": [X, X, MASK]}, "twice"),
    ({"inputs": [X, {**MASK, "shape": [1, 1], "data": [1]}]}, 'seq is 2 as in input "x". Send [1,2]'),
    ({"inputs": [X, {**MASK, "shape": [2, 2]}]}, "batch is 1"),
    (both(datatype="FP64"), 'has datatype "FP64", but the model takes FP32'),
    (both(shape=[1, 5]), "seq = 5, but the model takes at most 4"),
    (both(shape=[9, 1]), "9 rows, but the model takes at most 8"),
    (both(shape=[0, 2], data=[]), "at least one row"),
    (both(shape=[-1, 2]), "the real length"),
    (both(shape=[2**62, 0]), "an empty tensor"),
    (both(shape=[1] * 999), "999 axes"),
    (both(shape=[1, 2.5]), "inputs[0].shape[1]"),
    (both(data=[1]), "has 1 value, but its shape [1,2] takes 2"),
    (both(data=[1, 2, 3]), "has 3 values"),
    (both(data=None), "null"),
    (both(parameters={"binary_data_size": 8}), "exactly one of"),
    (both(parameters={"shared_memory_region": "r"}), "shared memory"),
    ({"inputs": [tensor("x", shape=[1, 2]), MASK]}, "exactly one of"),
    ({**both(), "outputs": [{"name": "maen"}]}, 'did you mean "mean"?'),
    ({**both(), "outputs": [{"name": "y"}] * 2}, "twice"),
    ({**both(), "parameters": {"priority": -1}}, "negative"),
    ({**both(), "id": 7}, "$.id"),
    ({"instances": [[1, 2]]}, "missing required field `inputs`"),
    (b"", "not valid JSON"),
    (b"{'inputs': []}", "not valid JSON"),
    (b'{"inputs": [], "id": "\xff"}', "UTF-8"),
    (b'{"inputs": []}\0\0\0\0', "Inference-Header-Content-Length"),
    (b'{"a": ' + b"[" * 100_000, "nested more than 100 deep"),
]
# fmt: on


@pytest.mark.parametrize(("body", "words"), BAD, ids=[words for _, words in BAD])
def test_a_bad_request_is_told_its_cause(served, body, words):
    status, reply = served.post(body)
    assert status == 400
    assert words in reply["error"]


@pytest.mark.parametrize(
    ("length", "tail", "words"),
    [
        (0, b"\0" * 7, "add up to 8 bytes, but 7"),
        (99, b"", "the body has only"),
        ("x", b"", "number of bytes"),
    ],
)
def test_binary_lengths_must_add_up(served, length, tail, words):
    sent = tensor("x", shape=[1, 2], parameters={"binary_data_size": 8})
    head = json.dumps({"inputs": [sent, MASK]}).encode()
    length = length if length == "x" else len(head) + length
    status, reply = served.post(head + tail, {"Inference-Header-Content-Length": length})
    assert status == 400
    assert words in reply["error"]


def test_inputs_may_come_in_any_order_and_mix_json_with_binary(served):
    sent = tensor("x", shape=[1, 2], parameters={"binary_data_size": 8})
    head = json.dumps({"id": 'a"b', "inputs": [MASK, sent], "outputs": [{"name": "mean"}]}).encode()
    body = head + np.float32([3, 6]).tobytes()
    for _ in "first", "remembered":
        assert served.post(body, {"Inference-Header-Content-Length": len(head)})[1] == {
            **{"model_name": "m", "model_version": "1", "id": 'a"b'},
            "outputs": [{"name": "mean", "datatype": "FP32", "shape": [1], "data": [5]}],
        }


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("n/infer", "only m"),
        ("m/versions/2/infer", 'no version "2", only 1'),
        ("m/predict", "nothing at"),
    ],
)
def test_what_is_not_there_is_404(served, path, words):
    status, reply = served.post(both(), path=f"/v2/models/{path}")
    assert status == 404
    assert words in reply["error"]


GOOD = json.dumps(
    {**both(data=[[1, 2]]), "outputs": [{"name": "y", "parameters": {"classification": 1}}]}
)
PIECES = [*'[]{},:"-0\\', "", "NaN", "1e999", "9" * 5000, "null", "[]", "\\ud800", "true", "9" * 19]


@settings(max_examples=500)
@given(
    st.lists(
        st.tuples(st.integers(0, len(GOOD)), st.integers(0, 2), st.sampled_from(PIECES)), max_size=2
    )
)
def test_no_damage_to_a_request_gets_a_5xx(served, edits):
    text = GOOD
    for at, cut, piece in edits:
        text = text[:at] + piece + text[at + cut :]
    assert served.post(text.encode())[0] in (200, 400)


def test_a_suggested_shape_is_within_the_models_limits(serve):
    _, reply = serve(graphs.identity(["batch", "seq"])).send([0] * 20)
    assert reply["error"].endswith("Send [1,20]")


def test_too_many_strings_are_refused_before_they_are_read(serve):
    status, reply = serve(graphs.identity(["n"], "BYTES")).send([], [2**20 + 1], "BYTES")
    assert status == 413
    assert "limit is 1048576" in reply["error"]


LONG = ", ".join(map(str, range(20_000)))


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (f"[{LONG}]", 200),
        (f"[[{LONG}]]", 200),
        (f"[{LONG.replace(', 77,', ' 77,,')}]", 400),
        (f"[{LONG}}}]", 400),
    ],
    ids=["flat", "nested", "commas", "brace"],
)
def test_a_long_array_is_read_like_a_short_one(serve, data, status):
    request_id = f'"data": [{LONG}]'
    head = {"id": request_id, "inputs": [tensor("x", "INT32", [20_000], data="DATA")]}
    got, reply = serve(graphs.identity(["n"], "INT32")).post(
        json.dumps(head).replace('"DATA"', data).encode()
    )
    assert got == status
    if status == 200:
        assert (reply["id"], reply["outputs"][0]["data"]) == (request_id, list(range(20_000)))
