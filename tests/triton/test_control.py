"""Starting, loading, reloading and unloading, through unmodified clients."""

import shutil
import threading

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import graphs
from tests.support.servers import Process, eventually
from tests.support.triton import ONNX, PYTHON, Repository, add, chain, code, ports

EXPLICIT = "--model-control-mode=explicit"
TENSORS = ("max_batch_size: 8", ports("[1]"))
X = np.float32([[1]])


@pytest.fixture
def root(tmp_path):
    add(tmp_path, "m", ONNX, *TENSORS, "dynamic_batching {}", model=graphs.times(2))
    add(tmp_path, "twice", *TENSORS, chain("m", "m"))
    add(tmp_path, "outer", *TENSORS, chain("twice"))
    return tmp_path


def states(served):
    return {name: entry.get("state") for name, entry in served.index().items()}


def test_loading_on_request_is_off_by_default(root):
    with Repository(root) as served:
        status, reply = served.post(b"", path="/v2/repository/models/m/unload")
        assert (status, served.infer(X).item()) == (503, 2)
        assert "--model-control-mode=explicit" in reply["error"]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_ensembles_load_their_members_and_leave_with_them(root, protocol):
    with Repository(root, EXPLICIT) as served, served.client(protocol) as client:
        assert states(served) == {"m": None, "outer": None, "twice": None}
        client.load_model("outer")
        assert served.infer(X, model="outer").item() == 4
        client.unload_model("twice")
        assert states(served) == {"m": "READY", "outer": "UNAVAILABLE", "twice": "UNAVAILABLE"}
        assert served.index()["twice"]["reason"] == "unloaded"
        assert client.is_server_ready()
        assert not client.is_model_ready("twice")
        client.load_model("m")
        client.load_model("outer")
        client.unload_model("outer", unload_dependents=True)
        assert states(served) == {"m": "READY", "outer": "UNAVAILABLE", "twice": "UNAVAILABLE"}
        with pytest.raises(InferenceServerException, match=r'did you mean "twice"'):
            client.load_model("twise")
        with pytest.raises(InferenceServerException, match="only config"):
            client.load_model("m", config="{}", files={"file:1/model.onnx": b""})


def test_a_reload_fails_no_request_and_never_mixes_old_with_new(root):
    seen, done = set(), threading.Event()

    def call(served, protocol):
        while not done.is_set():
            seen.add(served.infer(X, protocol, model="outer").item())

    with (
        Repository(root, EXPLICIT, "--load-model=outer") as served,
        served.client("grpc") as client,
    ):
        callers = [served.pool.submit(call, served, each) for each in ("http", "grpc") * 2]
        try:
            for factor in 3, 5, 7:
                add(root, "m", model=graphs.times(factor))
                client.load_model("m")
                assert served.infer(X, model="outer").item() == factor**2
                eventually(lambda factor=factor: factor**2 in seen)
        finally:
            done.set()
        for each in callers:
            each.result()
    assert seen <= {4, 9, 25, 49}


def test_a_failed_reload_changes_nothing(root):
    with Repository(root, EXPLICIT, "--load-model=*") as served:
        add(root, "m", ONNX, "max_batch_size: 8", ports("[2]"), model=graphs.times(3, ["batch", 2]))
        status, reply = served.post(b"", path="/v2/repository/models/m/load")
        assert status == 400
        assert "twice/config.pbtxt:" in reply["error"]
        assert set(states(served).values()) == {"READY"}
        assert served.infer(X, model="outer").item() == 4


def test_a_load_may_bring_its_own_config(root):
    with Repository(root, EXPLICIT) as served, served.client("grpc") as client:
        client.load_model(
            "m", config='{"max_batch_size": 3, "parameters": {"k": {"string_value": "v"}}}'
        )
        config = served.get("/v2/models/m/config")
        assert (config["max_batch_size"], config["parameters"]["k"]) == (3, {"string_value": "v"})
        client.load_model("m")
        assert served.get("/v2/models/m/config")["max_batch_size"] == 8


def test_unload_drains_and_then_finalizes(tmp_path):
    began, go, ended = (tmp_path / name for name in ("began", "go", "ended"))
    body = f"open({str(began)!r}, 'w')\nwhile not pathlib.Path({str(go)!r}).exists(): time.sleep(0.01)\ny = x"
    add(
        tmp_path,
        "m",
        PYTHON,
        *TENSORS,
        model=code(body, f"def finalize(self): open({str(ended)!r}, 'w')"),
    )
    with Repository(tmp_path, EXPLICIT, "--load-model", "m") as served:
        calls = [served.pool.submit(served.infer, X + n) for n in range(2)]
        eventually(lambda: began.exists() and served.pending == 1)
        unload = served.pool.submit(served.request, "POST", "/v2/repository/models/m/unload")
        eventually(lambda: states(served) == {"m": "UNLOADING"})
        assert served.send([[1.0]])[0] == 404
        go.touch()
        assert [each.result().item() for each in calls] == [1, 2]
        assert unload.result()[0] == 200
        assert ended.exists()


@pytest.mark.parametrize(("line", "status"), [("instace_group {}", 1), ("sequence_batching {}", 3)])
def test_one_bad_model_stops_the_start(root, line, status):
    add(root, "bad", ONNX, *TENSORS, line, model=graphs.times(2))
    with Process("--model-repository", root) as served:
        served.read_until("bad/config.pbtxt:5")
        assert served.process.wait() == status


@pytest.mark.parametrize(("strict", "status"), [("true", 400), ("false", 200)])
def test_the_others_can_be_served_and_the_index_says_why(root, strict, status):
    add(root, "bad", PYTHON, *TENSORS, model=code("y = x", "def initialize(self, _): 1 / 0"))
    add(root, "user", *TENSORS, chain("bad"))
    flags = "--exit-on-error=false", "--strict-readiness", strict
    with Repository(root, *flags, until="INFO started") as served:
        assert served.request("GET", "/v2/health/ready")[0] == status
        assert served.infer(X, model="outer").item() == 4
        index = served.index()
        assert "ZeroDivisionError" in index["bad"]["reason"]
        assert (
            'user/config.pbtxt:6: ensemble_scheduling.step[0].model_name: found "bad"'
            in index["user"]["reason"]
        )


def test_polling_follows_the_folder(root):
    with Repository(root, "--model-control-mode=poll", "--repository-poll-secs=0.05") as served:
        add(root, "m", model=graphs.times(3), version=2)
        eventually(lambda: served.infer(X, model="outer").item() == 9)
        assert served.get("/v2/models/m")["versions"] == ["2"]
        shutil.rmtree(root / "outer")
        eventually(lambda: "outer" not in served.index())
        assert served.request("GET", "/v2/health/ready")[0] == 200
