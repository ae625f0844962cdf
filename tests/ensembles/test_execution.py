import gc
import time
import weakref
from collections import deque
from functools import partial

import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from batchyard_runtime.scheduling.request import Callbacks
from batchyard_runtime.server import StartError
from tests.ensembles.support import COLUMN, chain, ensemble, step
from tests.runtime.test_datatypes import message
from tests.support import graphs
from tests.support.graphs import graph, node, times
from tests.support.manifests import tensor
from tests.support.servers import eventually

ONE = np.ones((1, 1), np.float32)
X, K, Y = (tensor(name, shape=COLUMN) for name in "xky")
ADD = graph([node("Add", "x k", "y")], [X, K], [Y])
TOGETHER = {"batching": {"maxSize": 8, "maxDelay": "50s"}}


def wanted(*names):
    return [tritonclient.grpc.InferRequestedOutput(name) for name in names]


def eight_at_once(served):
    return [y.item() for y in served.pool.map(served.infer, [ONE * n for n in range(8)])]


def test_a_batch_stays_whole_from_step_to_step(serve_all):
    served = serve_all(ensemble(chain("a", "b"), **TOGETHER), a=times(2), b=times(3))
    assert eight_at_once(served) == [6 * n for n in range(8)]
    assert [served.counts(name) for name in "mab"] == [(8, 8, 1)] * 3


def test_it_comes_together_again_after_a_step_that_runs_each_caller_alone(serve_all):
    alone = times(2), {"batching": {"maxSize": 8, "merge": False}}
    served = serve_all(ensemble(chain("a", "b"), **TOGETHER), a=alone, b=times(3))
    assert eight_at_once(served) == [6 * n for n in range(8)]
    assert (served.counts("a"), served.counts("b")) == ((8, 8, 8), (8, 8, 1))


def test_a_member_batches_across_ensembles_and_direct_callers(serve_all):
    member = times(2), {"batching": {"maxSize": 3, "maxDelay": "50s"}}
    both = [ensemble(chain("a"), name, batching={"maxSize": 3}) for name in "mn"]
    served = serve_all(*both, a=member)
    calls = [served.pool.submit(served.infer, ONE * n, model=name) for n, name in enumerate("mna")]
    assert [call.result() for call in calls] == [0, 2, 4]
    assert served.counts("a") == (3, 3, 1)


FORK = [
    step("a", "x", "left"),
    step("b", "x", "right"),
    step("sum", {"x": "left", "k": "right"}, "y"),
]


def test_branches_run_at_the_same_time(serve_all):
    served = serve_all(ensemble(FORK), a=times(2), b=times(3), sum=ADD)
    gates = [served.hold_member(name) for name in "ab"]
    call = served.pool.submit(served.infer, ONE)
    eventually(lambda: all(gate.batches for gate in gates))
    for gate in gates:
        gate.open()
    assert call.result() == 5


def test_steps_whose_outputs_are_not_asked_for_are_skipped(serve_all):
    outputs = [Y, tensor("left", shape=COLUMN), X]
    served = serve_all(ensemble(FORK, outputs=outputs), a=times(2), b=times(3), sum=ADD)
    result = served.result("grpc", {"x": ONE}, outputs=wanted("x", "left"))
    assert (result.as_numpy("x"), result.as_numpy("left")) == (1, 2)
    assert [served.counts(name)[0] for name in ("a", "b", "sum")] == [1, 0, 0]


def test_ensembles_nest_and_pin_versions(serve_all):
    steps = [step("inner", "x", "t"), step("a", "t", "y", version="latest")]
    inner = ensemble([step("old", "x", "y", version=2)], "inner")
    versions = {
        name: (times(n), {"modelName": "net", "version": n}) for name, n in [("old", 2), ("a", 5)]
    }
    served = serve_all(ensemble(steps), inner, **versions)
    assert served.infer(ONE) == 10
    described = served.get("/v2/models/m/config")["ensemble_scheduling"]["step"]
    assert [(each["model_name"], each["model_version"]) for each in described] == [
        ("inner", 1),
        ("net", -1),
    ]


def test_a_missing_member_stops_the_start(serve_all):
    with pytest.raises(StartError, match=r'steps\[1\].model: found "gone", which is not there'):
        serve_all(ensemble(chain("a", "gone")), a=times(2))


HINTED = {
    "inputs": [X, tensor("hint", shape=COLUMN, optional=True)],
    "outputs": [Y, tensor("doubled", shape=COLUMN)],
    "steps": [step("h", "hint", "doubled"), step("sum", {"x": "x", "k": "doubled"}, "y")],
}


def test_f09_a_branch_without_its_optional_input_is_skipped(serve_all):
    add = graph([node("Add", "x k", "y")], [X, K], [Y], k=np.float32([[0]]))
    served = serve_all(
        ensemble(**HINTED), h=times(2), sum=(add, {"inputs": [X, {**K, "optional": True}]})
    )
    assert served.infer(ONE, outputs=wanted("y")) == 1
    assert served.counts("h")[0] == 0
    assert served.result("http", {"x": ONE, "hint": 5 * ONE}).as_numpy("y") == 11
    with pytest.raises(
        InferenceServerException, match=r'INVALID_ARGUMENT.*"doubled".*without the input hint'
    ):
        served.infer(ONE)


def test_f08_only_the_guilty_caller_fails_and_is_told_the_step(serve_all):
    tensors = {"inputs": graphs.lookup().inputs, "outputs": graphs.lookup().outputs}
    three = ensemble(chain("table", "a"), **tensors, batching={"maxSize": 3, "maxDelay": "50s"})
    served = serve_all(three, table=graphs.lookup(), a=times(2, ["batch", 1, 2]))
    replies = list(served.pool.map(lambda n: served.send([[n]], datatype="INT64"), [1, 999, 2]))
    assert [reply["outputs"][0]["data"] for _, reply in replies[::2]] == [[20, 22], [40, 42]]
    assert replies[1][0] == 400
    assert replies[1][1]["error"].startswith(
        'ensemble "m", steps[0] ("table"): the model cannot compute'
    )
    for name in "m", "table":
        counted = served.statistics(name)["inference_stats"]
        assert (counted["success"]["count"], counted["fail"]["count"]) == (2, 1)


def counting():
    """n becomes the rows 0 to n - 1."""
    nodes = [node("Range", "zero x one", "flat"), node("Unsqueeze", "flat axes", "y")]
    x, y = tensor("x", shape=[]), tensor("y", shape=[-1, 1])
    return graph(nodes, [x], [y], zero=np.float32(0), one=np.float32(1), axes=[1])


MANY = ensemble(
    chain("rows", "a"), inputs=counting().inputs, outputs=counting().outputs, batching=None
)


def test_f07_one_request_may_become_more_rows_than_a_member_takes_only_with_split(serve_all):
    served = serve_all(MANY, rows=counting(), a=(times(2), {"batching": {"maxSize": 4}}))
    assert served.send(3)[1]["outputs"][0]["data"] == [0, 2, 4]
    status, reply = served.send(10)
    assert status == 400
    assert (
        'steps[1] ("a"): the request has 10 rows, but the model takes at most 4' in reply["error"]
    )


@pytest.mark.parametrize("rows", [0, 10])
def test_f07_with_split_any_number_of_rows_works_even_none(serve_all, rows):
    served = serve_all(
        MANY, rows=counting(), a=(times(2), {"batching": {"maxSize": 4, "split": True}})
    )
    assert served.infer(np.array(rows, np.float32)).tolist() == [[2 * n] for n in range(rows)]
    assert served.counts("a") == ((1, 10, 3) if rows else (0, 0, 0))


def test_an_output_that_breaks_the_ensembles_own_spec_is_an_error(serve_all):
    twice = graph([node("Concat", "x x", "y", axis=0)], [X], [tensor("y", shape=[-1, 1])])
    served = serve_all(
        ensemble(chain("a"), **TOGETHER), a=(twice, {"batching": {"maxSize": 8, "merge": False}})
    )
    for status, reply in served.pool.map(served.send, [[[n]] for n in range(8)]):
        assert status == 500
        assert "1 row expected, 2 found" in reply["error"]


def test_the_batch_axis_is_dropped_and_gained_as_in_triton(serve_all):
    served = serve_all(
        ensemble(chain("a", "b"), adaptBatchAxis=True, **TOGETHER), a=times(2, [1]), b=times(3)
    )
    assert eight_at_once(served) == [6 * n for n in range(8)]


@pytest.mark.parametrize("member_shape", [COLUMN, ["batch"]])
def test_an_ensembles_model_shape_serves_the_members_that_want_it(serve_all, member_shape):
    def flat(shape):
        return {
            side: [tensor(name, shape=shape, modelShape=["batch"])]
            for side, name in [("inputs", "x"), ("outputs", "y")]
        }

    served = serve_all(
        ensemble(chain("a"), **flat(COLUMN), **TOGETHER),
        a=(times(2, ["batch"]), flat(member_shape)),
    )
    assert [y.tolist() for y in served.pool.map(served.infer, [ONE] * 8)] == [[[2]]] * 8


def test_a_callers_timeout_and_priority_reach_the_members(serve_all):
    member = times(2), {"batching": {"maxSize": 8, "merge": False}, "queue": {"priorityLevels": 2}}
    served = serve_all(ensemble(chain("a")), a=member)
    gate = served.hold_member("a")
    calls = [served.pool.submit(served.infer, ONE)]
    eventually(lambda: gate.batches)
    status, reply = served.send([[9]], parameters={"timeout": 50_000})
    assert status == 503
    assert 'steps[0] ("a"): the request reached its timeout of 0.05 s' in reply["error"]
    served.model = served["a"]
    calls += served.line_up(partial(served.infer, ONE * n, priority=p) for n, p in [(2, 2), (3, 1)])
    gate.open()
    assert [call.result() for call in calls] == [2, 4, 6]
    assert [run["x"].item() for run in gate.batches] == [1, 3, 2]


def test_f25_no_further_step_runs_for_a_caller_who_left(serve_all):
    served = serve_all(ensemble(chain("a", "b")), a=times(2), b=times(3))
    gate = served.hold_member("a")
    running = served.stub.ModelInfer.future(message("FP32", [1, 1], fp32_contents=[1]))
    eventually(lambda: gate.batches)
    waiting = served.stub.ModelInfer.future(message("FP32", [1, 1], fp32_contents=[2]))
    eventually(lambda: served["a"].queue.requests)
    running.cancel(), waiting.cancel()
    eventually(
        lambda: served.metric("nv_inference_request_failure", model="m", reason="CANCELED") == 2
    )
    gate.open()
    assert served.infer(5 * ONE) == 30
    assert [run["x"].item() for run in gate.batches] == [1, 5]
    assert served.counts("b")[0] == 1


def test_f22_a_request_halfway_through_is_answered_before_the_server_stops(serve_all):
    served = serve_all(ensemble(chain("a", "b")), a=times(2), b=times(3))
    gate = served.hold_member("a")
    call = served.pool.submit(served.infer, ONE)
    eventually(lambda: gate.batches)
    stopping = served.on_loop(served.server.stop())
    eventually(lambda: served.server.catalog.stopping)
    gate.open()
    assert call.result() == 6
    stopping.result()


@pytest.mark.parametrize(
    ("limit", "most"), [({"instances": 4}, 4), ({"queue": {"maxBytes": "64Mi"}}, 8), ({}, 32)]
)
def test_f10_excess_requests_wait_at_the_entrance_while_small(serve_all, limit, most):
    x, big, y = tensor("x", shape=[256]), tensor("y", shape=[2**21]), tensor("y", shape=[])
    grow = graph([node("Tile", "x times", "y")], [x], [big], times=[2**13])
    shrink = graph([node("ReduceMax", "x", "y", keepdims=0)], [{**big, "name": "x"}], [y])
    served = serve_all(
        ensemble(chain("grow", "slow"), inputs=[x], outputs=[y], batching=None, **limit),
        grow=grow,
        slow=shrink,
    )
    gate = served.hold_member("slow")
    calls = [
        served.stub.ModelInfer.future(message("FP32", [256], fp32_contents=[n] * 256))
        for n in range(200)
    ]
    eventually(lambda: served["m"].queue.requests + served.counts("grow")[0] == 200)
    assert most // 2 <= served.counts("grow")[0] <= most
    gate.batches = deque(maxlen=0)
    gate.open()
    assert [call.result().outputs[0].contents.fp32_contents[0] for call in calls] == list(
        range(200)
    )


def test_an_output_keeps_its_members_labels(serve_all, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/labels.txt").write_text("cat\n")
    served = serve_all(
        ensemble(chain("a")), a=(times(2), {"outputs": [{**Y, "labels": "labels.txt"}]})
    )
    best = tritonclient.grpc.InferRequestedOutput("y", class_count=1)
    assert served.infer(ONE, outputs=[best]).tolist() == [[b"2.000000:0:cat"]]


def test_a_timeout_covers_waiting_and_not_earlier_steps_running(serve_all):
    served = serve_all(ensemble(chain("a", "b")), a=times(2), b=times(3))
    gate = served.hold_member("a")
    call = served.pool.submit(served.infer, ONE, timeout=200_000)
    eventually(lambda: gate.batches)
    time.sleep(0.3)
    gate.open()
    assert call.result() == 6


def test_f09_holds_when_the_optional_branch_is_in_a_nested_ensemble(serve_all):
    add = graph([node("Add", "x k", "y")], [X, K], [Y], k=np.float32([[0]]))
    inner = step("inner", {"x": "x", "hint": "hint"}, {"y": "t", "doubled": "d"})
    outer = ensemble([inner, step("sum", {"x": "t", "k": "d"}, "y")], inputs=HINTED["inputs"])
    served = serve_all(
        outer,
        ensemble(name="inner", **HINTED),
        h=times(2),
        sum=(add, {"inputs": [X, {**K, "optional": True}]}),
    )
    assert served.infer(ONE) == 1
    assert served.result("http", {"x": ONE, "hint": 5 * ONE}).as_numpy("y") == 21


def test_no_rows_fit_whatever_follows_a_member_with_a_free_axis(serve_all):
    free = times(2), {"outputs": [tensor("y", shape=["batch", -1])]}
    for_callers, for_a_step = (
        MANY,
        {**MANY["spec"], "batching": None, "steps": chain("rows", "a", "b")},
    )
    served = serve_all(
        for_callers, ensemble(name="n", **for_a_step), rows=counting(), a=free, b=times(3)
    )
    for name in "mn":
        assert served.infer(np.array(0, np.float32), model=name).shape == (0, 1)


def test_f25_rows_of_a_caller_who_left_are_taken_out_of_a_waiting_batch(serve_all):
    served = serve_all(ensemble(chain("a"), batching={"maxSize": 3, "maxDelay": "50s"}), a=times(2))
    gate = served.hold_member("a")
    served.pool.submit(served.infer, ONE, model="a")
    eventually(lambda: gate.batches)
    calls = [
        served.stub.ModelInfer.future(message("FP32", [1, 1], fp32_contents=[n])) for n in (5, 6, 7)
    ]
    eventually(lambda: served["a"].queue.callers == 3)
    calls[1].cancel()
    eventually(lambda: served["a"].queue.callers == 2)
    gate.open()
    assert [call.result().outputs[0].contents.fp32_contents for call in calls[::2]] == [[10], [14]]
    assert sorted(gate.batches[1]["x"].ravel()) == [5, 7]


def test_an_ensemble_does_not_overfill_its_own_members_queue(serve_all):
    steps = [{**each, "model": "a"} if each["model"] == "b" else each for each in FORK]
    member = times(2), {"batching": {"maxSize": 8, "merge": False}, "queue": {"maxRequests": 4}}
    served = serve_all(ensemble(steps), a=member, sum=ADD)
    gate = served.hold_member("a")
    calls = [served.pool.submit(served.infer, ONE * n) for n in range(10)]
    eventually(lambda: served["m"].queue.requests == 8)
    gate.open()
    assert [call.result() for call in calls] == [4 * n for n in range(10)]


def test_f10_small_requests_do_not_make_it_forget_a_large_one(serve_all):
    spec = {**MANY["spec"], "batching": None, "queue": {"maxBytes": "16Mi"}}
    any_rows = times(2, [-1, 1])
    served = serve_all(ensemble(**spec), rows=counting(), a=any_rows)
    for rows in [2**19, *[1] * 100]:
        served.infer(np.array(rows, np.float32))
    gate = served.hold_member("a")
    calls = [served.pool.submit(served.infer, np.array(2**19, np.float32)) for _ in range(20)]
    eventually(lambda: served["m"].queue.requests + served.counts("rows")[0] == 121)
    assert served["m"].queue.requests >= 15
    gate.open()
    assert {len(call.result()) for call in calls} == {2**19}


@pytest.mark.parametrize("name", ["a", "m"])
def test_tensors_are_freed_without_the_garbage_collector(serve_all, name):
    split = {"batching": {"maxSize": 2, "split": True}}
    served, heard = serve_all(ensemble(chain("a"), **split), a=(times(2), split)), []

    async def send():
        x = np.ones((5, 1), np.float32)
        served[name].submit({"x": x}, (), Callbacks(heard.append, heard.append))
        return weakref.ref(x)

    gc.disable()
    try:
        sent = served.on_loop(send()).result()
        eventually(lambda: heard and sent() is None, seconds=5)
    finally:
        gc.enable()
