"""Tensors as raw bytes and as arrays."""

import struct
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from batchyard_api.datatypes import INTEGER_RANGES
from batchyard_api.problems import show
from batchyard_runtime.errors import BadRequestError

Array = npt.NDArray[Any]
Buffer = bytes | memoryview
Data = Any
"""One input of one request: a Buffer in the raw layout or, for BYTES, a list of its elements.

From another model, it is a flat and contiguous array.
"""

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{name: np.dtype(name.lower()) for name in INTEGER_RANGES},
    "FP16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "BYTES": np.dtype(object),
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<I")
WORTH_NOT_COPYING = 16384
"""Below this many bytes, a copy costs less than a view or a separate write."""


def join(parts: Sequence[Data], dtype: np.dtype[Any]) -> Array:
    """`parts` end to end, as one flat array."""
    if len(parts) == 1 and type(parts[0]) is np.ndarray:
        return parts[0]
    if dtype.hasobject:
        return np.array([element for part in parts for element in part], dtype)
    # Joining also aligns the values, which in a request start wherever its header ends.
    return np.frombuffer(b"".join(parts), dtype)


def name_of(dtype: np.dtype[Any]) -> str:
    return _NAMES.get(dtype) or str(dtype)


def size_of(array: Array) -> int:
    """The bytes that it holds, its strings' included."""
    return array.nbytes + (sum(map(len, array.flat)) if array.dtype.hasobject else 0)


def to_raw(array: Array) -> Buffer:
    if array.dtype.hasobject:
        return b"".join([_LENGTH.pack(len(element)) + element for element in array.flat])
    if array.nbytes < WORTH_NOT_COPYING:
        return array.tobytes()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def split_strings(raw: Buffer, count: int, name: str) -> list[bytes]:
    """The `count` elements of a raw BYTES tensor."""
    raw, at = bytes(raw), 0
    elements: list[bytes] = []
    while len(elements) < count and at + _LENGTH.size <= len(raw):
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(raw, at)[0]
        elements.append(raw[start:at])
    if len(elements) != count or at != len(raw):
        raise BadRequestError(
            f"input {show(name)} has {len(raw)} bytes that are not the {count} strings of its "
            "shape: send each as its length in 4 little-endian bytes, then its bytes"
        )
    return elements
