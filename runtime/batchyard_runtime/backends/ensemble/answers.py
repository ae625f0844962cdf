"""An ensemble's outputs, checked against its spec."""

from collections.abc import Mapping

from batchyard_api import shapes
from batchyard_api.shapes import BATCH
from batchyard_runtime import tensors
from batchyard_runtime.backends.ensemble import values
from batchyard_runtime.backends.ensemble.values import Party, Value
from batchyard_runtime.model import Model
from batchyard_runtime.scheduling import output_check
from batchyard_runtime.scheduling.request import Request
from batchyard_runtime.tensors import Array


def for_all(model: Model, party: Party, made: Mapping[str, Value]) -> list[list[Array]] | None:
    """Each caller's answer, if the batch's outputs pass the check all at once."""
    call, columns = party[0].call, []
    lengths = {**call.layout.lengths, BATCH: sum([request.rows for request in party])}
    for name in call.outputs:
        tensor, array = model.outputs[name], made[name].whole(party)
        if array is None or array.dtype != tensors.DTYPES[tensor.datatype]:
            return None
        if not shapes.fits(tensor.shape, array.shape, lengths):
            return None
        columns.append(values.split(array, party))
    return list(map(list, zip(*columns, strict=True)))


def for_one(model: Model, request: Request, made: Mapping[str, Value]) -> list[Array]:
    """Raises a BadOutputError."""
    lengths, answer, adapt = dict(request.call.layout.lengths), [], model.spec.adapt_batch_axis
    for name in request.call.outputs:
        tensor, array = model.outputs[name], made[name].parts()[request]
        # The member's output may have either of the ensemble's two shapes for it.
        array = values.shaped(array, None, tensor.shape, adapt=adapt)
        if shapes.fits(tensor.shape, array.shape, {}):
            array = array.reshape(shapes.reshape(array.shape, tensor.shape, tensor.shape_in_model))
        else:
            array = values.shaped(array, None, tensor.shape_in_model, adapt=adapt)
        loose = name in model.loose_outputs
        answer.append(output_check.checked(tensor, array, lengths, loose=loose))
    return answer
