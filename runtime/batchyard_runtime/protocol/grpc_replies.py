"""The reply to a gRPC inference request, put together from parts that are built once per shape."""

from collections.abc import Mapping

from tritonclient.grpc import service_pb2

from batchyard_api.problems import show
from batchyard_api.shapes import Sizes
from batchyard_runtime import tensors
from batchyard_runtime.errors import BadRequestError
from batchyard_runtime.model import Model
from batchyard_runtime.protocol import grpc_wire
from batchyard_runtime.protocol.outputs import Wanted
from batchyard_runtime.protocol.parameters import FORM
from batchyard_runtime.tensors import Array, Buffer

TYPED_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}
PACKED_AS_RAW = {"FP32": 6, "FP64": 7}
"""The numbers of the typed fields that hold the same bytes as the raw form."""

_FORMS = ("raw", "typed", "both")
# What a gRPC client accepts unless it is told otherwise.
_CLIENTS_LIMIT = 4 * 2**20
_MOST_SHAPES = 16
_ID, _OUTPUTS, _RAW_OUTPUTS, _CONTENTS = 3, 5, 6, 5

# By shape and size: a tensor's description, and all that comes before its raw bytes.
_Heads = dict[tuple[Sizes, int], tuple[bytes, bytes]]


class Writer:
    """Writes the replies to like requests.

    Each output's raw bytes follow its description: protobuf lets repeated fields take turns.
    """

    __slots__ = ("_form", "_opening", "_outputs")

    def __init__(
        self, model: Model, wanted: list[Wanted], settings: Mapping[str, object], *, raw: bool
    ) -> None:
        # None is both forms if clients would accept that much, and otherwise raw.
        self._form = _form(settings, wanted) or ("raw" if raw else None)
        named = service_pb2.ModelInferResponse(model_name=model.name, model_version=model.version)
        self._opening: bytes = named.SerializeToString()
        self._outputs: list[tuple[Wanted, _Heads]] = [(each, {}) for each in wanted]

    def write(self, request_id: str, arrays: list[Array]) -> bytes:
        opening, form = self._opening, self._form
        if request_id:
            opening += grpc_wire.field(_ID, request_id.encode())
        parts: list[Buffer] = [opening]
        shown = []
        for index, (wanted, heads) in enumerate(self._outputs):
            array = wanted.best_classes(arrays[index]) if wanted.classes else arrays[index]
            raw = tensors.to_raw(array)
            key = array.shape, len(raw)
            described, head = heads.get(key) or _describe(wanted, key, heads)
            parts += head, raw
            if form != "raw":
                shown.append((wanted.datatype, described, array, raw))
        if form == "raw" or (form is None and sum(map(len, parts)) > _CLIENTS_LIMIT):
            return b"".join(parts)
        typed: list[Buffer] = [opening]
        for datatype, described, array, raw in shown:
            typed.append(grpc_wire.field(_OUTPUTS, described + _contents(datatype, array, raw)))
            if form != "typed":
                typed += grpc_wire.opening(_RAW_OUTPUTS, len(raw)), raw
        return b"".join(parts if form is None and sum(map(len, typed)) > _CLIENTS_LIMIT else typed)


def _describe(wanted: Wanted, key: tuple[Sizes, int], heads: _Heads) -> tuple[bytes, bytes]:
    shape, size = key
    described = service_pb2.ModelInferResponse.InferOutputTensor(
        name=wanted.name, datatype=wanted.datatype, shape=shape
    ).SerializeToString()
    if len(heads) >= _MOST_SHAPES:
        heads.clear()
    head = grpc_wire.field(_OUTPUTS, described) + grpc_wire.opening(_RAW_OUTPUTS, size)
    heads[key] = described, head
    return described, head


def _contents(datatype: str, array: Array, raw: Buffer) -> bytes:
    if number := PACKED_AS_RAW.get(datatype):
        return grpc_wire.field(_CONTENTS, grpc_wire.opening(number, len(raw)) + raw)
    if datatype not in TYPED_FIELDS:
        return b""
    contents = service_pb2.InferTensorContents()
    getattr(contents, TYPED_FIELDS[datatype]).extend(array.ravel().tolist())
    return grpc_wire.field(_CONTENTS, contents.SerializeToString())


def _form(settings: Mapping[str, object], wanted: list[Wanted]) -> str | None:
    form = settings.get(FORM)
    if form is None:
        return None
    if not isinstance(form, str) or form not in _FORMS:
        raise BadRequestError(f"the parameter {FORM} is {show(form)}: send raw, typed or both")
    for each in wanted:
        if form == "typed" and each.datatype not in TYPED_FIELDS:
            raise BadRequestError(
                f"output {show(each.name)} is {each.datatype}, which has no typed contents: "
                f"set {FORM} to raw or both"
            )
    return form
