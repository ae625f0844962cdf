"""Protobuf's encoding, as far as it is needed to pass tensors' bytes by without parsing them."""

from struct import Struct

_VARINT, _SIZED = 0, 2
# A message of very many fields is not worth walking in Python.
_MOST_FIELDS = 256


def opening(number: int, size: int) -> bytes:
    """What comes before the `size` bytes of a field whose number is below 16."""
    encoded = [number << 3 | _SIZED]
    while size > 0x7F:
        encoded.append(size & 0x7F | 0x80)
        size >>= 7
    encoded.append(size)
    return bytes(encoded)


def field(number: int, value: bytes) -> bytes:
    return opening(number, len(value)) + value


def find(data: bytes, number: int, within: slice) -> list[slice]:
    """Where the values of a field with a length lie, in a message that is known to be valid.

    Raises a ValueError for a message that is unusual.
    """
    found: list[slice] = []
    at = within.start
    for _ in range(_MOST_FIELDS):
        if at == within.stop:
            return found
        tag, at = _varint(data, at)
        if tag & 7 not in (_VARINT, _SIZED):
            break
        value, at = _varint(data, at)
        if tag & 7 == _SIZED:
            if tag >> 3 == number:
                found.append(slice(at, at + value))
            at += value
    raise ValueError("the message has too many fields, or one of a rare kind")


def stencil(size: int, holes: list[slice]) -> Struct:
    """Unpacks all but the `holes` from a message of `size` bytes.

    Tags and lengths are outside the holes. So messages that unpack alike have the same fields
    in the same places, and differ only in the values that fill the holes.
    """
    layout, at = "", 0
    for hole in sorted(holes, key=lambda hole: hole.start):
        layout += f"{hole.start - at}s{hole.stop - hole.start}x"
        at = hole.stop
    return Struct(f"{layout}{size - at}s" if at < size else layout)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1
