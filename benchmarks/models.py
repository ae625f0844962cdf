"""Seeded ONNX models, small enough that the server around them is what gets timed."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Tensor = NDArray[np.float32]
Shape = tuple[int | str, ...]

INPUT = "input"
OUTPUT = "output"
MAX_BATCH = 64


@dataclass(frozen=True)
class Model:
    """A model with one FP32 input and one FP32 output, whose shapes start with `batch`."""

    name: str
    input_shape: Shape
    output_shape: Shape
    file: bytes

    def session(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(self.file, options, providers=["CPUExecutionProvider"])


def mlp(rng: np.random.Generator) -> Model:
    """63 → 128 → 8."""
    return _perceptron("mlp", ("batch", 63), ("batch", 8), rng)


def sequence(rng: np.random.Generator) -> Model:
    """16 → 128 → 8 at each position of a sequence of any length."""
    return _perceptron("sequence", ("batch", "seq", 16), ("batch", "seq", 8), rng)


def image(rng: np.random.Generator) -> Model:
    """The mean of each channel of a 307 kB image, then 3 → 128 → 8."""
    return _perceptron("image", ("batch", 3, 160, 160), ("batch", 8), rng, pool=True)


def _perceptron(
    name: str,
    input_shape: Shape,
    output_shape: Shape,
    rng: np.random.Generator,
    *,
    pool: bool = False,
) -> Model:
    nodes = []
    features, width = INPUT, int(input_shape[-1])
    if pool:
        features, width = "features", int(input_shape[1])
        nodes += [
            helper.make_node("GlobalAveragePool", [INPUT], ["means"]),
            helper.make_node("Flatten", ["means"], [features]),
        ]
    nodes += [
        helper.make_node("MatMul", [features, "w1"], ["product1"]),
        helper.make_node("Add", ["product1", "b1"], ["sum1"]),
        helper.make_node("Relu", ["sum1"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "w2"], ["product2"]),
        helper.make_node("Add", ["product2", "b2"], [OUTPUT]),
    ]
    sizes = {"w1": (width, 128), "b1": (128,), "w2": (128, 8), "b2": (8,)}
    weights = [
        numpy_helper.from_array(rng.normal(0, size[0] ** -0.5, size).astype(np.float32), key)
        for key, size in sizes.items()
    ]
    graph = helper.make_graph(
        nodes,
        name,
        [helper.make_tensor_value_info(INPUT, onnx.TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info(OUTPUT, onnx.TensorProto.FLOAT, output_shape)],
        weights,
    )
    # Old format versions, so that the onnxruntime inside an older Triton can read the file.
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return Model(name, input_shape, output_shape, model.SerializeToString())
