"""Requests of unlike shapes in one batch, and warm-up samples."""

from functools import partial

import numpy as np
import pytest

from batchyard_runtime.backends.onnx.session import OnnxBackend
from batchyard_runtime.errors import LoadError
from tests.runtime.test_batching import together
from tests.support import graphs
from tests.support.graphs import graph, node
from tests.support.manifests import tensor, write
from tests.support.servers import load

RAGGED = tensor("x", shape=["batch", "n"], ragged=True)
SENT = [np.float32([[1, 2]]), np.float32([[3, 4, 5], [6, 7, 8]]), np.float32([[9]])]


@pytest.mark.parametrize(
    ("kind", "made"),
    [
        ("ElementCount", [2, 6, 1]),
        ("AccumulatedElementCount", [2, 8, 9]),
        ("AccumulatedElementCountWithZero", [0, 2, 8, 9]),
        ("MaxElementCountAsShape", [0] * 6),
        ("ItemShape", [[2], [3], [3], [1]]),
        ("ItemShapeFlatten", [2, 3, 3, 1]),
    ],
)
def test_the_model_gets_values_end_to_end_and_callers_their_own_shapes(serve, kind, made):
    flat = graphs.times(2, ["all"])
    flat.model.graph.input.append(graphs.value(tensor("ends", "INT32", [-1] * np.ndim(made))))
    served = serve(
        flat,
        inputs=[RAGGED],
        outputs=[tensor("y", shape=["batch", "n"], splitLike="x")],
        batching={
            "maxSize": 8,
            "derivedInputs": [{"name": "ends", "datatype": "INT32", "kind": kind, "of": "x"}],
        },
    )
    futures, (run,) = together(served, SENT[0], [partial(served.infer, x) for x in SENT])
    assert (run["x"].tolist(), run["ends"].tolist()) == (list(range(1, 10)), made)
    assert [future.result().tolist() for future in futures] == [(2 * x).tolist() for x in SENT]


def test_an_output_with_too_many_values_to_split(serve):
    x, y = tensor("x", shape=[-1]), tensor("y", shape=[-1])
    served = serve(
        graph([node("Concat", "x x", "y", axis=0)], [x], [y]),
        inputs=[RAGGED],
        outputs=[tensor("y", shape=["batch", "n"], splitLike="x")],
        batching={"maxSize": 8, "verify": False},
    )
    status, reply = served.send([[1, 2]])
    assert status == 500
    assert "4 values" in reply["error"]


def test_a_ragged_input_must_be_flat_in_the_file(tmp_path):
    with pytest.raises(LoadError, match=r"inputs\[0\].ragged: .*one free axis"):
        load(write(tmp_path, graphs.identity(), inputs=[RAGGED]))


def test_warm_up_runs_its_batches_and_fails_the_load_if_one_fails(tmp_path, monkeypatch):
    seen, run = [], OnnxBackend.run
    monkeypatch.setattr(
        OnnxBackend,
        "run",
        lambda self, inputs, *rest: (seen.append(inputs["x"].tolist()), run(self, inputs, *rest))[
            1
        ],
    )
    samples = [
        {"inputs": [{"name": "x", "shape": [1, 1], "file": "index"}], "requests": 3, "count": 2}
    ]
    path = write(tmp_path, graphs.lookup(), warmUp=samples)
    (tmp_path / "index").write_bytes(np.int64(9).tobytes())
    load(path)
    assert seen[-2:] == [[[9]] * 3] * 2
    for content, words in [(np.int64(99).tobytes(), "idx=99"), (b"abc", "has 3 bytes")]:
        (tmp_path / "index").write_bytes(content)
        with pytest.raises(LoadError, match=rf"warmUp\[0\]: .*{words}"):
            load(path)
