"""Which requests share a run, and that no caller can tell."""

from functools import partial

import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tests.support import graphs
from tests.support.manifests import tensor
from tests.support.servers import eventually

ONE = np.ones((1, 1), np.float32)


def counts(served):
    counted = served.statistics()
    return counted["inference_count"], counted["execution_count"]


def together(served, first, calls):
    """The futures of `calls`, which all wait while the instance is busy, and the runs after that."""
    gate = served.hold(first)
    futures = served.line_up(calls)
    gate.open()
    for future in futures:
        future.exception()
    return futures, gate.batches[1:]


def test_f05_equal_shapes_are_grouped_though_they_arrive_interleaved(serve):
    served = serve(
        graphs.identity(["batch", "seq"], "INT64"), batching={"maxSize": 4, "maxDelay": "50s"}
    )
    sent = [np.full((1, (16, 20)[n % 2]), n) for n in range(8)]
    futures = served.line_up(partial(served.infer, x) for x in sent[:6])
    futures += [served.pool.submit(served.infer, x) for x in sent[6:]]
    assert [future.result().tolist() for future in futures] == [x.tolist() for x in sent]
    assert counts(served) == (8, 2)


def test_f05_with_padding_they_share_one_run_and_get_their_own_answers(serve):
    pad = {"axis": "seq", "buckets": [32]}
    served = serve(graphs.masked_mean(), batching={"maxSize": 8, "maxDelay": "50s", "pad": pad})
    sent = [np.arange(n, n + (16, 20)[n % 2], dtype=np.float32)[None] for n in range(8)]
    results = served.pool.map(
        lambda x: served.result("grpc", {"x": x, "mask": np.ones_like(x)}), sent
    )
    for x, result in zip(sent, results, strict=True):
        assert result.as_numpy("y").tolist() == (2 * x).tolist()
        assert result.as_numpy("mean").tolist() == [x.mean()]
    assert counts(served) == (8, 1)


def test_a_batch_that_is_not_full_leaves_after_the_delay(serve):
    served = serve(graphs.times(2), batching={"maxSize": 8, "maxDelay": "50ms"})
    assert served.infer(ONE) == 2
    assert served.statistics()["inference_stats"]["queue"]["ns"] >= 50e6


def test_padding_goes_to_the_next_bucket_with_the_given_value(serve):
    pad = {"axis": "n", "buckets": [2, 4], "values": {"x": -1}}
    served = serve(graphs.identity(["batch", "n"]), batching={"maxSize": 8, "pad": pad})
    sent = [np.ones((1, n), np.float32) for n in (1, 3, 2, 5, 0)]
    futures, runs = together(served, ONE, [partial(served.infer, x) for x in sent])
    assert [future.result().shape for future in futures] == [x.shape for x in sent]
    assert [run["x"].tolist() for run in runs] == [
        [[1, -1], [1, 1], [-1, -1]],
        [[1, 1, 1, -1]],
        [[1] * 5],
    ]


def test_strings_are_padded_and_split_too(serve):
    batching = {"maxSize": 2, "split": True, "pad": {"axis": "n", "buckets": [4]}}
    served = serve(graphs.identity(["batch", "n"], "BYTES"), batching=batching)
    x = np.array([[b"%d" % n, b"x" * n] for n in range(5)], object)
    assert served.infer(x).tolist() == x.tolist()


def test_f06_with_the_check_off_each_request_is_run_again_alone(serve):
    summed = graphs.reduced("ReduceSum", 0, ["batch", 2], ["batch", 2], keepdims=1)
    summed.model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "free"
    served = serve(summed, batching={"maxSize": 8, "verify": False})
    sent = [np.float32([[1, 2]]), np.float32([[10, 20]])]
    futures, runs = together(served, sent[0], [partial(served.infer, x) for x in sent])
    assert len(runs[0]["x"]) == 2
    assert [future.result().tolist() for future in futures] == [[[1, 2]], [[10, 20]]]
    with pytest.raises(InferenceServerException, match=r'output "y".*2 rows expected, 1 found'):
        served.infer(np.concatenate(sent))


def test_an_output_is_checked_against_the_lengths_that_the_request_named(serve):
    x, y = tensor("x", shape=["n"]), tensor("y", shape=[-1])
    doubled = graphs.graph([graphs.node("Concat", "x x", "y", axis=0)], [x], [y])
    status, reply = serve(doubled, outputs=[tensor("y", shape=["n"])]).send([1, 2])
    assert status == 500
    assert 'shape [4] for output "y", which is declared [n] and so should be [2]' in reply["error"]


TEN = np.arange(10, dtype=np.float32).reshape(10, 1)


def test_f07_a_request_above_the_limit_is_refused(serve):
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*10 rows.*at most 4"):
        serve(graphs.times(2), batching={"maxSize": 4}).infer(TEN)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_f07_or_served_in_pieces(serve, protocol):
    served = serve(graphs.times(2), batching={"maxSize": 4, "split": True})
    assert served.infer(TEN, protocol).tolist() == (2 * TEN).tolist()
    counted = served.statistics()
    assert {b["batch_size"]: b["compute_infer"]["count"] for b in counted["batch_stats"]} == {
        2: 1,
        4: 2,
    }
    assert counted["inference_stats"]["success"]["count"] == 1


def test_f08_only_the_guilty_request_fails(serve):
    served = serve(graphs.lookup())
    calls = [partial(served.send, [[index]], datatype="INT64") for index in (1, 999, 2)]
    futures, runs = together(served, np.int64([[0]]), calls)
    (_, one), (status, guilty), (_, two) = (future.result() for future in futures)
    assert runs[0]["x"].tolist() == [[1], [999], [2]]
    assert (one["outputs"][0]["data"], two["outputs"][0]["data"]) == ([10, 11], [20, 21])
    assert status == 400
    assert "idx=999" in guilty["error"]
    assert served.metric("nv_inference_request_success") == 3  # with the one that held the instance
    assert served.metric("nv_inference_request_failure", reason="BACKEND") == 1
    assert served.infer(np.int64([[3]])).tolist() == [[[30, 31]]]


def test_without_merge_each_request_runs_alone(serve):
    total = graphs.reduced("ReduceSum", 0, ["batch", 1], [1])
    served = serve(total, batching={"maxSize": 8, "merge": False})
    futures, _ = together(served, ONE, [partial(served.infer, TEN[:n]) for n in (3, 4)])
    assert [future.result().tolist() for future in futures] == [[3], [6]]


def test_model_shape_is_private_to_the_model(serve):
    flat = {"shape": ["batch"], "modelShape": ["batch", 1]}
    served = serve(graphs.times(2), inputs=[tensor("x", **flat)], outputs=[tensor("y", **flat)])
    futures, runs = together(served, ONE[0], [partial(served.infer, TEN[n:4, 0]) for n in (1, 3)])
    assert [future.result().tolist() for future in futures] == [[2, 4, 6], [6]]
    assert [run["x"].shape for run in runs] == [(4, 1)]


def test_an_absent_optional_input_takes_the_models_default(serve):
    x, k, y = (tensor(name, shape=["batch", 1]) for name in "xky")
    scaled = graphs.graph([graphs.node("Mul", "x k", "y")], [x, k], [y], k=np.float32([[2]]))
    served = serve(scaled, inputs=[x, {**k, "optional": True}])
    calls = [
        partial(served.result, "http", sent) for sent in ({"x": ONE}, {"x": ONE, "k": 5 * ONE})
    ]
    futures, _ = together(served, ONE, calls * 2)
    assert [future.result().as_numpy("y").item() for future in futures] == [2, 5, 2, 5]


def test_instances_run_at_once(serve):
    served = serve(graphs.times(2), instances=3, batching={"maxSize": 1})
    gate = served.hold()
    futures = [served.pool.submit(served.infer, ONE * n) for n in range(4)]
    eventually(lambda: (len(gate.batches), served.pending) == (3, 1))
    gate.open()
    assert [future.result().item() for future in futures] == [0, 2, 4, 6]


@pytest.mark.parametrize("seed", range(4))
def test_no_caller_can_tell_who_else_was_in_the_batch(serve, seed):
    random = np.random.default_rng(seed)
    batching = {"maxSize": int(random.integers(2, 9)), "split": True, "maxDelay": f"{seed}ms"}
    batching["pad"] = {"axis": "seq", "buckets": [3, 6]} if seed % 2 else None
    served = serve(graphs.masked_mean(), batching=batching, instances=int(random.integers(1, 4)))

    def call(n):
        own = np.random.default_rng([seed, n])
        x = own.integers(0, 999, (own.choice([1, 1, 2, 11]), own.integers(1, 9))).astype(np.float32)
        names = [["y"], ["mean"], ["mean", "y"]][n % 3]
        protocol = ("http", "grpc")[n % 2]
        wanted = [getattr(tritonclient, protocol).InferRequestedOutput(name) for name in names]
        result = served.result(protocol, {"mask": np.ones_like(x), "x": x}, outputs=wanted)
        for name, expected in {"y": 2 * x, "mean": x.mean(axis=1)}.items():
            if name in names:
                np.testing.assert_allclose(result.as_numpy(name), expected, rtol=1e-6, strict=True)
            else:
                assert result.as_numpy(name) is None
        return len(x)

    assert sum(served.pool.map(call, range(200))) == counts(served)[0]


def test_an_outlier_does_not_coarsen_others_in_a_dynamically_quantised_model(serve):
    nodes = [
        graphs.node("DynamicQuantizeLinear", "x", "q s z"),
        graphs.node("DequantizeLinear", "q s z", "y"),
    ]
    served = serve(graphs.graph(nodes, [tensor("x")], [tensor("y")]))
    sent = [np.float32([[0.1, 0.2, 0.3, peak]]) for peak in (0.9, 1e4, np.inf, 0.6, np.nan)]
    futures, runs = together(served, sent[0], [partial(served.infer, x) for x in sent])
    for index in 0, 3:
        np.testing.assert_allclose(futures[index].result(), sent[index], atol=0.01)
    assert [len(run["x"]) for run in runs] == [2, 1, 1, 1]
