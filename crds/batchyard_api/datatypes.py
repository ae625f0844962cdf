"""The protocol's thirteen datatypes and the values that each can hold."""

from batchyard_api.problems import closest

INTEGER_RANGES = {
    **{f"UINT{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
}
LARGEST_FLOATS = {
    "FP16": 65504.0,
    "BF16": 3.3895313892515355e38,
    "FP32": 3.4028234663852886e38,
    "FP64": 1.7976931348623157e308,
}
DATATYPES = ("BOOL", *INTEGER_RANGES, *LARGEST_FLOATS, "BYTES")

# What NumPy, PyTorch, ONNX and Triton's configs call them.
_OTHER_NAMES = {
    "STRING": "BYTES",
    "STR": "BYTES",
    "OBJECT": "BYTES",
    "BOOLEAN": "BOOL",
    "INT": "INT32",
    "LONG": "INT64",
    "HALF": "FP16",
    "FLOAT16": "FP16",
    "BFLOAT16": "BF16",
    "FLOAT": "FP32",
    "FLOAT32": "FP32",
    "DOUBLE": "FP64",
    "FLOAT64": "FP64",
}


def meant_by(word: str) -> str | None:
    """The datatype that someone who wrote `word` most likely meant."""
    word = word.upper().removeprefix("TYPE_")
    swapped = [name for name in DATATYPES if sorted(name) == sorted(word)]
    match = swapped[0] if swapped else closest(word, [*DATATYPES, *_OTHER_NAMES])
    return match and _OTHER_NAMES.get(match, match)


def holds(datatype: str, value: object) -> bool:
    if datatype == "BYTES":
        return isinstance(value, str)
    if datatype == "BOOL":
        return isinstance(value, int) and value in (0, 1)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    if datatype in LARGEST_FLOATS:
        return abs(value) <= LARGEST_FLOATS[datatype]
    lowest, highest = INTEGER_RANGES[datatype]
    return isinstance(value, int) and lowest <= value <= highest


def values_of(datatype: str) -> str:
    """What `datatype` holds, for a message."""
    if datatype in INTEGER_RANGES:
        lowest, highest = INTEGER_RANGES[datatype]
        return f"whole numbers from {lowest} to {highest}"
    if datatype in LARGEST_FLOATS:
        return f"numbers from {-LARGEST_FLOATS[datatype]:g} to {LARGEST_FLOATS[datatype]:g}"
    return "true or false" if datatype == "BOOL" else "strings"
