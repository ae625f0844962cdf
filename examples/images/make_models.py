"""Writes this example's ONNX files. Their weights are set by rule, not trained."""

from pathlib import Path

import numpy as np
import onnx

FOLDER = Path(__file__).parent / "models"
# Where in the image a classifier looks, on a grid of 4 by 4.
ALL = np.ones((4, 4))
TOP = np.outer([1, 1, -1, -1], np.ones(4))
CENTRE = np.pad(np.full((2, 2), 3), 1, constant_values=-1)


def save(name, text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> main {text}')
    for key, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), key))
    FOLDER.mkdir(exist_ok=True)
    onnx.save(model, FOLDER / f"{name}.onnx")


def classifier(name, side, colours, where, bias=0):
    """`colours` has a row for each class, with a weight for each channel."""
    classes, channels = np.shape(colours)
    cell = [side // 4] * 2
    text = f"""(float[batch, {channels}, {side}, {side}] pixels) => (float[batch, {classes}] scores)
    {{
        grid = AveragePool<kernel_shape = {cell}, strides = {cell}>(pixels)
        flat = Flatten(grid)
        logits = Gemm<transB = 1>(flat, weights, bias)
        scores = Softmax(logits)
    }}"""
    weights = np.multiply.outer(colours, where).reshape(classes, -1) / 4
    save(name, text, weights=weights, bias=np.broadcast_to(bias, classes))


if __name__ == "__main__":
    grey = (
        "(float[batch, 3, 64, 64] pixels) => (float[batch, 1, 64, 64] grey)"
        "{ grey = Conv(pixels, luma) }"
    )
    save("grey", grey, luma=np.reshape([0.299, 0.587, 0.114], (1, 3, 1, 1)))
    classifier("hue", 32, np.eye(3), ALL)
    classifier("warmth", 32, [[1, 0, -1], [-1, 0, 1]], ALL)
    classifier("exposure", 32, [[1, 1, 1], [0, 0, 0]], ALL / 3, bias=[0, 2])
    classifier("terrain", 32, [[-1, 0, 1], [-0.5, 1, -0.5], [0.8, 0.2, -1]], ALL)
    classifier("lit-from", 64, [[1], [-1]], TOP)
    classifier("lit-side", 64, [[1], [-1]], TOP.T)
    classifier("lit-part", 64, [[1], [-1]], CENTRE)
