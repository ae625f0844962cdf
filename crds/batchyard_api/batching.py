"""How requests wait, and how they share runs."""

from typing import Annotated

from pydantic import (
    Field,
)

from batchyard_api import quantities
from batchyard_api.fields import (
    Duration,
    Length,
    Scalar,
    Section,
    Size,
    TensorName,
    between,
    one_of,
)

DERIVED_KINDS = (
    "ElementCount",
    "AccumulatedElementCount",
    "AccumulatedElementCountWithZero",
    "MaxElementCountAsShape",
    "ItemShape",
    "ItemShapeFlatten",
)
OnTimeout = Annotated[str, one_of(["Reject", "Demote"])]
Priority = Annotated[int, between(1, 2**63 - 1)]


class Pad(Section):
    axis: str = Field(description="The named axis to pad, such as seq.")
    buckets: list[Length] = Field(
        min_length=1,
        max_length=64,
        description="Rising lengths. A request is padded to the first that holds it, and one "
        "longer than the last runs unpadded.",
    )
    values: dict[str, Scalar] = Field(
        {},
        description="What to pad each input with, by name. The default is 0, or an empty string.",
    )
    untrimmed: list[str] = Field(
        [],
        description="Outputs with a free axis that no input names. Padding cannot be trimmed from "
        "such an axis, so it is returned as the model made it.",
    )


class DerivedInput(Section):
    name: TensorName = Field(description="The input's name in the model file.")
    datatype: Annotated[str, one_of(["INT32", "FP32"])] = Field(description="INT32 or FP32.")
    kind: Annotated[str, one_of(DERIVED_KINDS)] = Field(
        description="ElementCount (the values in each request), AccumulatedElementCount (their "
        "running total), AccumulatedElementCountWithZero (the same after a 0), "
        "MaxElementCountAsShape (zeros, as many as the largest request's values), ItemShape (each "
        "row's shape) or ItemShapeFlatten (those end to end)."
    )
    of: str = Field(description="The input that it describes.")


class Batching(Section):
    max_size: Annotated[
        int, between(1, 2**20, "for no batching, remove batching and rename the batch axis")
    ] = Field(description="The most rows in one run of the model.")
    max_delay: Duration = Field(
        "0",
        description="How long a batch that is not full waits for more requests, such as 2ms. "
        "With 0, an idle model never waits, and batches form while it is busy.",
    )
    split: bool = Field(
        False, description="Whether a request above maxSize is served in pieces or refused."
    )
    merge: bool = Field(
        True,
        description="Whether requests share a run. With false each runs alone, and outputs need "
        "no batch axis.",
    )
    verify: bool = Field(
        True,
        description="Whether to test at load that merging, splitting and padding leave the "
        "model's answers alone.",
    )
    pad: Pad | None = Field(
        None, description="Pads one axis, so that unlike lengths share a batch."
    )
    preferred_sizes: list[Length] = Field(
        [],
        max_length=256,
        description="Numbers of rows at which a batch leaves without waiting out maxDelay.",
    )
    preserve_order: bool = Field(
        False, description="Whether answers leave in the order in which their requests arrived."
    )
    derived_inputs: list[DerivedInput] = Field(
        [],
        max_length=64,
        description="Inputs that the server makes for each batch, so that an ONNX model can tell "
        "where each request's part of a ragged input ends.",
    )

    @property
    def delay_seconds(self) -> float:
        return quantities.seconds(self.max_delay)


class Level(Section):
    priority: Priority = Field(description="The level that this is about.")
    max_requests: Annotated[int, between(1, 2**20)] | None = Field(
        None, description="The most requests that may wait at this level."
    )
    timeout: Duration | None = Field(None, description="Instead of the queue's timeout.")
    on_timeout: OnTimeout | None = Field(None, description="Instead of the queue's onTimeout.")


class Queue(Section):
    max_requests: Annotated[int, between(1, 2**20)] = Field(
        4096, description="The most requests that may wait in one pod."
    )
    max_bytes: Size = Field("256Mi", description="The most tensor data that may wait in one pod.")
    timeout: Duration = Field("60s", description="How long a request may wait for its turn.")
    on_timeout: OnTimeout = Field(
        "Reject",
        description="Reject, or Demote to let a request wait on behind the others of its level.",
    )
    priority_levels: Priority = Field(
        1, description="Levels for a request's priority parameter. 1 runs first."
    )
    default_priority: Priority | None = Field(
        None, description="The level of a request that names none of them. By default, the last."
    )
    levels: list[Level] = Field([], max_length=256, description="Limits for single levels.")
