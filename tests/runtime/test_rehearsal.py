"""The load-time check that merging and padding change no answer."""

import numpy as np
import pytest

from batchyard_runtime.errors import LoadError
from tests.support import graphs
from tests.support.graphs import graph, node
from tests.support.manifests import tensor, write
from tests.support.servers import load

TEXT = ["batch", "seq"]
PADDED = {"maxSize": 8, "pad": {"axis": "seq", "buckets": [16, 32]}}


def centred(datatype="FP32", offset=0):
    """Each row minus the batch's largest, so that every shape is right and every value wrong."""
    nodes = [node("ReduceMax", "x axes", "top"), node("Sub", "x top", "d"), node("Add", "d k", "y")]
    x, y = (tensor(name, datatype, ["batch", 1]) for name in "xy")
    return graph(nodes, [x], [y], axes=[0], k=np.array(offset, graphs.DTYPES[datatype]))


def one_row_only():
    nodes = [node("Reshape", "x fixed", "row"), node("Add", "row x", "y")]
    return graph(nodes, [tensor("x")], [tensor("y")], fixed=[1, 4])


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (graphs.reduced("ReduceSum", 0, ["batch", 2], ["batch", 2], 1), "4 rows expected, 1 found"),
        (graphs.unary("Softmax", axis=0), 'output "y" changes'),
        (centred(), 'output "y" changes'),
        (centred(offset=1000), 'output "y" changes'),
        (centred("INT64"), 'output "y" changes in 3 of 4 values'),
        (one_row_only(), "cannot be reshaped"),
    ],
)
def test_f06_a_model_that_mixes_rows_is_refused_with_the_fix(tmp_path, model, words):
    with pytest.raises(LoadError, match=r"batching\.merge: false") as caught:
        load(write(tmp_path, model))
    assert words in str(caught.value)
    load(write(tmp_path, model, batching={"maxSize": 8, "merge": False}))
    load(write(tmp_path, model, batching={"maxSize": 8, "verify": False}))


@pytest.mark.parametrize("max_size", [1, 8])
def test_splitting_needs_independent_rows_too(tmp_path, max_size):
    with pytest.raises(LoadError, match="rows are independent"):
        load(
            write(
                tmp_path, centred(), batching={"maxSize": max_size, "merge": False, "split": True}
            )
        )


@pytest.mark.parametrize(
    "model",
    [
        graphs.reduced("ReduceMean", 1, TEXT, ["batch"]),
        graphs.reduced("ReduceMax", 1, TEXT, ["batch"]),
        graphs.reduced("ReduceMin", 1, TEXT, ["batch"]),
        graphs.unary("Softmax", TEXT),
    ],
)
def test_padding_that_changes_answers_is_refused(tmp_path, model):
    with pytest.raises(
        LoadError, match=r'batching\.pad: .*padded from 8 to 16, output "y" changes'
    ):
        load(write(tmp_path, model, batching=PADDED))


@pytest.mark.parametrize("mask", ["mask", "valid"])
def test_a_mask_makes_padding_harmless_unless_it_is_padded_wrongly(tmp_path, caplog, mask):
    load(write(tmp_path, graphs.masked_mean(mask), batching=PADDED))
    assert "skipped" not in caplog.text
    wrong = {**PADDED, "pad": {**PADDED["pad"], "values": {mask: 1}}}
    with pytest.raises(LoadError, match='output "mean" changes'):
        load(write(tmp_path, graphs.masked_mean(mask), batching=wrong))


def test_quantisation_noise_passes(tmp_path, caplog):
    nodes = [node("DynamicQuantizeLinear", "x", "q s z"), node("DequantizeLinear", "q s z", "y")]
    load(write(tmp_path, graph(nodes, [tensor("x")], [tensor("y")])))
    assert "skipped" not in caplog.text


def test_a_random_model_is_skipped_with_a_notice(tmp_path, caplog):
    load(write(tmp_path, graphs.unary("RandomNormalLike")))
    assert "the model is random" in caplog.text


def test_a_model_that_refuses_the_samples_is_skipped_with_a_notice(tmp_path, caplog):
    picky = graphs.lookup()
    picky.model.graph.node.insert(0, node("Sub", "x hundred", "index"))
    picky.model.graph.node[1].input[1] = "index"
    picky.model.graph.initializer.append(graphs.numpy_helper.from_array(np.array(100), "hundred"))
    load(write(tmp_path, picky))
    assert "refuses made-up inputs" in caplog.text


def test_an_output_that_contradicts_the_spec_fails_the_load(tmp_path):
    free = graphs.identity(["batch", "n"])
    with pytest.raises(
        LoadError, match=r'shape \[1,4\] for output "y", which is declared \[batch,5\]'
    ):
        load(write(tmp_path, free, inputs=[tensor("x")], outputs=[tensor("y", shape=["batch", 5])]))


def test_a_small_value_is_not_hidden_by_large_ones_beside_it(tmp_path):
    nodes = [
        node("Mul", "x wide", "box"),
        node("Softmax", "x", "score", axis=0),
        node("Concat", "box score", "y", axis=1),
    ]
    detector = graph(nodes, [tensor("x")], [tensor("y", shape=["batch", 8])], wide=np.float32(1280))
    with pytest.raises(LoadError, match="a value of 1 becomes"):
        load(write(tmp_path, detector))


def test_a_model_that_suits_only_some_lengths_is_checked_with_those(tmp_path, caplog):
    nodes = [
        node("MaxPool", "x", "small", kernel_shape=[1], strides=[16]),
        node("Tile", "small times", "y"),
    ]
    x, y = (tensor(name, shape=["batch", 1, "n"]) for name in "xy")
    load(write(tmp_path, graph(nodes, [x], [y], times=[1, 1, 16])))
    assert "skipped" not in caplog.text
