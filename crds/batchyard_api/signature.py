"""Compares a spec with the inputs and outputs that its model file declares."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from batchyard_api import shapes
from batchyard_api.datatypes import DATATYPES
from batchyard_api.problems import FieldPath, Problem, did_you_mean, listing, printable, show
from batchyard_api.resource import Spec
from batchyard_api.shapes import BATCH, is_free
from batchyard_api.tensors import Input, Output, Tensor


@dataclass(frozen=True)
class Port:
    """One input or output of a model file."""

    datatype: str
    """One of the protocol's datatypes, or else a few words on what it is."""
    shape: shapes.Shape | None
    """None if the file does not say."""
    has_default: bool = False


@dataclass(frozen=True)
class Signature:
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]


def compare(spec: Spec, signature: Signature) -> list[Problem]:
    problems = [*_defaults(spec, signature), *_derived(spec, signature)]
    for side in ("inputs", "outputs"):
        ports: Mapping[str, Port] = getattr(signature, side)
        tensors: list[Tensor] = getattr(spec, side)
        spare = ports.keys() - {tensor.name for tensor in tensors}
        for index, tensor in enumerate(tensors):
            path = ("spec", side, index)
            if port := ports.get(tensor.name):
                problems += _differences(path, tensor, port, spec)
            else:
                expected = f"one of the model file's {side}: {listing(ports)}"
                fix = did_you_mean(tensor.name, sorted(spare), "use one of those, or remove it")
                problems.append(Problem((*path, "name"), show(tensor.name), expected, fix))
    return problems


def _defaults(spec: Spec, signature: Signature) -> Iterator[Problem]:
    declared = {tensor.name: index for index, tensor in enumerate(spec.inputs)}
    derived = {each.name for each in spec.batching.derived_inputs} if spec.batching else ()
    for name, port in signature.inputs.items():
        if port.has_default or name in derived:
            continue
        expected = f"input {show(name)} in every request: the model file has no default for it"
        if name not in declared:
            shape = _as_spec(port.shape or [], batched=spec.batching is not None)
            fix = f"add {{name: {show(name)}, datatype: {port.datatype}, shape: {shape}}}"
            yield Problem(("spec", "inputs"), f"no {show(name)}", expected, fix)
        elif spec.inputs[declared[name]].optional:
            path = ("spec", "inputs", declared[name], "optional")
            yield Problem(path, "true", expected, "remove optional")


def _derived(spec: Spec, signature: Signature) -> Iterator[Problem]:
    for index, each in enumerate(spec.batching.derived_inputs if spec.batching else []):
        port = signature.inputs.get(each.name)
        if not port or port.datatype != each.datatype:
            inputs = (f"{show(name)} ({at.datatype})" for name, at in signature.inputs.items())
            yield Problem(
                ("spec", "batching", "derivedInputs", index),
                f"{show(each.name)} ({each.datatype})",
                f"one of the model file's inputs: {', '.join(inputs)}",
                "use its name and datatype",
            )


def _differences(path: FieldPath, tensor: Tensor, port: Port, spec: Spec) -> Iterator[Problem]:
    name = show(tensor.name)
    if port.datatype not in DATATYPES:
        yield Problem(
            (*path, "name"),
            f"{name}, which in the model file is {port.datatype}",
            "a tensor of one of the protocol's datatypes",
            "export the model again with a plain tensor there"
            + (", or leave this output out" if path[1] == "outputs" else ""),
        )
        return
    if tensor.datatype != port.datatype:
        expected = f"{port.datatype}, as {name} has in the model file"
        yield Problem((*path, "datatype"), tensor.datatype, expected, f"write {port.datatype}")
    if isinstance(tensor, Output) and tensor.split_like:
        return
    if isinstance(tensor, Input) and tensor.ragged:
        if port.shape is not None and (len(port.shape) != 1 or not is_free(port.shape[0])):
            found = f"true, but {name} is {printable(shapes.spell(port.shape))} in the model file"
            expected = "one free axis there, along which the requests' values are joined"
            yield Problem((*path, "ragged"), found, expected, "remove ragged, or export it again")
    elif port.shape is not None and (fix := _shape_fix(tensor, port.shape, spec)):
        yield Problem(
            (*path, "shape" if tensor.model_shape is None else "modelShape"),
            f"{shapes.spell(tensor.shape_in_model)} for {name}",
            f"a shape that fits the model file's {printable(shapes.spell(port.shape))}",
            fix,
        )


def _shape_fix(tensor: Tensor, in_file: shapes.Shape, spec: Spec) -> str | None:
    ours, batched = tensor.shape_in_model, shapes.has_batch(tensor.shape)
    one_row = spec.batching is not None and spec.batching.max_size == 1
    if batched and not (in_file and (is_free(in_file[0]) or (one_row and in_file[0] == 1))):
        return (
            "export the model again with a free first axis; or remove batching, and write each "
            "shape as the file has it"
        )
    theirs = _as_spec(in_file, batched=batched)
    if len(ours) != len(in_file):
        unnamed = [shapes.ANY if is_free(axis) else axis for axis in in_file[batched:]]
        if shapes.can_reshape(tensor.shape[batched:], unnamed):
            return f"write {theirs}; or keep this shape for callers, and set modelShape: {theirs}"
        return f"write {theirs}"
    # Callers choose the length of an input's free axis, and of an output's that is named after it.
    chosen = {*spec.input_axes, *([shapes.ANY] if tensor in spec.inputs else [])} - {BATCH}
    for axis, fixed in zip(ours, in_file, strict=True):
        if not is_free(fixed) and axis != fixed and (axis in chosen or not is_free(axis)):
            again = ", or export the model again with that axis free" if is_free(axis) else ""
            if isinstance(tensor, Output):
                again += "; if the file is wrong about that axis, write -1 for it"
            return f"write {theirs}{again}"
    return None


def _as_spec(in_file: shapes.Shape, *, batched: bool) -> str:
    """A model file's shape as a manifest would spell it."""

    def axis_at(place: int, axis: shapes.Axis) -> shapes.Axis:
        if place == 0 and batched:
            return BATCH
        if isinstance(axis, int):
            return axis
        # Short names such as N are booleans to kubectl, and exporters also write expressions.
        usable = axis.isascii() and axis.isidentifier() and len(axis) > 2 and axis != BATCH
        return axis if usable else shapes.ANY

    return shapes.spell([axis_at(place, axis) for place, axis in enumerate(in_file)])
