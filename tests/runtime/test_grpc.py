"""Raw and typed contents."""

import grpc
import numpy as np
import pytest

from tests.runtime.test_datatypes import message
from tests.support import graphs

RAW = np.float32([1, 2]).tobytes()


def forms(reply):
    return bool(reply.raw_output_contents), reply.outputs[0].HasField("contents")


@pytest.fixture
def stub(serve):
    return serve(graphs.identity(["n"])).stub


@pytest.mark.parametrize(
    ("typed", "asked", "raw_and_typed"),
    [
        (True, None, (True, True)),
        (False, None, (True, False)),
        (True, "raw", (True, False)),
        (False, "typed", (False, True)),
        (False, "both", (True, True)),
    ],
)
def test_the_replys_form_follows_the_requests_or_a_parameter(stub, typed, asked, raw_and_typed):
    request = message("FP32", [2], fp32_contents=[1, 2]) if typed else message("FP32", [2], [RAW])
    request.id = "abc"
    if asked:
        request.parameters["output_contents"].string_param = asked
    reply = stub.ModelInfer(request)
    assert forms(reply) == raw_and_typed
    assert (reply.model_name, reply.model_version, reply.id) == ("m", "1", "abc")


@pytest.mark.parametrize(("values", "typed"), [(2**19 - 16, True), (2**19, False)])
def test_a_reply_is_not_doubled_past_what_clients_accept(stub, values, typed):
    reply = stub.ModelInfer(message("FP32", [values], fp32_contents=[1] * values))
    assert forms(reply) == (True, typed)


def test_an_output_with_no_typed_field_is_raw(serve):
    x, y = graphs.tensor("x", shape=[1]), graphs.tensor("y", "FP16", [1])
    stub = serve(graphs.graph([graphs.node("Cast", "x", "y", to=10)], [x], [y])).stub
    request = message("FP32", [1], fp32_contents=[1.5])
    assert stub.ModelInfer(request).raw_output_contents == [np.float16(1.5).tobytes()]
    request.parameters["output_contents"].string_param = "typed"
    with pytest.raises(grpc.RpcError, match="FP16, which has no typed contents"):
        stub.ModelInfer(request)


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        (message("FP32", [2], [RAW], fp32_contents=[1, 2]), "one way"),
        (message("FP32", [2], [RAW, RAW]), "1 input but 2 raw_input_contents"),
        (message("FP32", [2], fp64_contents=[1, 2]), "has fp64_contents, but is FP32"),
        (message("FP32", [2], fp32_contents=[1]), "has 1 value"),
        (message("FP32", [2]), "no values"),
        (message("FP32", [2**40], [RAW]), "has 8 bytes"),
        (message("é" * 50_000, [2], [RAW]), "has datatype"),
    ],
    ids=range(7),
)
def test_contents_that_do_not_fit(stub, sent, words):
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(sent)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert words in caught.value.details()


def test_bytes_that_are_no_message(serve):
    with grpc.insecure_channel(f"127.0.0.1:{serve(graphs.identity()).ports['grpc']}") as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
            infer(b"\xff\xff")
