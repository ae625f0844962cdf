"""No output reaches a caller unless it is what the spec promises."""

from batchyard_api import shapes
from batchyard_api.problems import count, show
from batchyard_api.shapes import ANY, BATCH, Shape, Sizes, spell
from batchyard_api.tensors import Output
from batchyard_runtime import tensors
from batchyard_runtime.errors import BadOutputError
from batchyard_runtime.tensors import Array


def checked(tensor: Output, array: Array, lengths: dict[str, int], *, loose: bool = False) -> Array:
    """`array` in the shape that callers see, if it is what the spec promises.

    `lengths` has the request's named axes, and gains those that only outputs have. `loose` is
    `python.looseShapes`.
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
    known = dict(lengths)
    if shapes.fits(shape, sizes, lengths):
        return array
    if loose and (passed := _loosely(tensor, array, known)) is not None:
        return passed
    raise BadOutputError(_misfit(tensor.name, shape, sizes, known))


def _loosely(tensor: Output, array: Array, lengths: dict[str, int]) -> Array | None:
    """As Triton passes it on: untouched, unless the spec has a reshape for it."""
    if not array.size:
        return array
    if tensor.model_shape is None:
        return array if _meant(tensor.shape, array.shape, lengths) else None
    for shape in tensor.shape, tensor.model_shape:
        for sizes in _meant(shape, array.shape, lengths):
            return array.reshape(shapes.reshape(sizes, shape, tensor.shape))
    return None


def _meant(shape: Shape, sizes: Sizes, lengths: dict[str, int]) -> list[Sizes]:
    options = shapes.with_ones_moved(shape, sizes, lengths)
    if BATCH not in lengths or not shape or shape[0] != ANY:
        return options
    # Any number of rows is allowed, but two values where one is declared must not pass for two.
    rows = {1, lengths[BATCH], *sizes[: max(len(sizes) - len(shape) + 1, 0)]}
    return [each for each in options if each[0] in rows]


def _misfit(name: str, shape: Shape, sizes: Sizes, lengths: dict[str, int]) -> str:
    message = (
        f"the model returned shape {spell(sizes)} for output {show(name)}, which is "
        f"declared {spell(shape)}"
    )
    if (filled := shapes.fill(shape, lengths)) != list(shape):
        message += f" and so should be {spell(filled)}"
    if len(sizes) != len(shape):
        options = " or ".join(map(spell, shapes.suggest(shape, sizes, lengths))) or spell(filled)
        return (
            f"{message}: rank {len(shape)} expected, {len(sizes)} found. "
            f"Return {options}, or correct the declared shape"
        )
    if shapes.has_batch(shape) and sizes[0] != lengths[BATCH]:
        message += f": {count(lengths[BATCH], 'row')} expected, {sizes[0]} found"
    return message
