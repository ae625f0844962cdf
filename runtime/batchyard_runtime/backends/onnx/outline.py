"""An ONNX file without its weights.

`onnx.load` needs twice the file's size in memory, and holds the interpreter (and with it the health
probes) for seconds on a large model. Stepping over the weights needs neither.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

_SMALL = 4096
_DEEPEST = 100
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5


def load(path: Path) -> onnx.ModelProto:
    """Raises DecodeError if the file is not a protobuf message, or is cut short."""
    if not path.stat().st_size:
        raise DecodeError("the file is empty")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        kept = _without_weights(data, 0, len(data), onnx.ModelProto.DESCRIPTOR, 0)
    return onnx.ModelProto.FromString(kept)


def _without_weights(data: mmap.mmap, at: int, end: int, message: Any, depth: int) -> bytes:
    if depth > _DEEPEST:
        raise DecodeError("it is nested too deeply")
    kept = []
    for number, start, content, stop in _fields(data, at, end):
        field = message.fields_by_number.get(number)
        if stop - content < _SMALL:
            kept.append(data[start:stop])
        elif field and field.message_type:
            inner = _without_weights(data, content, stop, field.message_type, depth + 1)
            kept += [_encoded(number << 3 | _SIZED), _encoded(len(inner)), inner]
        elif field and message.name != "TensorProto":
            kept.append(data[start:stop])
    return b"".join(kept)


def _fields(data: mmap.mmap, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where it starts, where its content starts and where it stops."""
    while at < end:
        start = at
        tag, at = _varint(data, at, end)
        if tag & 7 == _SIZED:
            size, at = _varint(data, at, end)
        elif tag & 7 == _VARINT:
            size = _varint(data, at, end)[1] - at
        else:
            size = {_FIXED64: 8, _FIXED32: 4}.get(tag & 7, -1)
        if size < 0 or tag < 8 or at + size > end:
            raise DecodeError(f"it is cut short or damaged at byte {start}")
        yield tag >> 3, start, at, at + size
        at += size


def _varint(data: mmap.mmap, at: int, end: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : min(at + 10, end)]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise DecodeError(f"it is cut short or damaged at byte {at}")


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)
