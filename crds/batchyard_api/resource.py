"""The fields of an InferenceModel. Their descriptions are what `kubectl explain` prints."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field

from batchyard_api import API_VERSION, KIND, locations, quantities, shapes
from batchyard_api.datatypes import DATATYPES
from batchyard_api.fields import (
    Datatype,
    Duration,
    Length,
    ObjectName,
    Refusal,
    Scalar,
    Section,
    Shape,
    Size,
    TensorName,
    accepted_by,
    between,
    matching,
    one_of,
)
from batchyard_api.pod import Gpu, Key, LabelValue, Pod, Resources
from batchyard_api.problems import did_you_mean, show

# A Service's name stops at 63 characters, and a revision's objects add a suffix.
LONGEST_NAME = 50
MOST_TENSORS = 1024


def _format(name: str) -> None:
    if name in ("python", "savedmodel", "ensemble", "group"):
        raise Refusal("onnx", f"this release does not serve {name}; export the model to ONNX")
    if name != "onnx":
        raise Refusal("onnx", did_you_mean(name[:4], ["onnx"], "export the model to ONNX"))


def _name(name: str) -> None:
    if len(name) > LONGEST_NAME or not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name):
        usable = re.sub(r"[^a-z0-9]+", "-", name.lower()).lstrip("-0123456789")
        usable = usable[:LONGEST_NAME].rstrip("-") or "model"
        raise Refusal(
            f"at most {LONGEST_NAME} lower-case letters, digits and -, starting with a letter, "
            "because it names a Service",
            f"use {show(usable)}; callers keep their name for it with spec.modelName: {show(name)}",
        )


def _inner_path(path: str) -> None:
    if not locations.stays_inside(path):
        raise Refusal("a file's path inside the model's folder", 'remove any leading / and ".."')


Uri = Annotated[str, accepted_by(locations.parse)]
InnerPath = Annotated[str, accepted_by(_inner_path)]
Sha256 = Annotated[
    str,
    matching(r"[0-9a-fA-F]{64}", "64 hexadecimal digits", "paste the digest that sha256sum prints"),
    AfterValidator(str.lower),
]


class ExtraFile(Section):
    path: InnerPath = Field(description="Where the file goes, relative to the model file.")
    uri: Uri = Field(description="Where the file is, in any form that source.uri takes.")
    sha256: Sha256 | None = Field(None, description="The file's SHA-256, checked at every load.")


class Source(Section):
    uri: Uri = Field(
        description=f"An ONNX file, or a folder that holds {locations.MODEL_FILE}: "
        f"{', '.join(locations.SCHEMES.values())} or, outside a cluster, a path relative to the "
        "manifest. Weights in external data files are taken from beside it."
    )
    sha256: Sha256 | None = Field(
        None, description="The ONNX file's SHA-256, checked at every load."
    )
    files: list[ExtraFile] = Field(
        [], max_length=256, description="Files from elsewhere to lay beside the model file."
    )
    secret_name: ObjectName | None = Field(
        None, description="A Secret whose keys become the pod's variables, such as HF_TOKEN."
    )

    @property
    def locations(self) -> list[locations.Location]:
        """The model's location, then those of `files`."""
        return [locations.parse(uri) for uri in (self.uri, *(file.uri for file in self.files))]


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
        False, description="Whether a request may leave it out. The model file needs a default."
    )


class Output(Tensor):
    labels: InnerPath | None = Field(
        None,
        description="A text file beside the model with one class name a line, for callers that "
        "ask for the best classes.",
    )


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

    @property
    def delay_seconds(self) -> float:
        return quantities.seconds(self.max_delay)


class Queue(Section):
    max_requests: Annotated[int, between(1, 2**20)] = Field(
        4096, description="The most requests that may wait in one pod."
    )
    max_bytes: Size = Field("256Mi", description="The most tensor data that may wait in one pod.")
    timeout: Duration = Field("60s", description="How long a request may wait for its turn.")
    priority_levels: Annotated[int, between(1, 64)] = Field(
        1,
        description="Levels for a request's priority parameter. 1 runs first, and a request "
        "without one runs last.",
    )


class Onnx(Section):
    threads: Annotated[int, between(1, 1024, "to follow the CPU limit, remove it")] | None = Field(
        None,
        description="CPU threads that one run may use. By default all instances together use as "
        "many as the container is allowed cores.",
    )
    provider_options: dict[str, Scalar] = Field(
        {},
        description="Options for ONNX Runtime's CUDA provider, such as gpu_mem_limit or "
        "cudnn_conv_algo_search.",
    )


class Spec(Section):
    format: Annotated[str, accepted_by(_format)] = Field(description="The kind of model: onnx.")
    model_name: (
        Annotated[
            str,
            matching(
                r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,252}",
                "a name that fits in a URL's path",
                "use letters, digits, _, ., + and - only",
            ),
        ]
        | None
    ) = Field(None, description="The name that callers use. The default is metadata.name.")
    version: Annotated[int, between(1, 2**63 - 1)] = Field(
        1, description="The version that callers see and may ask for."
    )
    source: Source = Field(description="Where the model's files are.")
    inputs: list[Input] = Field(
        min_length=1, max_length=MOST_TENSORS, description="The tensors that callers send."
    )
    outputs: list[Output] = Field(
        min_length=1, max_length=MOST_TENSORS, description="The tensors that callers get back."
    )
    max_lengths: dict[str, Length] = Field(
        {}, description="The longest that a named axis may be, such as {seq: 512}."
    )
    batching: Batching | None = Field(
        None, description="How requests share runs. Present exactly when inputs have a batch axis."
    )
    queue: Queue = Field(
        default_factory=Queue, description="Limits on waiting requests, past which they get 503."
    )
    instances: Annotated[int, between(1, 256)] | None = Field(
        None, description="Runs at once in one pod. The default is 1, or one for each GPU."
    )
    onnx: Onnx = Field(default_factory=Onnx, description="Settings for ONNX Runtime.")
    replicas: Annotated[int, between(0, 2**31 - 1)] = Field(
        1, description="The number of pods. kubectl scale and autoscalers set it."
    )
    gpu: Gpu | None = Field(None, description="The GPUs of each pod. Without it, pods use the CPU.")
    resources: Resources = Field(
        default_factory=Resources, description="The CPU, memory and disk of each pod."
    )
    pod: Pod = Field(default_factory=Pod, description="Settings passed on to the pods.")

    @property
    def gpu_count(self) -> int:
        return self.gpu.count if self.gpu else 0

    @property
    def instance_count(self) -> int:
        return self.instances or self.gpu_count or 1

    @property
    def input_axes(self) -> list[str]:
        """The names of the inputs' axes, each once."""
        axes = (axis for tensor in self.inputs for axis in tensor.shape)
        return list(dict.fromkeys(axis for axis in axes if isinstance(axis, str)))


class Metadata(Section):
    model_config = ConfigDict(extra="ignore")

    name: Annotated[str, accepted_by(_name)]
    namespace: ObjectName | None = None
    labels: dict[Key, LabelValue] = Field({})
    annotations: dict[Key, str] = Field({})


class InferenceModel(Section):
    api_version: Annotated[str, one_of([API_VERSION])]
    kind: Annotated[str, one_of([KIND])]
    metadata: Metadata
    spec: Spec
    status: Any = Field(None, exclude=True)

    @property
    def model_name(self) -> str:
        return self.spec.model_name or self.metadata.name
