"""Waiting: limits, timeouts, priorities, and callers who leave."""

import random
import threading
from functools import partial
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from batchyard_api import admission
from batchyard_runtime.scheduling.queue import Queue
from batchyard_runtime.scheduling.request import Call, Callbacks, Request
from tests.runtime.test_datatypes import message
from tests.runtime.test_http import connect, raw_request
from tests.support import graphs
from tests.support.manifests import manifest
from tests.support.servers import eventually

ONE = np.ones((1, 1), np.float32)


def test_f33_the_gauge_exists_from_the_start_and_follows_the_queue(serve):
    served = serve(graphs.times(2))
    assert served.pending == 0
    gate = served.hold(ONE)
    futures = served.line_up([partial(served.infer, ONE)] * 5)
    assert served.pending == 5
    gate.open()
    assert [future.result() for future in futures] == [2] * 5
    assert served.pending == 0


def test_f25_abandoned_requests_never_run(serve):
    served = serve(graphs.times(2, [1, 1]))
    gate = served.hold(ONE)
    request = message("FP32", [1, 1], fp32_contents=[7])
    hasty = [served.stub.ModelInfer.future(request, timeout=1) for _ in range(20)]
    connections = [connect(served) for _ in range(5)]
    for connection in connections:
        connection.sendall(raw_request(7))
    eventually(lambda: served.pending == 25)
    for connection in connections:
        connection.close()
    assert {call.code() for call in hasty} == {grpc.StatusCode.DEADLINE_EXCEEDED}
    eventually(lambda: served.pending == 0)

    (patient,) = served.line_up([partial(served.infer, 3 * ONE)])
    gate.open()
    assert patient.result() == 6
    assert [run["x"].item() for run in gate.batches] == [1, 3]
    assert served.metric("nv_inference_request_failure", reason="CANCELED") == 25


def test_f25_the_rest_of_an_abandoned_split_request_never_runs(serve):
    served = serve(graphs.times(2), batching={"maxSize": 1, "split": True})
    gate = served.hold()
    call = served.stub.ModelInfer.future(message("FP32", [50, 1], fp32_contents=[1] * 50))
    eventually(lambda: gate.batches)
    abandon, heard = served.model.scheduler.abandon, threading.Event()
    served.model.scheduler.abandon = lambda request: (abandon(request), heard.set())
    call.cancel()
    assert heard.wait(20)
    gate.open()
    eventually(lambda: served.metric("nv_inference_request_failure", reason="CANCELED") == 1)
    assert len(gate.batches) == 1


@pytest.mark.parametrize(("limit", "value"), [("maxRequests", 2), ("maxBytes", 8)])
def test_a_full_queue_refuses_at_once_and_then_recovers(serve, limit, value):
    served = serve(graphs.times(2), queue={limit: value})
    gate = served.hold(ONE)
    futures = served.line_up([partial(served.infer, ONE)] * 2)
    status, reply = served.send([[1]])
    assert status == 503
    assert f"queue.{limit}" in reply["error"]
    with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
        served.infer(ONE)
    gate.open()
    assert [future.result() for future in futures] == [2, 2]
    assert served.infer(ONE) == 2
    assert served.metric("nv_inference_request_failure", reason="REJECTED") == 2


def test_nothing_is_refused_while_an_instance_is_free(serve):
    served = serve(
        graphs.times(2), batching={"maxSize": 8, "maxDelay": "2s"}, queue={"maxRequests": 1}
    )
    (first,) = served.line_up([partial(served.infer, ONE)])
    assert served.infer(2 * ONE) == 4
    assert first.result() == 2


def test_a_request_that_can_never_fit_the_queue_is_too_large(serve):
    assert serve(graphs.times(2), queue={"maxBytes": 8}).send([[1]] * 3)[0] == 413


@pytest.mark.parametrize(
    ("queue", "parameters"), [({"timeout": "50ms"}, {}), ({}, {"timeout": 50_000})]
)
def test_a_request_times_out_while_the_instance_is_still_busy(serve, queue, parameters):
    served = serve(graphs.times(2), queue=queue)
    gate = served.hold(ONE)
    status, reply = served.send([[5]], parameters=parameters)
    assert status == 503
    assert "timeout of 0.05 s" in reply["error"]
    gate.open()
    assert gate.first.result() == 2
    assert len(gate.batches) == 1


def test_higher_priorities_run_first(serve):
    served = serve(graphs.times(2), batching={"maxSize": 1}, queue={"priorityLevels": 3})
    gate = served.hold(ONE)
    futures = served.line_up(partial(served.infer, ONE * p, priority=p) for p in (0, 2, 9, 1))
    gate.open()
    assert [future.result() for future in futures] == [0, 4, 18, 2]
    assert [run["x"].item() for run in gate.batches[1:]] == [1, 2, 0, 9]


def test_quick_runs_do_not_put_a_slow_one_on_the_event_loop(serve):
    served = serve(graphs.spinner())
    backend, threads = served.model.instances.runner.backend, set()
    run = backend.run
    backend.run = lambda *arguments: (threads.add(threading.current_thread()), run(*arguments))[1]
    for _ in range(50):
        assert served.infer(np.array(1)) == 1

    async def current():
        return threading.current_thread()

    assert served.on_loop(current()).result() not in threads


def test_the_default_priority_and_a_levels_own_limit(serve):
    queue = {
        "priorityLevels": 2,
        "defaultPriority": 1,
        "levels": [{"priority": 2, "maxRequests": 1}],
    }
    served = serve(graphs.times(2), batching={"maxSize": 1}, queue=queue)
    gate = served.hold(ONE)
    futures = served.line_up(partial(served.infer, ONE * p, priority=p) for p in (2, 0))
    with pytest.raises(InferenceServerException, match="1 requests of priority 2"):
        served.infer(ONE, priority=2)
    gate.open()
    assert [future.result() for future in futures] == [4, 0]
    assert [run["x"].item() for run in gate.batches[1:]] == [0, 2]


def test_a_demoted_request_waits_on_behind_the_others(serve):
    served = serve(graphs.times(2), batching={"maxSize": 1}, queue={"onTimeout": "Demote"})
    gate = served.hold(ONE)
    futures = served.line_up([partial(served.infer, 2 * ONE, timeout=1000)])
    eventually(lambda: [each.call.level for each in served.model.queue.waiting()] == [1.5])
    futures += served.line_up([partial(served.infer, 3 * ONE)])
    gate.open()
    assert [future.result() for future in futures] == [4, 6]
    assert [run["x"].item() for run in gate.batches[1:]] == [3, 2]


@pytest.mark.parametrize(("delay", "sizes"), [("0", [4, 2, 1]), ("50s", [4, 2])])
def test_a_batch_leaves_at_the_largest_preferred_size(serve, delay, sizes):
    served = serve(
        graphs.times(2), batching={"maxSize": 8, "maxDelay": delay, "preferredSizes": [2, 4]}
    )
    gate = served.hold(np.ones((2, 1), np.float32))
    futures = served.line_up([partial(served.infer, ONE)] * 7)
    gate.open()
    eventually(lambda: sum(future.done() for future in futures) == sum(sizes))
    assert [len(run["x"]) for run in gate.batches[1:]] == sizes
    served.pool.submit(served.infer, ONE * (delay != "0")).exception()


def test_with_preserve_order_an_early_answer_waits_for_the_one_before(serve):
    served = serve(graphs.times(2), batching={"maxSize": 1, "preserveOrder": True}, instances=2)
    gate = served.hold(ONE)
    served.model.instances.runner.backend = gate.behind
    second = served.pool.submit(served.infer, 2 * ONE)
    eventually(lambda: served.statistics()["execution_count"] == 1)
    with pytest.raises(TimeoutError):
        second.result(0.2)
    gate.open()
    assert (gate.first.result(), second.result()) == (2, 4)


@pytest.mark.parametrize("seed", range(5))
def test_the_next_batch_starts_with_the_oldest_request_of_the_best_level(seed):
    dice, waiting = random.Random(seed), []
    queue = Queue(admission.check(manifest(batching={"maxSize": 2})).model.spec)
    for now in range(2000):
        action = dice.random()
        if action < 0.55 or not waiting:
            level = dice.randint(1, 2)
            call = Call(SimpleNamespace(rows=1), (), f"{level} {dice.randrange(40)}", level)
            waiting.append(request := Request(call, [], 0, None))
            request.arrived = now
            queue.add(request)
        elif action < 0.8:
            assert queue.remove(waiting.pop(dice.randrange(len(waiting))))
        else:
            first = min(waiting, key=lambda each: (each.call.level, each.arrived))
            expected = [each for each in waiting if each.call.lane == first.call.lane][:2]
            assert queue.take(now, 99) == expected
            waiting = [each for each in waiting if each not in expected]
        assert queue.requests == len(waiting)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_timeout_limits_only_waiting(serve, protocol):
    served = serve(graphs.times(2), batching={"maxSize": 1})
    gate = served.hold(ONE)
    with pytest.raises(InferenceServerException, match="timeout"):
        served.infer(3 * ONE, protocol, timeout=1)
    gate.open()
    eventually(lambda: served.model.idle)
    assert served.infer(5 * ONE, protocol, timeout=1) == 10
    assert [run["x"].item() for run in gate.batches] == [1, 5]


def test_of_two_hasty_requests_for_one_free_instance_only_the_first_runs(serve):
    served, heard = serve(graphs.times(2), batching={"maxSize": 1}), []
    caller = Callbacks(lambda _: heard.append("ran"), lambda error: heard.append(error.reason))

    async def send_both():
        for _ in range(2):
            served.model.submit({"x": ONE}, (), caller, timeout_us=1)

    served.on_loop(send_both()).result()
    eventually(lambda: len(heard) == 2)
    assert sorted(heard) == ["REJECTED", "ran"]
