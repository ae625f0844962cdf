"""Seeded ONNX models, small enough that the server around them is what gets timed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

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


PYTHON_STEP = f"""
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        rows = [pb_utils.get_input_tensor_by_name(each, "{INPUT}").as_numpy() for each in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("{OUTPUT}", x * 0.5)]) for x in rows]
"""


@dataclass(frozen=True)
class Step:
    model: "Model"
    reads: tuple[str, ...]
    writes: str


@dataclass(frozen=True)
class Model:
    """FP32 inputs of one shape and one FP32 output. Every shape starts with `batch`."""

    name: str
    input_shape: Shape
    output_shape: Shape
    file: bytes = b""
    format: str = "onnx"
    inputs: tuple[str, ...] = (INPUT,)
    steps: tuple[Step, ...] = ()

    @property
    def file_name(self) -> str:
        return "model.py" if self.format == "python" else "model.onnx"

    @property
    def with_members(self) -> list["Model"]:
        return [self, *(step.model for step in self.steps)]

    def plain(self) -> Callable[..., Tensor]:
        """The model as a function of its inputs, with no server."""
        if self.format == "python":
            return lambda x: x * np.float32(0.5)
        if self.steps:
            return partial(_run_steps, [(step, step.model.plain()) for step in self.steps])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(self.file, options, ["CPUExecutionProvider"])
        return lambda *given: session.run(None, dict(zip(self.inputs, given, strict=True)))[0]


def _run_steps(steps: list[tuple[Step, Callable[..., Tensor]]], given: Tensor) -> Tensor:
    tensors = {INPUT: given}
    for step, run in steps:
        tensors[step.writes] = run(*(tensors[name] for name in step.reads))
    return tensors[OUTPUT]


def mlp(rng: np.random.Generator) -> Model:
    """63 → 128 → 8."""
    return _perceptron("mlp", ("batch", 63), ("batch", 8), rng)


def sequence(rng: np.random.Generator) -> Model:
    """16 → 128 → 8 at each position of a sequence of any length."""
    return _perceptron("sequence", ("batch", "seq", 16), ("batch", "seq", 8), rng)


def image(rng: np.random.Generator) -> Model:
    """The mean of each channel of a 307 kB image, then 3 → 128 → 8."""
    return _perceptron("image", ("batch", 3, 160, 160), ("batch", 8), rng, pool=True)


def chain(rng: np.random.Generator) -> Model:
    """Nine steps of 63 → 128 → 63, one after another, and then the MLP."""
    wide = ("batch", 63)
    members = [*(_perceptron(f"link{n}", wide, wide, rng) for n in range(9)), mlp(rng)]
    return _in_a_row("chain", members)


def after_python(rng: np.random.Generator) -> Model:
    """A Python step that halves its input, and then the MLP."""
    halve = Model("halve", ("batch", 63), ("batch", 63), PYTHON_STEP.encode(), "python")
    return _in_a_row("after-python", [halve, mlp(rng)])


def fan_out(rng: np.random.Generator) -> Model:
    """Nine MLPs side by side, and a step that adds up their answers."""
    branches = [Step(replace(mlp(rng), name=f"branch{n}"), (INPUT,), f"part{n}") for n in range(9)]
    parts, shape = tuple(step.writes for step in branches), ("batch", 8)
    total = _saved(
        Model("total", shape, shape, inputs=parts), [helper.make_node("Sum", parts, [OUTPUT])], []
    )
    return _ensemble("fan-out", [*branches, Step(total, parts, OUTPUT)])


def _in_a_row(name: str, members: list[Model]) -> Model:
    names = [INPUT, *(f"after-{member.name}" for member in members[:-1]), OUTPUT]
    return _ensemble(
        name, [Step(each, (names[n],), names[n + 1]) for n, each in enumerate(members)]
    )


def _ensemble(name: str, steps: list[Step]) -> Model:
    shapes = steps[0].model.input_shape, steps[-1].model.output_shape
    return Model(name, *shapes, format="ensemble", steps=tuple(steps))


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
    last = int(output_shape[-1])
    sizes = {"w1": (width, 128), "b1": (128,), "w2": (128, last), "b2": (last,)}
    weights = [
        numpy_helper.from_array(rng.normal(0, size[0] ** -0.5, size).astype(np.float32), key)
        for key, size in sizes.items()
    ]
    return _saved(Model(name, input_shape, output_shape), nodes, weights)


def _saved(model: Model, nodes: list[onnx.NodeProto], weights: list[onnx.TensorProto]) -> Model:
    def value(name: str, shape: Shape) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    inputs = [value(name, model.input_shape) for name in model.inputs]
    graph = helper.make_graph(nodes, "graph", inputs, [value(OUTPUT, model.output_shape)], weights)
    # Old format versions, so that the onnxruntime inside an older Triton can read the file.
    whole = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return replace(model, file=whole.SerializeToString())
