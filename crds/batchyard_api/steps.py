"""How one model names others: an ensemble's steps, and the calls of Python code."""

from typing import Annotated

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
)

from batchyard_api.fields import ObjectName, Refusal, Section, TensorName

LATEST = "latest"


def _version(value: object) -> int | str:
    if value == LATEST or (type(value) is int and 1 <= value < 2**63):
        return LATEST if isinstance(value, str) else int(value)
    fix = "write latest" if value == -1 else "write the member's spec.version, with no quotes"
    raise Refusal("a whole number from 1, or latest", fix)


class Member(Section):
    model: ObjectName = Field(description="The metadata.name of a model in the same namespace.")
    version: Annotated[int | str, PlainValidator(_version, json_schema_input_type=int | str)] = (
        Field(1, description="That model's spec.version, or latest to follow it.")
    )

    def accepts(self, version: int) -> bool:
        return self.version in (LATEST, version)


class Step(Member):
    inputs: dict[TensorName, TensorName] = Field(
        description="For each input of the member, the ensemble's tensor that it reads."
    )
    outputs: dict[TensorName, TensorName] = Field(
        description="For each output of the member that is needed, the ensemble's tensor that it "
        "writes."
    )


Called = Annotated[
    Member, BeforeValidator(lambda raw: {"model": raw} if isinstance(raw, str) else raw)
]
