"""DLPack on the CPU. NumPy does the work, apart from BF16, which passes through it as UINT16."""

import ctypes
from typing import Any

import numpy as np

from batchyard_runtime.backends.python.worker.link import TritonModelException
from batchyard_runtime.backends.python.worker.utils.datatypes import Array, bfloat16

CPU = 1
_PINNED = 3
_UINT, _BFLOAT = 1, 4

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Head(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


class _Holder:
    """NumPy takes only objects that make a capsule, not the capsule itself."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU, 0


def to_capsule(array: Array, datatype: str) -> Any:
    if datatype == "BYTES":
        raise TritonModelException("DLPack has no type for strings: use as_numpy()")
    if datatype != "BF16":
        return array.__dlpack__()
    capsule = array.view(np.uint16).__dlpack__()
    _head(capsule).type_code = _BFLOAT
    return capsule


def to_array(source: Any) -> Array:
    if isinstance(source, np.ndarray):
        return source
    capsule = source.__dlpack__() if hasattr(source, "__dlpack__") else source
    head = _head(capsule)
    if head.device_type not in (CPU, _PINNED):
        raise TritonModelException(
            "tensors on a GPU cannot leave a Python model: move it to the CPU first, as .cpu() does"
        )
    if head.type_code != _BFLOAT:
        return np.from_dlpack(_Holder(capsule))
    head.type_code = _UINT
    return np.from_dlpack(_Holder(capsule)).view(bfloat16())


def _head(capsule: object) -> _Head:
    try:
        return _Head.from_address(_pointer(capsule, b"dltensor"))
    except ValueError:
        raise TritonModelException(
            "from_dlpack takes an object with __dlpack__, or a DLPack capsule that is still unused"
        ) from None
