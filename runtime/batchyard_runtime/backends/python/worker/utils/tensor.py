"""A named array."""

from typing import Any

import numpy as np

from batchyard_runtime.backends.python.wire import Packed
from batchyard_runtime.backends.python.worker.link import TritonModelException
from batchyard_runtime.backends.python.worker.utils import datatypes, dlpack
from batchyard_runtime.backends.python.worker.utils.datatypes import DTYPES, NAMES, Array


class Tensor:
    __slots__ = ("_array", "_datatype", "_name")

    def __init__(self, name: str, array: Any) -> None:
        # A copy, or a model that fills one buffer for each request would give all the last answer.
        own = np.array(array, order="C")
        datatype = NAMES.get(own.dtype)
        if datatype is None:
            own = own if own.dtype.isnative else own.astype(own.dtype.newbyteorder())
            datatype = datatypes.name_of(own.dtype)
        if datatype is None:
            raise TritonModelException(
                f"tensor {name!r} has the type {own.dtype}, which the protocol lacks: convert it"
            )
        self._name, self._array, self._datatype = str(name), own, datatype

    @staticmethod
    def from_dlpack(name: str, tensor: Any) -> "Tensor":
        return Tensor(name, dlpack.to_array(tensor))

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return datatypes.NUMBERS[self._datatype]

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return dlpack.to_capsule(self._array, self._datatype)

    def __dlpack__(self, **_: Any) -> Any:
        return self.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU, 0


def pack(tensors: list[Tensor]) -> dict[str, Packed]:
    packed = {}
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"expected a pb_utils.Tensor(name, array), not {type(tensor).__name__}")
        array, datatype = tensor._array, tensor._datatype
        if tensor._name in packed:
            raise TritonModelException(f"two tensors are named {tensor._name!r}: give only one")
        data = datatypes.strings(array) if datatype == "BYTES" else array.tobytes()
        packed[tensor._name] = datatype, array.shape, data
    return packed


def unpack(name: str, datatype: str, shape: tuple[int, ...], data: Any) -> Tensor:
    """Its array is writable, and shares memory with no other."""
    tensor = Tensor.__new__(Tensor)
    tensor._name, tensor._datatype = name, datatype
    if datatype == "BYTES":
        tensor._array = np.array(data, object).reshape(shape)
    else:
        dtype = datatypes.bfloat16() if datatype == "BF16" else DTYPES[datatype]
        tensor._array = np.ndarray(shape, dtype, bytearray(data))
    return tensor


def named(tensors: list[Tensor], name: str) -> Tensor | None:
    for tensor in tensors:
        if tensor._name == name:
            return tensor
    return None
