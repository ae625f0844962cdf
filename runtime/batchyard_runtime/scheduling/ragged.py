"""What a model needs to take a ragged batch apart, and what is needed to take apart its answer."""

import numpy as np

from batchyard_api.batching import DerivedInput
from batchyard_api.problems import show
from batchyard_api.tensors import Output
from batchyard_runtime.errors import BadOutputError
from batchyard_runtime.layout import Slot
from batchyard_runtime.scheduling import output_check
from batchyard_runtime.scheduling.request import Request
from batchyard_runtime.tensors import DTYPES, Array


def derive(derived: DerivedInput, requests: list[Request]) -> Array:
    slots, dtype = _slots(derived.of, requests), DTYPES[derived.datatype]
    counts = [slot.count for slot in slots]
    match derived.kind:
        case "ElementCount":
            return np.array(counts, dtype)
        case "AccumulatedElementCount":
            return np.cumsum(counts).astype(dtype)
        case "AccumulatedElementCountWithZero":
            return np.cumsum([0, *counts]).astype(dtype)
        case "MaxElementCountAsShape":
            return np.zeros(max(counts), dtype)
    items = np.array([slot.sizes[1:] for slot in slots for _ in range(slot.sizes[0])], dtype)
    return items.ravel() if derived.kind == "ItemShapeFlatten" else items


def scatter(
    tensor: Output, array: Array, requests: list[Request], answers: list[list[Array]]
) -> None:
    """Put each request's part of `array` into its answer, in the shape of one of its inputs."""
    slots, flat = _slots(tensor.split_like, requests), array.ravel()
    if (expected := sum(slot.count for slot in slots)) != flat.size:
        raise BadOutputError(
            f"the model returned {flat.size} values for output {show(tensor.name)}, which is split "
            f"like input {show(tensor.split_like)} and so should have {expected}"
        )
    stop, plain = 0, tensor.model_copy(update={"model_shape": None})
    for request, answer, slot in zip(requests, answers, slots, strict=True):
        start, stop = stop, stop + slot.count
        if tensor.name in request.call.outputs:
            own, lengths = flat[start:stop].reshape(slot.sizes), dict(request.call.layout.lengths)
            answer[request.call.outputs.index(tensor.name)] = output_check.checked(
                plain, own, lengths
            )


def _slots(name: str | None, requests: list[Request]) -> list[Slot]:
    index = [slot.tensor.name for slot in requests[0].call.layout.slots].index(str(name))
    return [request.call.layout.slots[index] for request in requests]
