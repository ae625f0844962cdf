"""Calls from a model's code to other models."""

import json

import pytest

from tests.python.support import ECHO, NUMBER, TEXT_OUT, ask, each, refusal, together, told, write
from tests.support import graphs, manifests
from tests.support.servers import eventually


def forward(name, options=""):
    return each(f"return call({name!r}, x, {options}).exec()")


@pytest.mark.parametrize(
    "body",
    [
        """
        async def execute(self, requests):
            return await asyncio.gather(*(call("negate", x_of(r)).async_exec() for r in requests))
        """,
        """
        def execute(self, requests):
            from concurrent.futures import ThreadPoolExecutor
            return list(ThreadPoolExecutor(8).map(lambda r: call("negate", x_of(r)).exec(), requests))
        """,
    ],
    ids=["async", "threads"],
)
def test_calls_share_a_batch_in_the_targets_queue(serve_folders, tmp_path, body):
    graph = graphs.unary("Neg", ["batch"], "INT64")
    target = manifests.write(tmp_path / "negate", graph, "negate", batching=together(8))
    served = serve_folders(write(tmp_path, body, calls=["negate"], batching=together(8)), target)
    assert list(served.pool.map(lambda x: ask(served, x), range(8))) == [[-x] for x in range(8)]
    counted = served.statistics("negate")
    assert (counted["inference_count"], counted["execution_count"]) == (8, 1)


@pytest.mark.parametrize("name", ["other", "The_Other"])
def test_a_call_passes_its_id_and_parameters_to_either_name(serve_folders, tmp_path, name):
    other = each("return tell([request.request_id(), json.loads(request.parameters())])")
    served = serve_folders(
        write(
            tmp_path,
            forward(name, "request_id='r', parameters=request.parameters()"),
            calls=["other"],
            **TEXT_OUT,
        ),
        write(tmp_path, other, "other", modelName="The_Other", **TEXT_OUT),
    )
    assert told(served, parameters={"k": 2}) == ["r", {"k": 2}]


def test_only_listed_models_may_be_called_unless_calls_are_open(serve_folders, tmp_path):
    folders = write(tmp_path, forward("other")), write(tmp_path, ECHO, "other")
    status, message = refusal(serve_folders(*folders), 1)
    assert status == "NOT_FOUND"
    assert 'may not call "other": list it in spec.calls' in message
    assert ask(serve_folders(*folders, open_calls=True), 1) == [1]


def test_a_failed_call_comes_back_in_its_response(serve_folders, tmp_path):
    body = """
    calls = call("other", x), call("other", x * 1.0), call("other", x, model_version=2)
    errors = [each.exec().error() for each in calls]
    return tell([pb.is_model_ready("other"), pb.is_model_ready("absent"), *([e.code().name, e.message()] for e in errors)])
    """
    other = each(
        "return pb.InferenceResponse(error=pb.TritonError('busy', pb.TritonError.UNAVAILABLE))"
    )
    served = serve_folders(
        write(tmp_path, each(body), calls=["other"], **TEXT_OUT), write(tmp_path, other, "other")
    )
    ready, absent, busy, wrong_type, wrong_version = told(served)
    assert (ready, absent, busy) == (True, False, ["UNAVAILABLE", 'model "other": busy'])
    assert wrong_type[0] == "INVALID_ARG"
    assert "FP64" in wrong_type[1]
    assert 'may not call "other" version 2' in wrong_version[1]
    assert wrong_version[1].endswith('which now has "other" version 1')


def test_a_call_to_an_idle_model_runs_whatever_its_timeout(serve_folders, tmp_path):
    body = each("return call(b'other', x, timeout=1).exec()")
    served = serve_folders(
        write(tmp_path, body, calls=["other"]), write(tmp_path, each("return reply(-x)"), "other")
    )
    assert ask(served, 3) == [-3]


def test_a_calls_timeout_covers_its_wait(serve_folders, tmp_path):
    served = serve_folders(
        write(tmp_path, forward("other", "timeout=1000"), calls=["other"]),
        write(tmp_path, ECHO, "other", batching=together(8)),
    )
    status, message = refusal(served, 1)
    assert status == "UNAVAILABLE"
    assert "timeout" in message


@pytest.mark.parametrize(
    ("target", "cycle"),
    [("m", "m -> m"), ("other", "other -> m -> other"), ("whole", "m -> whole -> m")],
)
def test_a_cycle_is_an_error_and_leaves_the_model_working(serve_folders, tmp_path, target, cycle):
    steps = [{"model": "m", "inputs": {"x": "x"}, "outputs": {"y": "y"}}]
    whole = manifests.manifest("whole", format="ensemble", source=None, steps=steps, **NUMBER)
    (tmp_path / "whole.yaml").write_text(json.dumps(whole))
    served = serve_folders(
        write(tmp_path, each(f"return call({target!r}, x).exec() if x[0] else reply(x)")),
        write(tmp_path, forward("m"), "other"),
        tmp_path / "whole.yaml",
        open_calls=True,
    )
    assert f"would wait for itself ({cycle})" in refusal(served, 1)[1]
    assert ask(served, 0, model="other") == [0]


def test_the_calls_of_a_dead_worker_never_run(serve_folders, tmp_path):
    body = """
    async def execute(self, requests):
        waiting = call("other", x_of(requests[0])).async_exec()
        wait_for("die")
        sys.exit(1)
    """
    served = serve_folders(
        write(tmp_path, body, calls=["other"]), write(tmp_path, ECHO, "other", batching=together(8))
    )
    queue, failing = (
        served.server.catalog.find("other", "").queue,
        served.pool.submit(refusal, served, 1),
    )
    eventually(lambda: queue.requests)
    (tmp_path / "m/die").touch()
    assert "exited with status 1" in failing.result()[1]
    assert not queue.requests
    assert served.metric("nv_inference_request_failure", model="other", reason="CANCELED") == 1


def test_a_request_taken_before_the_stop_may_still_call(serve_folders, tmp_path):
    body = each("mark('held'); wait_for('go'); return call('other', x).exec()")
    served = serve_folders(write(tmp_path, body), write(tmp_path, ECHO, "other"), open_calls=True)
    answer = served.pool.submit(ask, served, 1)
    eventually((tmp_path / "m/held").exists)
    served.server.catalog.stopping = True
    (tmp_path / "m/go").touch()
    assert answer.result() == [1]
