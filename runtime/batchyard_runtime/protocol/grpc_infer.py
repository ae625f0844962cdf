"""A gRPC inference request and its reply, with raw or typed tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2

from batchyard_api import datatypes
from batchyard_api.problems import count, show
from batchyard_runtime import tensors
from batchyard_runtime.errors import BadRequestError
from batchyard_runtime.layout import Slot
from batchyard_runtime.model import Model
from batchyard_runtime.protocol import outputs, parameters
from batchyard_runtime.protocol.outputs import Wanted
from batchyard_runtime.protocol.parameters import FORM
from batchyard_runtime.scheduling.request import Call, Parameters
from batchyard_runtime.tensors import Array, Data

_FORMS = ("raw", "typed", "both")
# What a gRPC client accepts unless it is told otherwise.
_CLIENTS_LIMIT = 4 * 2**20
_TYPED_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


@dataclass(slots=True)
class Plan:
    model: Model
    call: Call
    id: str
    parameters: Parameters
    wanted: list[Wanted]
    form: str | None
    """One of the forms; None is both if clients would accept that much, and otherwise raw."""


def read(model: Model, message: Any) -> tuple[Plan, list[Data]]:
    inputs, raw, asked = list(message.inputs), message.raw_input_contents, list(message.outputs)
    if any("shared_memory_region" in each.parameters for each in (*inputs, *asked)):
        raise BadRequestError(outputs.NO_SHARED_MEMORY)
    settings = _values(message.parameters)
    call = model.call(
        tuple([(each.name, each.datatype, tuple(each.shape)) for each in inputs]),
        tuple([each.name for each in asked]),
        parameters.whole_number(settings, "priority"),
        parameters.whole_number(settings, "timeout"),
    )
    classes = {
        x.name: parameters.whole_number(_values(x.parameters), "classification") for x in asked
    }
    wanted = [outputs.wanted(model, name, classes.get(name, 0)) for name in call.outputs]
    form = _form(settings, wanted) or ("raw" if raw else None)
    plan = Plan(model, call, message.id, parameters.for_model(settings), wanted, form)
    if not raw:
        return plan, [_typed(inputs[slot.position].contents, slot) for slot in call.layout.slots]
    if any(each.contents.ListFields() for each in inputs):
        raise BadRequestError(
            "the request has both raw_input_contents and typed contents: send all inputs one way"
        )
    if len(raw) != len(inputs):
        raise BadRequestError(
            f"the request has {count(len(inputs), 'input')} but {len(raw)} raw_input_contents: "
            "send one for each input, in the same order"
        )
    return plan, [slot.from_raw(raw[slot.position]) for slot in call.layout.slots]


def write(plan: Plan, arrays: list[Array]) -> bytes:
    reply = service_pb2.ModelInferResponse(
        model_name=plan.model.name, model_version=plan.model.version, id=plan.id
    )
    shown = []
    for wanted, array in zip(plan.wanted, arrays, strict=True):
        shown.append(wanted.best_classes(array) if wanted.classes else array)
        reply.outputs.add(name=wanted.name, datatype=wanted.datatype, shape=shown[-1].shape)
        if plan.form != "typed":
            reply.raw_output_contents.append(bytes(tensors.to_raw(shown[-1])))
    raw_only: bytes = reply.SerializeToString()
    if plan.form == "raw" or (plan.form is None and len(raw_only) > _CLIENTS_LIMIT):
        return raw_only
    for output, array in zip(reply.outputs, shown, strict=True):
        if field := _TYPED_FIELDS.get(output.datatype):
            getattr(output.contents, field).extend(array.ravel().tolist())
    typed: bytes = reply.SerializeToString()
    return raw_only if plan.form is None and len(typed) > _CLIENTS_LIMIT else typed


def _values(given: Mapping[str, Any]) -> dict[str, object]:
    return {name: value for name, each in given.items() for _, value in each.ListFields()}


def _form(settings: Mapping[str, object], wanted: list[Wanted]) -> str | None:
    form = settings.get(FORM)
    if form is None:
        return None
    if not isinstance(form, str) or form not in _FORMS:
        raise BadRequestError(f"the parameter {FORM} is {show(form)}: send raw, typed or both")
    for each in wanted:
        if form == "typed" and each.datatype not in _TYPED_FIELDS:
            raise BadRequestError(
                f"output {show(each.name)} is {each.datatype}, which has no typed contents: "
                f"set {FORM} to raw or both"
            )
    return form


def _typed(contents: Any, slot: Slot) -> Data:
    name, datatype = show(slot.tensor.name), slot.tensor.datatype
    field = _TYPED_FIELDS.get(datatype)
    filled = {descriptor.name: values for descriptor, values in contents.ListFields()}
    if filled.keys() - {field} or (slot.count and not filled):
        place = f"contents.{field} or " if field else ""
        raise BadRequestError(
            f"input {name} has {' and '.join(filled) or 'no values'}, but is {datatype}: "
            f"send its values in {place}raw_input_contents"
        )
    values = filled.get(field, ())
    slot.check_count(len(values))
    if slot.dtype.hasobject:
        return list(values)
    array = np.asarray(values)
    if datatype in datatypes.INTEGER_RANGES and slot.dtype.itemsize < 4 and slot.count:
        for value in int(array.min()), int(array.max()):
            if not datatypes.holds(datatype, value):
                raise BadRequestError(
                    f"input {name} has {value}, which is out of range for {datatype}: "
                    f"it holds {datatypes.values_of(datatype)}"
                )
    return np.asarray(values, slot.dtype).tobytes()
