"""Trains the digits classifier, and writes model.onnx and seven.json beside this script.

    pip install scikit-learn onnx && python train.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak, UCI Machine Learning Repository): 8x8 images with values from 0 to 16.
"""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

HERE = Path(__file__).parent
BRIGHTEST = 16


def to_onnx(network: MLPClassifier) -> onnx.ModelProto:
    weights = {
        "w1": network.coefs_[0] / BRIGHTEST,
        "b1": network.intercepts_[0],
        "w2": network.coefs_[1],
        "b2": network.intercepts_[1],
    }
    graph = helper.make_graph(
        [
            helper.make_node("Gemm", ["pixels", "w1", "b1"], ["hidden"]),
            helper.make_node("Relu", ["hidden"], ["active"]),
            helper.make_node("Gemm", ["active", "w2", "b2"], ["logits"]),
            helper.make_node("Softmax", ["logits"], ["probabilities"]),
            helper.make_node("ArgMax", ["logits"], ["digit"], axis=1, keepdims=0),
        ],
        "digits",
        [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["batch", 64])],
        [
            helper.make_tensor_value_info("digit", TensorProto.INT64, ["batch"]),
            helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", 10]),
        ],
        [numpy_helper.from_array(each.astype(np.float32), name) for name, each in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def main() -> None:
    images, digits = load_digits(return_X_y=True)
    train, test, train_digits, test_digits = train_test_split(images, digits, random_state=0)
    network = MLPClassifier([64], max_iter=1000, random_state=0).fit(
        train / BRIGHTEST, train_digits
    )
    print(
        f"accuracy on {len(test)} unseen images: {network.score(test / BRIGHTEST, test_digits):.3f}"
    )
    onnx.save(to_onnx(network), HERE / "model.onnx")

    seven = test[test_digits == 7][0].astype(int).tolist()
    request = {"inputs": [{"name": "pixels", "datatype": "FP32", "shape": [1, 64], "data": seven}]}
    (HERE / "seven.json").write_text(json.dumps(request) + "\n")


if __name__ == "__main__":
    main()
