"""A config's inputs and outputs."""

from collections.abc import Iterator

from batchyard_api.datatypes import DATATYPES
from batchyard_api.problems import FieldPath
from batchyard_runtime.triton import pbtxt
from batchyard_runtime.triton.pbtxt import Config


def each(config: Config) -> Iterator[tuple[FieldPath, Config]]:
    for side in "input", "output":
        for index, tensor in enumerate(getattr(config, side)):
            yield (side, index), tensor


def distinct(tensors: list[Config]) -> dict[str, int]:
    """Where each name first is. Triton passes over a second tensor of the same name."""
    places: dict[str, int] = {}
    for index, tensor in enumerate(tensors):
        places.setdefault(tensor.name, index)
    return places


def datatype(tensor: Config) -> str | None:
    """In the protocol's spelling; None if there is none."""
    name = pbtxt.word(tensor, "data_type").removeprefix("TYPE_").replace("STRING", "BYTES")
    return name if name in DATATYPES else None


def inner_dims(tensor: Config) -> list[int]:
    """The dims that the model itself sees."""
    return list(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)
