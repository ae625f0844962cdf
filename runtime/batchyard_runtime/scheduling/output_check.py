"""No output reaches a caller unless it is what the spec promises."""

from batchyard_api import shapes
from batchyard_api.problems import count, show
from batchyard_api.shapes import BATCH, spell
from batchyard_api.tensors import Output
from batchyard_runtime import tensors
from batchyard_runtime.errors import BadOutputError
from batchyard_runtime.tensors import Array


def checked(tensor: Output, array: Array, lengths: dict[str, int]) -> Array:
    """`array` in the shape that callers see, if it is what the spec promises.

    `lengths` has the request's named axes, and gains those that only outputs have.
    """
    if array.dtype != tensors.DTYPES[tensor.datatype]:
        raise BadOutputError(
            f"the model returned {tensors.name_of(array.dtype)} for output {show(tensor.name)}, "
            f"which is declared {tensor.datatype}"
        )
    shape, sizes = tensor.shape_in_model, array.shape
    if tensor.model_shape is not None and shapes.fits(shape, sizes, dict(lengths)):
        shape, sizes = tensor.shape, shapes.reshape(sizes, shape, tensor.shape)
        array = array.reshape(sizes)
    if shapes.fits(shape, sizes, lengths):
        return array
    message = (
        f"the model returned shape {spell(sizes)} for output {show(tensor.name)}, which is "
        f"declared {spell(shape)} and so should be {spell(shapes.fill(shape, lengths))}"
    )
    if shapes.has_batch(shape) and sizes and sizes[0] != lengths[BATCH]:
        message += f": {count(lengths[BATCH], 'row')} expected, {sizes[0]} found"
    raise BadOutputError(message)
