"""Durations (`2ms`) and quantities (`256Mi`), as Kubernetes spells them."""

import re
from decimal import Decimal

_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_DURATION_PART = re.compile(f"({_NUMBER})({'|'.join(_SECONDS)})")
_DURATION = re.compile(f"(?:{_DURATION_PART.pattern}){{1,6}}")
_FACTORS = {
    "": Decimal(1),
    **{suffix: Decimal(1000) ** -power for power, suffix in enumerate("mun", 1)},
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate("kMGTPE", 1)},
    **{f"{suffix}i": Decimal(1024) ** power for power, suffix in enumerate("KMGTPE", 1)},
}
_QUANTITY = re.compile(f"({_NUMBER})(?:([eE][-+]?[0-9]{{1,2}})|({'|'.join(_FACTORS)}))")


def seconds(duration: str) -> float:
    if duration != "0" and not _DURATION.fullmatch(duration):
        raise ValueError(f"not a duration: {duration!r}")
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(duration))


def amount(quantity: str) -> Decimal:
    match = _QUANTITY.fullmatch(quantity)
    if not match:
        raise ValueError(f"not a quantity: {quantity!r}")
    number, exponent, suffix = match.groups("")
    return Decimal(number + exponent) * _FACTORS[suffix]


def spell_bytes(size: int) -> str:
    """`size` for a message, such as `1048576 bytes (1 MiB)`."""
    return f"{size} bytes ({size / 2**20:.4g} MiB)" if size >= 2**20 else f"{size} bytes"
