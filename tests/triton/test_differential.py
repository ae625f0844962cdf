"""The same repository and calls on Triton and on batchyard.

Runs where BATCHYARD_TRITONSERVER names a tritonserver with the ONNX Runtime and Python backends.
"""

import os
import queue
import socket
import subprocess
from contextlib import ExitStack, suppress

import pytest
import tritonclient.grpc
import tritonclient.http

from tests.support.servers import Clients, eventually
from tests.support.triton import Repository
from tests.triton import zoo

PROGRAM = os.environ.get("BATCHYARD_TRITONSERVER")
pytestmark = pytest.mark.skipif(not PROGRAM, reason="BATCHYARD_TRITONSERVER is not set")
FLAGS = "--model-control-mode=explicit", "--load-model=*", "--exit-timeout-secs=1"


class Triton(Clients):
    def __init__(self, root, log):
        with ExitStack() as stack:
            held = {
                n: stack.enter_context(socket.create_server(("127.0.0.1", 0)))
                for n in ("http", "grpc")
            }
            self.ports = {name: each.getsockname()[1] for name, each in held.items()}
        flags = [f"--{name}-port={port}" for name, port in self.ports.items()]
        flags += ["--http-address=127.0.0.1", "--grpc-address=127.0.0.1", "--allow-metrics=false"]
        self.process = subprocess.Popen(
            [PROGRAM, f"--model-repo={root}", *FLAGS, *flags], stdout=log, stderr=log
        )

    def is_ready(self):
        assert self.process.poll() is None, "tritonserver exited: see triton.log"
        with suppress(OSError):
            return self.request("GET", "/v2/health/ready")[0] == 200


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    home = tmp_path_factory.mktemp("differential")
    zoo.build(root := home / "models")
    with (home / "triton.log").open("w") as log, Repository(root, *FLAGS) as ours:
        theirs = Triton(root, log)
        try:
            eventually(theirs.is_ready, 90)
            yield ours, theirs
        finally:
            theirs.process.terminate()
            theirs.process.wait()


def same(both, observe):
    ours, theirs = map(observe, both)
    assert ours == theirs
    return ours


def test_tensors_and_grpc_statuses(both):
    assert same(both, zoo.answers) == zoo.EXPECTED


def test_tensors_and_http_statuses(both):
    same(both, lambda served: zoo.answers(served, "http"))


def test_metadata_and_config(both):
    def described(served, name):
        config = served.get(f"/v2/models/{name}/config")
        # An older Triton's schema lacks it.
        config.get("ensemble_scheduling", {}).pop("max_inflight_requests", None)
        if config["backend"] == "onnxruntime":
            # The two documented differences.
            config["parameters"].pop("execution_provider", None)
            del config["instance_group"][0]["count"]
        return served.get(f"/v2/models/{name}"), config

    for name in both[0].index():
        same(both, lambda served, name=name: described(served, name))


@pytest.mark.parametrize("model", ["named", "pipeline", "double_it"])
def test_classes_and_labels(both, model):
    best = [tritonclient.grpc.InferRequestedOutput("y", class_count=2)]
    same(both, lambda served: served.infer(zoo.ROWS, model=model, outputs=best).tolist())


def test_an_idle_model_answers_whatever_the_timeout(both):
    same(both, lambda served: served.infer(zoo.ROWS[0], model="wrapped", timeout=1).tolist())


def test_ragged_requests_at_once(both):
    def call(served, length):
        return served.infer(zoo.ROWS[:1, :length], model="ragged").tolist()

    same(both, lambda served: list(served.pool.map(call, [served] * 16, [1, 2, 3, 4] * 4)))


def test_a_stream_goes_on_after_a_failure(both):
    def stream(served):
        replies, seen = queue.Queue(), []
        x = tritonclient.grpc.InferInput("x", [2, 4], "FP32").set_data_from_numpy(zoo.ROWS)
        with served.client("grpc") as client:
            client.start_stream(lambda result, error: replies.put(result))
            for model in "double_it", "nobody", "pipeline":
                client.async_stream_infer(model, [x], request_id=model)
                reply = replies.get(timeout=30)
                seen.append(reply and (reply.get_response().id, reply.as_numpy("y").tolist()))
        return seen

    assert [each is None for each in same(both, stream)] == [False, True, False]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_unloading_and_loading(both, protocol):
    def story(served):
        def look():
            def entries():
                index = served.post(b"", path="/v2/repository/index")[1]
                return sorted(
                    (e["name"], e["version"], e["state"], e.get("reason", "")) for e in index
                )

            # Triton answers an unload before it is over.
            eventually(lambda: all(entry[2] != "UNLOADING" for entry in entries()))
            ready = [client.is_server_ready(), *map(client.is_model_ready, ["whole", "mixed"])]
            calls = [
                lambda v=v: served.infer(zoo.ROWS[0], model="whole", model_version=v)
                for v in ("", "1")
            ]
            return entries(), ready, [zoo.plain(zoo.outcome(call)) for call in calls]

        with served.client(protocol) as client:
            client.unload_model("whole")
            client.unload_model("nobody")
            seen = look()
            for name in "mixed", "unbatched":
                client.load_model(name)
            return seen, look()

    same(both, story)


def test_loading_an_unknown_model_differs_as_documented(both):
    path = "/v2/repository/models/nobody/load"
    assert [served.request("POST", path)[0] for served in both] == [404, 500]
