"""Decodes each image once, for classifiers that want it in two sizes."""

import io

import numpy as np
import triton_python_backend_utils as pb_utils
from PIL import Image


def pixels(image, side):
    return np.asarray(image.resize((side, side)), np.float32).transpose(2, 0, 1) / 255


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        files = pb_utils.get_input_tensor_by_name(request, "image").as_numpy()
        try:
            images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
        except Exception as error:  # raising it would fail the other callers in this batch too
            message = f"cannot decode the image ({type(error).__name__}): send a PNG or a JPEG"
            return pb_utils.InferenceResponse(
                error=pb_utils.TritonError(message, pb_utils.TritonError.INVALID_ARG)
            )
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor("small", np.stack([pixels(image, 32) for image in images])),
                pb_utils.Tensor("large", np.stack([pixels(image, 64) for image in images])),
                pb_utils.Tensor("size", np.int32([image.size for image in images])),
            ]
        )
