"""Every datatype, through every encoding, and the values that do not fit one."""

import json
import re

import grpc
import numpy as np
import pytest
import tritonclient.http
from tritonclient.grpc import service_pb2

from batchyard_api import datatypes
from batchyard_runtime.server import StartError
from batchyard_runtime.tensors import DTYPES, to_raw
from tests.support import graphs

FIELDS = {
    **{"BOOL": "bool", "INT8": "int", "INT16": "int", "INT32": "int", "INT64": "int64"},
    **{"UINT8": "uint", "UINT16": "uint", "UINT32": "uint", "UINT64": "uint64"},
    **{"FP32": "fp32", "FP64": "fp64", "BYTES": "bytes"},
}


def extremes(datatype):
    if datatype in datatypes.LARGEST_FLOATS:
        return [0.5, -2.0, datatypes.LARGEST_FLOATS[datatype]]
    if datatype in datatypes.INTEGER_RANGES:
        return [1, *datatypes.INTEGER_RANGES[datatype]]
    return [True, False, True] if datatype == "BOOL" else ["", 'a\0"[NaN],', "é✓"]


def message(datatype, shape, raw=None, **contents):
    sent = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents or None}
    return service_pb2.ModelInferRequest(model_name="m", inputs=[sent], raw_input_contents=raw)


@pytest.mark.parametrize("datatype", datatypes.DATATYPES)
def test_f11_values_come_back_unchanged_however_they_travel(serve, datatype):
    served = serve(graphs.identity(["batch", 3], datatype))
    values = extremes(datatype)
    status, reply = served.send([values], datatype=datatype)
    assert (status, reply["outputs"]) == (
        200,
        [{"name": "y", "datatype": datatype, "shape": [1, 3], "data": values}],
    )

    values = [each.encode() for each in values] if datatype == "BYTES" else values
    array = np.array([values], DTYPES[datatype])
    for protocol in "http", "grpc":
        answer = served.infer(array, protocol)
        assert (answer.dtype, answer.tolist()) == (array.dtype, [values])

    if datatype in FIELDS:
        field = f"{FIELDS[datatype]}_contents"
        typed = served.stub.ModelInfer(message(datatype, [1, 3], **{field: values}))
        assert list(getattr(typed.outputs[0].contents, field)) == values
        assert typed.raw_output_contents == [to_raw(array)]


@pytest.mark.parametrize(
    ("datatype", "values"),
    [
        ("FP16", [70000, -65520]),
        ("BF16", [3.4e38, 1e39]),
        ("FP32", [1e39, "1", None, True, {"a": 1}]),
        ("FP64", [10**400]),
        ("UINT8", [256, -1, 1.5, True, float("nan")]),
        ("INT64", [2**63, 0.5, "7"]),
        ("UINT64", [2**64, -1]),
        ("BOOL", [1, "true"]),
        ("BYTES", [5, None, float("nan")]),
    ],
)
def test_f11_a_value_that_does_not_fit_is_refused_not_coerced(serve, datatype, values):
    served = serve(graphs.identity(["batch", 2], datatype))
    for value in values:
        status, reply = served.send([extremes(datatype)[0], value], [1, 2], datatype)
        assert status == 400, value
        assert re.search(
            f"at index 1, which is (out of range for|no value of) {datatype}", reply["error"]
        )


@pytest.mark.parametrize(
    ("datatype", "value"), [("INT8", 128), ("UINT16", 65536), ("INT16", -40000)]
)
def test_typed_contents_do_not_wrap(serve, datatype, value):
    served = serve(graphs.identity(["batch"], datatype))
    with pytest.raises(grpc.RpcError, match=f"has {value}, which is out of range for {datatype}"):
        served.stub.ModelInfer(
            message(datatype, [2], **{f"{FIELDS[datatype]}_contents": [0, value]})
        )


def as_json(served, array):
    sent = tritonclient.http.InferInput("x", list(array.shape), "FP32")
    sent.set_data_from_numpy(array, binary_data=False)
    wanted = tritonclient.http.InferRequestedOutput("y", binary_data=False)
    with served.client("http") as client:
        return client.infer("m", [sent], outputs=[wanted]).as_numpy("y")


def test_f12_nan_and_infinity_are_written_as_json(serve):
    served = serve(graphs.times(0, ["batch", 3], op="Div"))
    np.testing.assert_array_equal(
        as_json(served, np.float32([[0, 1, -1]])), [[np.nan, np.inf, -np.inf]]
    )


@pytest.mark.parametrize("repeats", [1, 40_000])
def test_f12_nan_and_infinity_are_read_from_json(serve, repeats):
    x = np.float32([[1, np.nan, np.inf, -np.inf, 0.1] * repeats])
    np.testing.assert_array_equal(as_json(serve(graphs.identity(["batch", "n"])), x), x)


def test_a_string_that_is_not_text_is_refused_for_onnx(serve):
    served = serve(graphs.identity(["batch"], "BYTES"))
    with pytest.raises(grpc.RpcError, match="not UTF-8") as caught:
        served.stub.ModelInfer(message("BYTES", [1], bytes_contents=[b"\xff"]))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("datatype", "raw"),
    [
        ("BOOL", b"\2"),
        ("BYTES", b"\5\0\0\0abc"),
        ("BYTES", b"\0" * 8),
        ("BYTES", b"ab"),
        ("FP32", b"abc"),
    ],
)
def test_raw_bytes_must_be_what_the_shape_says(serve, datatype, raw):
    served = serve(graphs.identity(["batch"], datatype))
    with pytest.raises(grpc.RpcError, match='input "x"') as caught:
        served.stub.ModelInfer(message(datatype, [1], [raw]))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    sent = {
        "name": "x",
        "datatype": datatype,
        "shape": [1],
        "parameters": {"binary_data_size": len(raw)},
    }
    head = json.dumps({"inputs": [sent]}).encode()
    status, reply = served.post(head + raw, {"Inference-Header-Content-Length": len(head)})
    assert (status, reply["error"]) == (400, caught.value.details())


def test_strings_and_bf16_in_one_model(serve):
    x, s, y, t = map(graphs.tensor, "xsyt", ["BF16", "BYTES"] * 2, [["batch"]] * 4)
    both = graphs.graph(
        [graphs.node("Identity", "x", "y"), graphs.node("Identity", "s", "t")], [x, s], [y, t]
    )
    sent = {"x": np.array([1.5], DTYPES["BF16"]), "s": np.array([b"a"], object)}
    assert serve(both, outputs=[t]).result("grpc", sent).as_numpy("t").tolist() == [b"a"]
    with pytest.raises(StartError, match="export it as FP32"):
        serve(both)


def test_scalars(serve):
    served = serve(graphs.identity([]))
    assert served.send(2.5)[1]["outputs"] == [
        {"name": "y", "datatype": "FP32", "shape": [], "data": [2.5]}
    ]
    assert served.infer(np.array(2.5, np.float32)).tolist() == 2.5
