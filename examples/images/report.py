"""Joins each image's size and the classifiers' scores into one JSON object."""

import json

import numpy as np
import triton_python_backend_utils as pb_utils

CLASSES = {
    "hue": ["red", "green", "blue"],
    "warmth": ["warm", "cool"],
    "exposure": ["bright", "dark"],
    "lit-from": ["above", "below"],
    "lit-side": ["left", "right"],
    "lit-part": ["centre", "edge"],
    "scene": ["sky", "grass", "sand"],
}


def describe(inputs, row):
    width, height = inputs["size"][row].tolist()
    report = {"width": width, "height": height}
    for name, classes in CLASSES.items():
        scores = inputs[name][row]
        report[name] = {"class": classes[scores.argmax()], "score": round(float(scores.max()), 4)}
    return json.dumps(report)


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        reports = [describe(inputs, row) for row in range(len(inputs["size"]))]
        return pb_utils.InferenceResponse([pb_utils.Tensor("report", np.array(reports, object))])
