"""A model's inputs and outputs, and made-up requests to warm it up with."""

from typing import Annotated

from pydantic import (
    Field,
)

from batchyard_api import shapes
from batchyard_api.datatypes import DATATYPES
from batchyard_api.fields import Datatype, Length, Section, Shape, TensorName, between, one_of
from batchyard_api.source import InnerPath


class Tensor(Section):
    name: TensorName = Field(description="The tensor's name, in requests and in the model file.")
    datatype: Datatype = Field(description=f"One of {', '.join(DATATYPES)}.")
    shape: Shape = Field(
        description="The whole shape that callers see, such as [batch, seq, 384]. A number is a "
        "fixed length. A name is a free one, equal wherever one request uses it. -1 is free and "
        "unnamed, and [] is a scalar. batch may only come first, and promises that rows are "
        "independent."
    )
    model_shape: Shape | None = Field(
        None,
        description="The whole shape in the model file, batch included, where it differs from "
        "shape. The values keep their order.",
    )

    @property
    def shape_in_model(self) -> shapes.Shape:
        return self.shape if self.model_shape is None else self.model_shape


class Input(Tensor):
    optional: bool = Field(
        False, description="Whether a request may leave it out. An ONNX file needs a default."
    )
    ragged: bool = Field(
        False,
        description="Whether requests share a batch whatever its shape. An ONNX model gets their "
        "values end to end, on one axis.",
    )
    image_layout: Annotated[str, one_of(["NCHW", "NHWC"])] | None = Field(
        None, description="NCHW or NHWC: a hint that image clients read from the model's config."
    )


class Output(Tensor):
    labels: InnerPath | None = Field(
        None,
        description="A text file in the model's folder with one class name a line, for callers "
        "that ask for the best classes.",
    )
    split_like: str | None = Field(
        None,
        description="An input, usually a ragged one. The model returns one value for each of that "
        "input's, end to end, and each caller gets its own in the shape that it sent.",
    )


class WarmUpInput(Section):
    name: TensorName = Field(description="The input's name.")
    shape: Annotated[list[Length], Field(max_length=shapes.MOST_AXES)] = Field(
        description="The whole shape, as a caller would send it."
    )
    random: bool = Field(False, description="Whether to send random values instead of zeros.")
    file: InnerPath | None = Field(
        None, description="A file in the model's folder with the values, in the raw layout."
    )


class WarmUp(Section):
    inputs: list[WarmUpInput] = Field(min_length=1, description="One request's inputs.")
    requests: Annotated[int, between(1, 4096)] = Field(
        1, description="How many such requests make the batch."
    )
    count: Annotated[int, between(1, 10_000)] = Field(
        1, description="How many times each instance runs it."
    )
