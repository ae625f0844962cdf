"""What a model.py is given, and what it may do."""

import json
import logging

import numpy as np
import pytest
import tritonclient.grpc as triton

from batchyard_runtime.tensors import DTYPES
from tests.python.support import TEXT_OUT, ask, each, refusal, together, told
from tests.support.manifests import tensor
from tests.support.servers import eventually


def test_initialize_gets_tritons_arguments(python, tmp_path):
    served = python(
        each(
            "return tell([self.args, pb.get_model_dir()])",
            "def initialize(self, args): self.args = args",
        ),
        file="3/model.py",
        source={"uri": ".", "entry": "3/model.py"},
        version=3,
        modelName="my_model",
        parameters={"greeting": "grüß"},
        **TEXT_OUT,
    )
    args, folder = told(served, model="my_model")
    config = json.loads(args.pop("model_config"))
    assert config == served.get("/v2/models/my_model/config")
    assert config["parameters"]["greeting"]["string_value"] == "grüß"
    assert config["model_transaction_policy"] == {"decoupled": False}
    assert folder == str(tmp_path / "m/3")
    assert args == {
        "model_name": "my_model",
        "model_version": "3",
        "model_repository": str(tmp_path / "m"),
        "model_instance_name": "my_model_0_0",
        "model_instance_kind": "CPU",
        "model_instance_device_id": "0",
    }


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_request_has_its_own_id_and_parameters(python, protocol):
    body = "return tell([request.request_id(), json.loads(request.parameters()), request.timeout(), [*request.requested_output_names()]])"
    served, parameters = python(each(body), **TEXT_OUT), {"a": 1, "b": "é", "c": True}
    options = {"request_id": "r1", "parameters": parameters, "timeout": 9_000_000}
    assert told(served, protocol=protocol, **options) == ["r1", parameters, 9_000_000, ["y"]]
    assert told(served, protocol=protocol) == ["", {}, 0, ["y"]]


def test_sequence_parameters_become_the_correlation_id_and_flags(python):
    served = python(
        each("return tell([request.correlation_id(), request.flags(), request.parameters()])"),
        **TEXT_OUT,
    )
    assert told(served, sequence_id=7, sequence_end=True) == [7, 2, "{}"]
    assert told(served) == [0, 0, "{}"]


@pytest.mark.parametrize("way", ["numpy", "capsule", "dlpack"])
def test_every_datatype_passes_through(python, way):
    names = [name for name in DTYPES if way == "numpy" or name != "BYTES"]
    made = {
        "numpy": "pb.Tensor(name, t.as_numpy())",
        "capsule": "pb.Tensor.from_dlpack(name, t.to_dlpack())",
        "dlpack": "pb.Tensor.from_dlpack(name, t)",
    }[way]
    served = python(
        "def execute(self, requests):\n"
        f"    copy = lambda t, name: {made}\n"
        "    return [pb.InferenceResponse([copy(t, 'y' + t.name()) for t in r.inputs()]) for r in requests]",
        inputs=[tensor(name, name, ["batch", -1]) for name in names],
        outputs=[tensor(f"y{name}", name, ["batch", -1]) for name in names],
    )
    for width in 3, 0:
        sent = {name: np.arange(6).reshape(2, 3)[:, :width].astype(DTYPES[name]) for name in names}
        if "BYTES" in sent:
            sent["BYTES"] = np.array([[b"", b"a\0", b"\xff"]] * 2, object)[:, :width]
        result = served.result("grpc", sent)
        for name, array in sent.items():
            np.testing.assert_array_equal(result.as_numpy(f"y{name}"), array, strict=True)


def test_other_values_become_strings_as_in_triton(python):
    served = python(
        each(
            "return reply([np.array(['é', 7, b'b'], object), np.array([b'ab', b'c']), np.array(['ü'])][x[0]])"
        ),
        **TEXT_OUT,
    )
    assert [ask(served, i) for i in range(3)] == [
        ["é".encode(), b"7", b"b"],
        [b"ab", b"c"],
        ["ü".encode()],
    ]


def test_the_model_sees_its_own_shapes_in_any_memory_layout(python):
    served = python(
        each("return reply(x.transpose(0, 2, 1).astype('>f4'))"),
        inputs=[
            tensor("x", shape=["batch", 6], modelShape=["batch", 2, 3]),
            tensor("absent", optional=True),
        ],
        outputs=[tensor("y", shape=["batch", 6], modelShape=["batch", 3, 2])],
        batching=together(2),
    )
    answers = served.pool.map(served.infer, [np.float32([range(6)])] * 2)
    assert [each.tolist() for each in answers] == [[[0, 3, 1, 4, 2, 5]]] * 2


def test_a_large_request_is_served_in_pieces(python):
    served = python(each("return reply(x * len(x))"), batching={"maxSize": 2, "split": True})
    assert ask(served, 1, 2, 3) == [2, 4, 3]


def test_tensors_larger_than_a_sockets_buffer_arrive_whole(python):
    served, x = python(each("return reply(-x)"), batching={"maxSize": 2**20}), np.arange(2**20)
    np.testing.assert_array_equal(served.infer(x), -x)


def test_changing_inputs_and_reusing_buffers_touches_no_other_answer(python):
    body = """
    buffer = np.zeros(1, np.int64)
    def execute(self, requests):
        tensors = []
        while requests:
            x = x_of(requests.pop(0))
            x *= 10
            self.buffer[:] = x
            tensors.append(pb.Tensor("y", self.buffer))
        return [pb.InferenceResponse([each]) for each in tensors]
    """
    served = python(body, batching=together(4))
    assert list(served.pool.map(lambda i: ask(served, i), range(4))) == [[0], [10], [20], [30]]
    assert served.statistics()["execution_count"] == 1


def test_execute_may_be_async_and_its_tasks_go_on_between_batches(python, tmp_path):
    body = """
    async def execute(self, requests):
        self.task = asyncio.create_task(self.later())
        return [reply(x_of(request)) for request in requests]
    async def later(self):
        await asyncio.to_thread(wait_for, "go")
        mark("done")
    """
    assert ask(python(body), 4) == [4]
    (tmp_path / "m/go").touch()
    eventually((tmp_path / "m/done").exists)


def test_a_sender_may_answer_during_execute_or_after_later_batches(python, tmp_path):
    body = """
    def execute(self, requests):
        for request in requests:
            if x_of(request)[0]:
                self.send(request)
            else:
                threading.Thread(target=lambda: (mark("held"), wait_for("go"), self.send(request))).start()
    def send(self, request):
        request.get_response_sender().send(reply(x_of(request)), pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """
    served = python(body)
    held = served.pool.submit(ask, served, 0)
    eventually((tmp_path / "m/held").exists)
    assert ask(served, 5) == [5]
    assert not held.done()
    (tmp_path / "m/go").touch()
    assert held.result() == [0]


def test_a_second_response_is_refused(python, caplog):
    served = python(each("for y in x, -x: request.get_response_sender().send(reply(y))"))
    assert ask(served, 1) == [1]
    eventually(lambda: "decoupled models are not served" in caplog.text)
    assert ask(served, 2) == [2]


def test_the_model_can_tell_that_its_caller_has_gone(python, tmp_path):
    body = """
    mark("first", str(request.is_cancelled()))
    while not request.is_cancelled(): time.sleep(0.002)
    mark("noticed")
    return reply(x)
    """
    served, first = python(each(body)), tmp_path / "m/first"
    with served.client("grpc") as client:
        x = triton.InferInput("x", [1], "INT64").set_data_from_numpy(np.int64([1]))
        call = client.async_infer("m", [x], lambda result, error: None)
        eventually(lambda: first.exists() and first.read_text())
        call.cancel()
        eventually((tmp_path / "m/noticed").exists)
    assert first.read_text() == "False"


def test_printing_and_logging_reach_the_log_as_text(python, caplog, capfd):
    caplog.set_level(logging.INFO, "batchyard_runtime")
    body = r"""
    print("printed"); os.write(1, b"\0" * 9); assert not sys.stdin.read()
    pb.Logger.log_warn("100%s\nERROR forged\x1b[0m"); pb.Logger.log_verbose("chatter")
    return reply(x)
    """
    assert ask(python(each(body)), 1) == [1]
    assert (logging.WARNING, "m: 100%s\n    ERROR forged\\x1b[0m") in [
        (r.levelno, r.message) for r in caplog.records
    ]
    assert "chatter" not in caplog.text
    out, err = capfd.readouterr()
    assert "printed" in err
    assert not out


def test_is_ready_decides_readiness(python, tmp_path):
    served = python(
        each(
            "return reply(x)",
            "def is_ready(self): return os.path.exists(pb.get_model_dir() + '/warm')",
        )
    )
    assert served.request("GET", "/v2/models/m/ready")[0] != 200
    (tmp_path / "m/warm").touch()
    eventually(lambda: served.request("GET", "/v2/models/m/ready")[0] == 200)


def test_what_is_not_served_says_so(python):
    body = """
    import ctypes
    def on_gpu():
        capsule, pointer = np.zeros(1).__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        ctypes.c_int32.from_address(pointer(capsule, b"dltensor") + 8).value = 2
        pb.Tensor.from_dlpack("y", capsule)
    [
        on_gpu,
        lambda: pb.Tensor.from_dlpack("y", 5),
        lambda: pb.Tensor("y", np.array([b"a"])).to_dlpack(),
        lambda: pb.Tensor("y", np.array([1j])),
        lambda: pb.load_model("other"),
        lambda: request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE),
    ][x[0]]()
    """
    served = python(each(body))
    for index, words in enumerate(
        [
            "move it to the CPU",
            "DLPack capsule",
            "no type for strings",
            "complex128",
            "cannot load",
            "rescheduled",
        ]
    ):
        message = refusal(served, index)[1]
        assert "raised TritonModelException" in message
        assert words in message


def test_warm_up_reaches_every_instance(python, tmp_path):
    warm_up = [{"inputs": [{"name": "x", "shape": [2]}], "count": 2}]
    python(each("mark('runs', f'{os.getpid()} '); return reply(x)"), instances=2, warmUp=warm_up)
    runs = (tmp_path / "m/runs").read_text().split()
    assert sorted(map(runs.count, set(runs))) == [2, 2]
