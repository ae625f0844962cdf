"""`batchyard serve` as a process: starting, failing to start, and stopping."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import threading
import time

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.cli.test_validate import EXAMPLES
from tests.support import graphs
from tests.support.manifests import write
from tests.support.servers import ANY_PORTS, COMMAND, Process, eventually

ONE = np.ones((1, 1), np.float32)


def is_ready(served):
    return served.request("GET", "/v2/health/ready")[0] == 200


def test_the_example_reads_a_seven_and_ctrl_c_skips_the_drain():
    with Process(EXAMPLES / "digits", "--drain-seconds=600") as served:
        served.read_until("ready")
        _, reply = served.post(
            (EXAMPLES / "digits/seven.json").read_bytes(), path="/v2/models/digits/infer"
        )
        assert reply["outputs"][0]["data"] == [7]
        served.process.send_signal(signal.SIGINT)
        assert served.process.wait(20) == 0


@pytest.mark.parametrize("port", ["http", "grpc", "metrics"])
def test_a_port_in_use_is_named(port):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        option = f"--{port}-port={taken.getsockname()[1]}"
        ran = subprocess.run(
            [*COMMAND, "serve", EXAMPLES / "digits", *ANY_PORTS, option],
            capture_output=True,
            text=True,
        )
    assert ran.returncode == 1
    assert f"choose another with --{port}-port" in ran.stderr
    assert "Traceback" not in ran.stderr


def test_f29_a_corrupt_model_is_never_ready_and_says_why(tmp_path):
    path = write(tmp_path, graphs.identity())
    (tmp_path / "model.onnx").write_bytes(b"\xff" * 99)
    with Process(path, "--termination-log", tmp_path / "why") as served:
        while served.process.poll() is None:
            with contextlib.suppress(OSError, http.client.HTTPException):
                assert not is_ready(served)
        assert served.process.returncode == 1
    assert "not a valid ONNX model" in (tmp_path / "why").read_text()


@pytest.fixture
def slow_to_load(tmp_path, web):
    """A server whose download waits for `.release`."""
    release = threading.Event()
    web.scripted = [lambda _: not release.wait(60)]
    with Process(write(web.folder, graphs.times(2), source={"uri": f"{web.url}/"})) as served:
        eventually(lambda: web.asked)
        served.release = release.set
        yield served
        release.set()


def test_f29_a_slow_load_is_live_and_not_ready(slow_to_load):
    for protocol in "http", "grpc":
        with slow_to_load.client(protocol) as client:
            assert client.is_server_live()
            assert not client.is_server_ready()
            assert not client.is_model_ready("m")
    assert slow_to_load.send([[1]])[0] == 503
    assert slow_to_load.pending == 0
    slow_to_load.release()
    eventually(lambda: is_ready(slow_to_load))
    assert slow_to_load.infer(ONE) == 2


def test_sigterm_does_not_wait_for_a_load(slow_to_load):
    slow_to_load.process.terminate()
    assert slow_to_load.process.wait(20) == 0


def test_f22_sigterm_fails_readiness_at_once_and_no_request(tmp_path):
    with Process(
        write(tmp_path, graphs.times(2), batching={"maxSize": 64, "maxDelay": "500ms"}),
        "--drain-seconds=4",
    ) as served:
        served.read_until("ready")
        calls = [served.pool.submit(served.infer, ONE, ("http", "grpc")[n % 2]) for n in range(5)]
        eventually(lambda: served.pending)
        served.process.terminate()
        served.read_until("draining")
        assert not is_ready(served)
        assert served.request("GET", "/v2/health/live")[0] == 200
        for n in range(10):
            calls.append(served.pool.submit(served.infer, ONE, ("http", "grpc")[n % 2]))
            time.sleep(0.1)
        assert [call.result() for call in calls] == [2] * 15
        assert served.process.wait(20) == 0


def test_f22_after_the_window_new_requests_are_unavailable_and_taken_ones_finish(tmp_path):
    path = write(tmp_path, graphs.times(2), batching={"maxSize": 64, "maxDelay": "3s"})
    with Process(path, "--drain-seconds=0") as served:
        served.read_until("ready")
        taken = [served.pool.submit(served.infer, ONE, protocol) for protocol in ("http", "grpc")]
        eventually(lambda: served.pending == 2)
        served.process.terminate()
        eventually(lambda: b"UNLOADING" in served.request("POST", "/v2/repository/index")[1])
        assert served.send([[1]])[0] == 503
        with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
            served.infer(ONE)
        assert [call.result() for call in taken] == [2, 2]
        assert served.process.wait(20) == 0


def test_a_run_that_never_ends_does_not_hold_up_the_exit(tmp_path):
    with Process(
        write(tmp_path, graphs.spinner()), "--drain-seconds=0", "--exit-timeout-secs=0.2"
    ) as served:
        served.read_until("ready")
        calls = [served.pool.submit(served.infer, np.array(2**60)) for _ in range(2)]
        eventually(lambda: served.pending == 1)
        served.process.terminate()
        assert served.process.wait(20) == 0
        assert all("UNAVAILABLE" in str(call.exception()) for call in calls)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_f19_a_cpuset_decides_the_threads():
    core = min(os.sched_getaffinity(0))
    with Process(EXAMPLES / "digits", preexec_fn=lambda: os.sched_setaffinity(0, [core])) as served:
        served.read_until("ready")
    assert "1 thread a run" in served.log
    assert "affinity" not in served.log
