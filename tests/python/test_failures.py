"""A model that fails, lies, crashes or hangs harms only the requests that it must."""

import os
import signal
import sys

import pytest

from tests.python.support import ECHO, ask, each, is_running, refusal, together, write
from tests.support.manifests import tensor
from tests.support.servers import Process, eventually

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_an_error_response_fails_only_its_own_request(python):
    body = """
    if x[0] > 9:
        return pb.InferenceResponse(error=pb.TritonError("no such row", pb.TritonError.INVALID_ARG))
    return reply(x * 10)
    """
    served = python(each(body), batching=together(3))
    one, bad, two = (
        served.pool.submit(f, served, x) for f, x in [(ask, 1), (refusal, 999), (ask, 2)]
    )
    assert (one.result(), bad.result(), two.result()) == (
        [10],
        ("INVALID_ARGUMENT", "no such row"),
        [20],
    )
    counted = served.statistics()
    assert [counted["inference_stats"][kind]["count"] for kind in ("success", "fail")] == [2, 1]
    assert counted["execution_count"] == 1
    assert ask(served, 3, 4, 5) == [30, 40, 50]


def test_each_error_code_has_tritons_status(python):
    statuses = {
        "UNKNOWN": ("UNKNOWN", 400),
        "INTERNAL": ("INTERNAL", 500),
        "NOT_FOUND": ("NOT_FOUND", 404),
        "INVALID_ARG": ("INVALID_ARGUMENT", 400),
        "UNAVAILABLE": ("UNAVAILABLE", 503),
        "UNSUPPORTED": ("UNIMPLEMENTED", 501),
        "ALREADY_EXISTS": ("ALREADY_EXISTS", 400),
        "CANCELLED": ("CANCELLED", 400),
    }
    served = python(
        each(
            f"return pb.InferenceResponse([], pb.TritonError('no', getattr(pb.TritonError, {list(statuses)}[x[0]])))"
        )
    )
    for index, (grpc, http) in enumerate(statuses.values()):
        assert refusal(served, index) == (grpc, "no")
        assert served.send([index], datatype="INT64") == (http, {"error": "no"})


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        ("reply(np.int64([[257]]))", 'INT64 for output "y", which is declared UINT8'),
        ("reply(np.uint8([[1, 2]]))", 'shape [1,2] for output "y", which is declared [batch,1]'),
        ("reply(np.uint8([[1], [2]]))", "1 row expected, 2 found"),
        ("pb.InferenceResponse([pb.Tensor('z', x)])", 'no output "y", only ["z"]'),
        ("reply(np.uint8([1]))", "rank 2 expected, 1 found. Return [1,1], or correct"),
        ("pb.InferenceResponse([pb.Tensor('y', x)] * 2)", 'two tensors named "y"'),
        ("x", "type ndarray instead of an InferenceResponse"),
        ("None", "gave no response"),
    ],
)
def test_a_broken_promise_fails_only_its_own_request(python, returned, words):
    body = each(f"return {returned} if x[0] else reply(np.uint8([[7]]))")
    served = python(body, outputs=[tensor("y", "UINT8", ["batch", 1])], batching=together(2))
    good = served.pool.submit(ask, served, 0)
    status, message = refusal(served, 1)
    assert status == "INTERNAL"
    assert message.startswith('model "m"')
    assert words in message
    assert good.result() == [[7]]


def test_an_error_given_as_bytes_reaches_the_caller_as_text(python):
    served = python(
        each("return pb.InferenceResponse([], pb.TritonError('é'.encode() + b'\\xff'))")
    )
    assert refusal(served, 0) == ("INTERNAL", "é\\xff")


def test_rows_are_checked_for_each_request_though_their_sum_is_right(python):
    served = python(each("return reply(np.int64([0] * (3 - len(x))))"), batching=together(3))
    first, second = (
        served.pool.submit(refusal, served, 1),
        served.pool.submit(refusal, served, 1, 2),
    )
    assert "1 row expected, 2 found" in first.result()[1]
    assert "2 rows expected, 1 found" in second.result()[1]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return [reply(x_of(requests[0]))]", "a list of 1 from execute for a batch of 2"),
        ("return reply(x_of(requests[0]))", "not a list of responses"),
        ("pass", "gave no response"),
        ("raise KeyError('k' * 50_000)", "raised KeyError: 'kkk"),
        ("raise ValueError('\\ud800')", "raised ValueError: \\ud800"),
    ],
)
def test_a_failed_batch_fails_whole_and_is_not_run_again(python, tmp_path, body, words):
    served = python(
        f"def execute(self, requests):\n mark('runs', '.'); {body}", batching=together(2)
    )
    for status, message in served.pool.map(lambda x: refusal(served, x), [1, 2]):
        assert status == "INTERNAL"
        assert words in message
    assert (tmp_path / "m/runs").read_text() == "."


def test_the_caller_gets_the_exception_and_the_log_its_traceback(python, caplog):
    served = python(each("return reply(x * (6 // int(x[0])))"))
    assert refusal(served, 0)[1].startswith('model "m" raised ZeroDivisionError: ')
    assert "model.py" not in refusal(served, 0)[1]
    assert 'model.py", line' in caplog.text
    assert ask(served, 2) == [6]


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("os._exit(3)", "exited with status 3"),
        ("sys.exit(4)", "exited with status 4"),
        ("os.kill(os.getpid(), 9)", "signal 9"),
        ("time.sleep(600) if os.fork() == 0 else os._exit(5)", "exited with status 5"),
    ],
)
def test_a_crashed_worker_is_replaced_while_requests_wait(serve_folders, tmp_path, ending, words):
    body = each(
        f"if x[0] == -1: {ending}\nreturn reply(x)", "def initialize(self, args): wait_for('go')"
    )
    home = write(tmp_path, body)
    (home / "go").touch()
    served = serve_folders(home, write(tmp_path, ECHO, "other"))
    (home / "go").unlink()
    status, message = refusal(served, -1)
    assert status == "INTERNAL"
    assert words in message
    waiting = served.pool.submit(ask, served, 3)
    eventually(lambda: served.model.queue.requests)
    assert served.request("GET", "/v2/models/m/ready")[0] != 200
    assert ask(served, 5, model="other") == [5]
    (home / "go").touch()
    assert waiting.result() == [3]
    assert served.request("GET", "/v2/models/m/ready")[0] == 200


def test_a_crash_spares_the_other_instances_request(python, tmp_path):
    served = python(
        each("if x[0]: os._exit(1)\nmark('held'); wait_for('go'); return reply(x)"), instances=2
    )
    held = served.pool.submit(ask, served, 0)
    eventually((tmp_path / "m/held").exists)
    assert "exited" in refusal(served, 1)[1]
    assert served.request("GET", "/v2/models/m/ready")[0] == 200
    (tmp_path / "m/go").touch()
    assert held.result() == [0]


@on_linux
def test_a_hung_worker_is_killed_with_its_children_and_replaced(python, tmp_path):
    body = """
    if x[0]:
        import subprocess
        mark("pids", f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
        while True: pass
    return reply(x)
    """
    served = python(each(body), python={"timeout": "2s"})
    assert "took longer than 2s (python.timeout)" in refusal(served, 1)[1]
    assert ask(served, 0) == [0]
    eventually(lambda: not any(map(is_running, (tmp_path / "m/pids").read_text().split())))


def test_a_replacement_that_fails_is_tried_again_ever_more_slowly(python, tmp_path, caplog):
    initialize = (
        "def initialize(self, args): assert not os.path.exists(pb.get_model_dir() + '/broken')"
    )
    served = python(each("return reply(np.int64([os.getpid()]))", initialize))
    (tmp_path / "m/broken").touch()
    os.kill(first := ask(served, 0)[0], signal.SIGKILL)
    eventually(lambda: "next try in 0.2 s" in caplog.text)
    assert "next try in 0.1 s" in caplog.text
    (tmp_path / "m/broken").unlink()
    assert ask(served, 0) != [first]


@on_linux
@pytest.mark.parametrize("finalize", ["pass", "time.sleep(600)"])
def test_ctrl_c_runs_finalize_within_a_bound(tmp_path, finalize):
    more = f"def finalize(self): mark('finalized', f'{{os.getpid()}} '); {finalize}"
    with Process(
        write(tmp_path, each("return reply(x)", more), instances=2), start_new_session=True
    ) as served:
        served.read_until(" ready")
        os.killpg(served.process.pid, signal.SIGINT)
        assert served.process.wait(60) == 0
    pids = (tmp_path / "m/finalized").read_text().split()
    assert len(set(pids)) == 2
    assert not any(map(is_running, pids))


@on_linux
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_worker_stuck_in_native_code_ends_with_the_server(tmp_path, ending):
    more = "def initialize(self, args): import ctypes; mark('pid', str(os.getpid())); ctypes.PyDLL(None).sleep(600)"
    with Process(write(tmp_path, each("return reply(x)", more))) as served:
        file = tmp_path / "m/pid"
        eventually(lambda: file.exists() and file.read_text())
        served.process.send_signal(ending)
        eventually(lambda: not is_running(file.read_text()))
