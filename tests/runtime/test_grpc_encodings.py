"""However a request is encoded, remembered headers give what a first reading gives."""

import gc
import random
import weakref
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

from batchyard_api.resource import InferenceModel
from batchyard_runtime import loading
from batchyard_runtime.errors import ServingError
from batchyard_runtime.model import Model
from batchyard_runtime.protocol import grpc_methods, outputs
from batchyard_runtime.protocol.grpc_infer import Reader
from batchyard_runtime.protocol.grpc_replies import Writer
from batchyard_runtime.settings import Settings
from batchyard_runtime.tensors import DTYPES, to_raw
from tests.runtime.test_datatypes import FIELDS, extremes, message
from tests.support import graphs, manifests
from tests.support.servers import models_at

INPUTS = {"a": "FP32", "b": "FP64"}


def model_of(inputs, results=None):
    spec = {
        side: [manifests.tensor(name, datatype, [-1]) for name, datatype in tensors.items()]
        for side, tensors in {"inputs": inputs, "outputs": results or {"y": "FP32"}}.items()
    }
    return Model(InferenceModel.model_validate(manifests.manifest(**spec, batching=None)), Path())


MODEL = model_of(INPUTS)


def reading(reader, data, model=MODEL):
    """All that the server takes from `data`."""
    try:
        if not (known := reader.recognise(data)):
            parsed = grpc_methods.parse("ModelInfer", data)
            request_id = parsed.id
            plan, values = reader.read(model, parsed, data)
        else:
            plan, request_id, values = known
    except ServingError as error:
        return str(error)
    values = [each if isinstance(each, list) else bytes(each) for each in values]
    return plan.version, plan.call, dict(plan.parameters), request_id, values


def varint(value, padded=False):
    groups = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)] + [
        0
    ] * padded
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def encoded(choose, fill):
    """A request in one of protobuf's many forms. `choose` decides the form, `fill` the values."""

    def rarely():
        return choose.random() < 0.15

    def sized(number, value):
        return varint(number << 3 | 2, rarely()) + varint(len(value), rarely()) + value

    def mixed(*lanes):
        """Fields of one number keep their order, and unknown ones of every kind come between."""
        unknown = [b"\x78\x05", b"\x7a\x02\x3a\x00", b"\x7d1234", b"\x7912345678", b"\x7b\x7c"]
        lanes = [list(lane) for lane in (*lanes, [choose.choice(unknown)] * rarely()) if lane]
        turns = [lane for lane in lanes for _ in lane]
        choose.shuffle(turns)
        return b"".join(lane.pop(0) for lane in turns)

    typed, inputs, raw = choose.random() < 0.5, [], []
    for name in choose.sample(list(INPUTS), 2):
        datatype, length = INPUTS[name], choose.choice([0, 1, 2, 2, 5000])
        values = fill.random(length).astype(DTYPES[datatype])
        number, kind = (6, 5) if datatype == "FP32" else (7, 1)
        cut = 1 if length and rarely() else 0
        apart = [
            choose.choice([bytes([number << 3 | kind]) + x.tobytes(), sized(number, x.tobytes())])
            for x in values[:cut]
        ]
        parts = [*apart, sized(number, values[cut:].tobytes())]
        contents = [sized(5, x) for x in parts] if rarely() else [sized(5, mixed(parts))]
        shape = b"\x18" + varint(length) if rarely() else sized(3, varint(length))
        described = [sized(1, name.encode())], [sized(2, datatype.encode())], [shape]
        inputs.append(sized(5, mixed(*described, contents * typed)))
        raw += [sized(7, values.tobytes())] * (not typed)
    ids = [sized(3, b"%03d" % fill.integers(1000)) for _ in range(choose.choice([0, 1, 1, 2]))]
    note = ModelInferRequest(parameters={"note": {"int64_param": int(fill.integers(2))}})
    return mixed(
        [sized(1, b"other")] * rarely() + [sized(1, b"m")],
        [sized(2, b"1")] * rarely(),
        [note.SerializeToString()] * rarely(),
        *(ids, inputs, raw),
    )


@settings(max_examples=300)
@given(st.integers(0, 2**32), st.data())
def test_any_encoding_and_any_damage_to_it_reads_as_it_would_the_first_time(seed, data):
    reader, fill = Reader(), np.random.default_rng(seed)
    for _ in range(4):
        sent = encoded(random.Random(seed), fill)
        first_time = reading(Reader(), sent)
        assert not isinstance(first_time, str)
        assert reading(reader, sent) == first_time
    for _ in range(10):
        at, damaged = data.draw(st.integers(-60, 60)) % len(sent), bytearray(sent)
        damaged[at] = data.draw(st.integers(0, 255))
        assert reading(reader, bytes(damaged)) == reading(Reader(), bytes(damaged))


@pytest.mark.parametrize("typed", [False, True])
def test_like_requests_are_recognised_whatever_their_ids_and_values(typed):
    reader, model = Reader(), model_of({"x": "FP32"})
    for value in range(3):
        raw = np.float32(value).tobytes()
        sent = message("FP32", [1], fp32_contents=[value]) if typed else message("FP32", [1], [raw])
        sent.id = f"é{value}"
        known = reader.recognise(sent.SerializeToString())
        reading(reader, sent.SerializeToString(), model)
    assert known[1:] == ("é2", [raw])
    damaged = sent.SerializeToString().replace("é".encode(), b"\xff\xff")
    assert "not a ModelInferRequest" in reading(reader, damaged, model)


def test_values_that_need_checking_are_checked_every_time():
    reader, model = Reader(), model_of({"x": "BOOL"})
    for _ in range(3):
        assert reading(reader, message("BOOL", [1], [b"\1"]).SerializeToString(), model)[-1]
    assert "0 and 1" in reading(reader, message("BOOL", [1], [b"\2"]).SerializeToString(), model)


def test_remembered_requests_do_not_keep_their_model_in_memory():
    reader, model = Reader(), model_of({"x": "FP32"})
    sent = message("FP32", [1], [bytes(4)]).SerializeToString()
    for _ in range(2):
        reading(reader, sent, model)
    model = weakref.ref(model)
    gc.collect()
    assert reader.recognise(sent)
    assert model() is None


def test_a_remembered_request_goes_to_the_model_that_has_the_name_now(serve, tmp_path):
    served = serve(graphs.times(2))
    request = message("FP32", [1, 1], [np.float32(1).tobytes()])
    assert {served.stub.ModelInfer(request).model_version for _ in range(4)} == {"1"}
    (model,) = models_at(manifests.write(tmp_path, graphs.times(3), version=2))

    async def replace():
        await loading.load(model, served.server.catalog, Settings())
        served.server.catalog.replace([served.model, model])

    served.on_loop(replace()).result()
    for _ in range(4):
        reply = served.stub.ModelInfer(request)
        assert (reply.model_version, reply.raw_output_contents) == ("2", [np.float32(3).tobytes()])


@pytest.mark.parametrize("form", ["raw", "typed", "both"])
def test_a_reply_is_the_message_that_protobuf_would_build(form):
    model = model_of(INPUTS, {datatype.lower(): datatype for datatype in FIELDS})
    wanted = [outputs.wanted(model, name, 0) for name in model.outputs]
    writer = Writer(model, wanted, {"output_contents": form}, raw=True)
    for size in [*range(20), 3, 32, 128, 5000, 3]:
        expected = ModelInferResponse(model_name="m", model_version="1", id="é" * (size % 150))
        arrays = []
        for each in wanted:
            values = [x.encode() if isinstance(x, str) else x for x in extremes(each.datatype)]
            arrays.append(np.resize(np.array(values, DTYPES[each.datatype]), size))
            contents = {f"{FIELDS[each.datatype]}_contents": arrays[-1].tolist()}
            expected.outputs.add(
                name=each.name,
                datatype=each.datatype,
                shape=[size],
                contents=None if form == "raw" else service_pb2.InferTensorContents(**contents),
            )
            expected.raw_output_contents.extend([bytes(to_raw(arrays[-1]))] * (form != "typed"))
        assert ModelInferResponse.FromString(writer.write(expected.id, arrays)) == expected
