"""The kinds of value that fields hold. Each knows what it expects and how to fix what it got."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    model_validator,
)
from pydantic.alias_generators import to_camel

from batchyard_api import datatypes, quantities, shapes
from batchyard_api.problems import QUOTE_IT, did_you_mean, listing, show

_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
OBJECT_NAME = re.compile(rf"(?=.{{1,253}}$){_LABEL}(?:\.{_LABEL})*")
_AXIS_NAME = re.compile(r"[A-Za-z_]\w{0,62}", re.ASCII)
_LARGEST_AXIS = 2**31 - 1


class Refusal(ValueError):
    """Raised by a field's validator; `found` replaces a value that must not be shown."""

    def __init__(self, expected: str, fix: str, found: str | None = None) -> None:
        super().__init__(f"expected {expected}; {fix}")
        self.expected, self.fix, self.found = expected, fix, found


class Section(BaseModel):
    """A mapping in the manifest. Nothing in it is coerced, and no key is ignored."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        strict=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, raw: Any) -> Any:
        # The API server drops them too, so `batching:` with nothing under it is no `batching`.
        if isinstance(raw, dict):
            return {key: value for key, value in raw.items() if value is not None}
        return raw


def between(lowest: int, highest: int, fix: str = "use a number in that range") -> AfterValidator:
    def check(value: int) -> int:
        if not lowest <= value <= highest:
            raise Refusal(f"a whole number from {lowest} to {highest}", fix)
        return value

    return AfterValidator(check)


def matching(pattern: str | re.Pattern[str], expected: str, fix: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise Refusal(expected, fix)
        return value

    return AfterValidator(check)


def one_of(choices: Sequence[str]) -> AfterValidator:
    def check(value: str) -> str:
        if value not in choices:
            fix = did_you_mean(value, choices, "use one of those")
            raise Refusal(f"one of {listing(choices)}", fix)
        return value

    return AfterValidator(check)


def accepted_by(check: Callable[[str], object]) -> AfterValidator:
    def keep(value: str) -> str:
        check(value)
        return value

    return AfterValidator(keep)


def _datatype(word: str) -> None:
    if word not in datatypes.DATATYPES:
        meant = datatypes.meant_by(word)
        fix = f"did you mean {show(meant)}?" if meant else "use one of those"
        raise Refusal(f"one of {listing(datatypes.DATATYPES)}", fix)


def _axis(axis: object) -> shapes.Axis:
    fix = "write a name, such as seq, for an axis whose length varies"
    if isinstance(axis, bool):
        fix = QUOTE_IT
    elif isinstance(axis, int):
        if axis == shapes.ANY or 1 <= axis <= _LARGEST_AXIS:
            return axis
    elif isinstance(axis, str):
        if _AXIS_NAME.fullmatch(axis) and axis != "None":
            return axis
        if re.fullmatch(r"-?[0-9]+", axis):
            fix = "remove the quotes"
        elif re.search(r"[ ,]", axis):
            fix = "put a comma between axes, and no quotes around the list"
    raise Refusal(f"a length from 1 to {_LARGEST_AXIS}, an axis name, or -1", fix)


def _tensor_name(name: str) -> None:
    if not (0 < len(name) <= 256 and name.isprintable()):
        raise Refusal("1 to 256 printable characters", "use the tensor's name in the model file")


def _duration(value: object) -> object:
    text = "0" if value == 0 and not isinstance(value, bool) else value
    try:
        if isinstance(text, str) and quantities.seconds(text) <= 24 * 3600:
            return text
    except ValueError:
        pass
    raise Refusal(
        "a duration of at most 24h", "write a number and its unit, as in 500us, 2ms or 30s"
    )


def _quantity(value: object) -> str:
    try:
        quantities.amount(str(value))
    except ValueError:
        fix = "write a number and a suffix with no space or B, as in 500m, 256Mi or 2Gi"
        raise Refusal("a quantity as Kubernetes spells it", fix) from None
    return str(value)


def _size(quantity: str) -> None:
    if quantity.endswith("m"):
        fix = f"did you mean {show(quantity[:-1] + 'Mi')}? A small m is a thousandth of a byte"
        raise Refusal("a number of bytes", fix)
    if quantities.amount(quantity) < 1:
        raise Refusal("a number of bytes above 0", "write a size such as 256Mi")


def _scalar(value: object) -> object:
    if not isinstance(value, bool | int | float | str):
        raise Refusal("a number, a string, true or false", "write a single value")
    return value


Datatype = Annotated[str, accepted_by(_datatype)]
Axis = Annotated[shapes.Axis, PlainValidator(_axis, json_schema_input_type=shapes.Axis)]
Shape = Annotated[list[Axis], Field(max_length=shapes.MOST_AXES)]
Length = Annotated[int, between(1, _LARGEST_AXIS)]
TensorName = Annotated[str, accepted_by(_tensor_name)]
Duration = Annotated[str, BeforeValidator(_duration)]
Quantity = Annotated[str, BeforeValidator(_quantity)]
Size = Annotated[Quantity, accepted_by(_size)]
Scalar = Annotated[bool | int | float | str, BeforeValidator(_scalar)]
ObjectName = Annotated[
    str,
    matching(
        OBJECT_NAME,
        "the name of a Kubernetes object",
        "use lower-case letters, digits, - and . only",
    ),
]
