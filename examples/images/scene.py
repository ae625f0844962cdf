"""Asks another model about each quarter of an image, and averages its scores."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    async def execute(self, requests):
        # All calls are made before any is awaited, so that they can share a batch.
        calls = [self.ask(request) for request in requests]
        return [self.answer(await call) for call in calls]

    def ask(self, request):
        images = pb_utils.get_input_tensor_by_name(request, "pixels").as_numpy()
        quarters = images.reshape(-1, 3, 2, 32, 2, 32).transpose(0, 2, 4, 1, 3, 5)
        return pb_utils.InferenceRequest(
            model_name="terrain",
            inputs=[pb_utils.Tensor("pixels", quarters.reshape(-1, 3, 32, 32))],
            requested_output_names=["scores"],
        ).async_exec()

    def answer(self, response):
        if response.has_error():
            return response
        scores = pb_utils.get_output_tensor_by_name(response, "scores").as_numpy()
        mean = scores.reshape(-1, 4, scores.shape[1]).mean(axis=1)
        return pb_utils.InferenceResponse([pb_utils.Tensor("scores", mean)])
