"""Triton's datatypes, by name and by number, and NumPy's for each."""

import struct
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

# In the order of Triton's numbers, which start at 1. BF16 follows; NumPy itself has no such type.
_TYPES: dict[str, type] = {
    "BOOL": np.bool_,
    **{f"UINT{bits}": np.dtype(f"uint{bits}").type for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}").type for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}").type for bits in (16, 32, 64)},
    "BYTES": np.object_,
}
NUMBERS = {name: number for number, name in enumerate([*_TYPES, "BF16"], 1)}
DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(each) for name, each in _TYPES.items()}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
TRITON_STRING_TO_NUMPY = {
    f"TYPE_{name.replace('BYTES', 'STRING')}": each for name, each in _TYPES.items()
} | {"TYPE_BOOL": bool}
_LENGTH = struct.Struct("<I")


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def name_of(dtype: np.dtype[Any]) -> str | None:
    if dtype.kind in "SUT":
        return "BYTES"
    return "BF16" if dtype.name == "bfloat16" else NAMES.get(dtype)


def strings(array: Array) -> list[bytes]:
    """Its elements as bytes. As in Triton, anything else becomes its `str` in UTF-8."""
    return [
        bytes(each) if isinstance(each, bytes) else str(each).encode()
        for each in array.ravel().tolist()
    ]


def triton_string_to_numpy(triton_type_string: str) -> type:
    if triton_type_string == "TYPE_BF16":
        return bfloat16().type
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type | None:
    return dict(enumerate(_TYPES.values(), 1)).get(data_type)


def numpy_to_triton_type(data_type: npt.DTypeLike) -> int | None:
    return NUMBERS.get(name_of(np.dtype(data_type)) or "")


def serialize_byte_tensor(input_tensor: Array) -> bytes | None:
    if name_of(input_tensor.dtype) != "BYTES":
        return None
    return b"".join([_LENGTH.pack(len(each)) + each for each in strings(input_tensor)])


def deserialize_bytes_tensor(encoded_tensor: Any) -> Array:
    raw, at, elements = bytes(encoded_tensor), 0, list[bytes]()
    while at < len(raw):
        (length,) = _LENGTH.unpack_from(raw, at)
        elements += struct.unpack_from(f"{length}s", raw, at + _LENGTH.size)
        at += _LENGTH.size + length
    return np.array(elements, object)


def text(value: object) -> str:
    """Triton takes bytes wherever it takes a string, and a BYTES tensor's elements are bytes."""
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    return str(value)
