"""Tiny ONNX models, each with the tensors that a manifest would declare for it."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from batchyard_runtime.tensors import DTYPES
from tests.support.manifests import tensor


@dataclass
class Graph:
    model: onnx.ModelProto
    inputs: list
    outputs: list


def node(op, inputs, outputs, **attributes):
    return helper.make_node(op, inputs.split(), outputs.split(), **attributes)


def value(declared):
    element = helper.np_dtype_to_tensor_dtype(DTYPES[declared["datatype"]])
    shape = [None if axis == -1 else axis for axis in declared["shape"]]
    return helper.make_tensor_value_info(declared["name"], element, shape)


def graph(nodes, inputs, outputs, **weights):
    initializers = [numpy_helper.from_array(np.asarray(each), n) for n, each in weights.items()]
    body = helper.make_graph(nodes, "g", map(value, inputs), map(value, outputs), initializers)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 3)]
    return Graph(helper.make_model(body, opset_imports=opsets, ir_version=10), inputs, outputs)


def unary(op, shape=("batch", 4), datatype="FP32", out=None, **attributes):
    x, y = tensor("x", datatype, shape), tensor("y", datatype, shape if out is None else out)
    return graph([node(op, "x", "y", **attributes)], [x], [y])


def identity(shape=("batch", 4), datatype="FP32"):
    return unary("Identity", shape, datatype)


def times(factor, shape=("batch", 1), op="Mul"):
    x, y = tensor("x", shape=shape), tensor("y", shape=shape)
    return graph([node(op, "x k", "y")], [x], [y], k=np.float32(factor))


def reduced(op, axis, shape, out, keepdims=0):
    x, y = tensor("x", shape=shape), tensor("y", shape=out)
    return graph([node(op, "x axes", "y", keepdims=keepdims)], [x], [y], axes=[axis])


def lookup():
    """Row i of a table of 10, which holds [10 i, 10 i + 1]."""
    table = np.float32([[10 * i, 10 * i + 1] for i in range(10)])
    x, y = tensor("x", "INT64", ["batch", 1]), tensor("y", shape=["batch", 1, 2])
    return graph([node("Gather", "table x", "y")], [x], [y], table=table)


def masked_mean(mask="mask"):
    """y = 2x at each position, and the mean of x where the mask is 1."""
    nodes = [
        node("Add", "x x", "y"),
        node("Mul", f"x {mask}", "kept"),
        node("ReduceSum", "kept axes", "total", keepdims=0),
        node("ReduceSum", f"{mask} axes", "length", keepdims=0),
        node("Div", "total length", "mean"),
    ]
    inputs = [tensor("x", shape=["batch", "seq"]), tensor(mask, shape=["batch", "seq"])]
    outputs = [tensor("y", shape=["batch", "seq"]), tensor("mean", shape=["batch"])]
    return graph(nodes, inputs, outputs, axes=[1])


def classifier(classes=(0, 1, 2, 3), through_identity=False):
    """As scikit-learn's are exported: a label, and a ZipMap of probabilities."""
    text = isinstance(classes[0], str)
    labels = {"classlabels_strings" if text else "classlabels_int64s": classes}
    nodes = [
        node("Softmax", "x", "scores"),
        node("ArgMax", "x", "label", axis=1, keepdims=0),
        node(
            "ZipMap",
            "scores",
            "zipped" if through_identity else "probs",
            domain="ai.onnx.ml",
            **labels,
        ),
        *[node("Identity", "zipped", "probs")] * through_identity,
    ]
    made = graph(nodes, [tensor("x")], [tensor("label", "INT64", ["batch"])])
    key = onnx.TensorProto.STRING if text else onnx.TensorProto.INT64
    row = helper.make_map_type_proto(key, helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, []))
    made.model.graph.output.append(
        helper.make_value_info("probs", helper.make_sequence_type_proto(row))
    )
    return made


def spinner():
    """Counts up to its input, so that a request decides how long it takes."""
    one, flag = tensor("a", "INT64", []), tensor("go", "BOOL", [])
    body = helper.make_graph(
        [node("Identity", "go", "more"), node("Add", "a one", "b")],
        "body",
        map(value, [{**one, "name": "turn"}, flag, one]),
        map(value, [{**flag, "name": "more"}, {**one, "name": "b"}]),
    )
    x, y = tensor("x", "INT64", []), tensor("y", "INT64", [])
    return graph([node("Loop", "x yes zero", "y", body=body)], [x], [y], yes=True, zero=0, one=1)
