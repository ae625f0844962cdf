"""Rules for the batch axis, for padding and for ragged inputs."""

import itertools
from collections.abc import Iterator

from batchyard_api import datatypes, shapes
from batchyard_api.batching import Pad
from batchyard_api.problems import FieldPath, Problem, did_you_mean, listing, show
from batchyard_api.resource import Spec
from batchyard_api.rules.registry import INPUT_AXES, each_tensor, repeats, rule, unknown_axis
from batchyard_api.shapes import BATCH, spell
from batchyard_api.tensors import Tensor

_PAD = ("spec", "batching", "pad")


@rule("batching", "inputs.*.shape.0")
def _batching_matches_inputs(spec: Spec) -> Iterator[Problem]:
    batched = [tensor for tensor in spec.inputs if BATCH in tensor.shape]
    if spec.batching and not batched:
        yield Problem(
            ("spec", "batching"),
            "batching, but no input has a batch axis",
            "batch as the first axis of every input and output",
            f"write {_with_batch(spec.inputs[0])} for {show(spec.inputs[0].name)}, and likewise "
            "for the others; or remove batching",
        )
    if not spec.batching and batched:
        yield Problem(
            ("spec", "batching"),
            "nothing",
            f"batching, because input {show(batched[0].name)} has a batch axis",
            "add batching: {maxSize: 64}; or rename the axis, if rows depend on each other",
        )


@rule("batching.merge", "batching.split")
def _every_tensor_has_batch(spec: Spec) -> Iterator[Problem]:
    batching = spec.batching
    if not batching or not any(BATCH in tensor.shape for tensor in spec.inputs):
        return
    sides = ("inputs", "outputs") if batching.merge or batching.split else ("inputs",)
    for path, tensor in each_tensor(spec, *sides):
        if BATCH not in tensor.shape:
            other_way = "remove batching and rename the batch axis"
            if path[1] == "outputs":
                other_way = "set batching.merge: false, without split, to run each request alone"
            yield Problem(
                (*path, "shape", 0) if tensor.shape else (*path, "shape"),
                f"{spell(tensor.shape)} for {show(tensor.name)}",
                "batch as the first axis, so that each row belongs to one caller",
                f"write {_with_batch(tensor)}; or {other_way}",
            )


@rule("python.looseShapes", "batching.merge", "batching.split")
def _loose_shapes_run_alone(spec: Spec) -> Iterator[Problem]:
    if spec.python.loose_shapes and spec.batching and (spec.batching.merge or spec.batching.split):
        yield Problem(
            ("spec", "python", "looseShapes"),
            f"true, with batching.{'merge' if spec.batching.merge else 'split'}",
            "exact shapes, so that each row belongs to one caller",
            "remove it; or set batching.merge: false, without split, to run each request alone",
        )


def _with_batch(tensor: Tensor) -> str:
    shape = tensor.shape
    replaces_first = bool(shape) and (shape[0] == 1 or shapes.is_free(shape[0]))
    options = [[BATCH, *shape[1:]]] * replaces_first + [[BATCH, *shape]]
    return " or ".join(map(spell, options))


@rule("batching", "inputs.*.shape.0")
def _no_batch_from_nowhere(spec: Spec) -> Iterator[Problem]:
    if spec.batching or BATCH in spec.input_axes:
        return
    for path, tensor in each_tensor(spec, "outputs"):
        if shapes.has_batch(tensor.shape):
            yield Problem(
                (*path, "shape"),
                spell(tensor.shape),
                "no batch axis, because no input has one",
                "rename the axis; or start every input with batch and add batching",
            )


def _pad(spec: Spec) -> Pad | None:
    """The padding, if its axis is one that can be padded."""
    pad = spec.batching and spec.batching.pad
    return pad if pad and pad.axis != BATCH and pad.axis in spec.input_axes else None


@rule(INPUT_AXES)
def _pad_axis(spec: Spec) -> Iterator[Problem]:
    if spec.batching and spec.batching.pad and not _pad(spec):
        yield unknown_axis((*_PAD, "axis"), spec.batching.pad.axis, spec)


@rule()
def _pad_buckets(spec: Spec) -> Iterator[Problem]:
    if not (spec.batching and (pad := spec.batching.pad)):
        return
    path, found = (*_PAD, "buckets"), spell(pad.buckets)
    if any(a >= b for a, b in itertools.pairwise(pad.buckets)):
        yield Problem(path, found, "rising lengths", f"write {spell(sorted(set(pad.buckets)))}")
    longest = spec.max_lengths.get(pad.axis)
    if longest and max(pad.buckets) > longest:
        fitting = sorted({min(bucket, longest) for bucket in pad.buckets})
        expected = f"none above maxLengths.{pad.axis}, which is {longest}"
        yield Problem(path, found, expected, f"write {spell(fitting)}, or raise the limit")


@rule(INPUT_AXES, "inputs.*.name", "inputs.*.datatype", "batching.pad.axis")
def _pad_values(spec: Spec) -> Iterator[Problem]:
    if not (pad := _pad(spec)):
        return
    padded = {tensor.name: tensor.datatype for tensor in spec.inputs if pad.axis in tensor.shape}
    for name, value in pad.values.items():
        path = (*_PAD, "values", name)
        if name not in padded:
            expected = f"an input with the axis {pad.axis}: {listing(padded)}"
            yield Problem(path, show(name), expected, did_you_mean(name, padded, "remove it"))
        elif not datatypes.holds(padded[name], value):
            expected = f"a value of {padded[name]}: {datatypes.values_of(padded[name])}"
            yield Problem(path, show(value), expected, "use the value that the model ignores")


@rule(INPUT_AXES, "outputs.*.shape.*", "outputs.*.name", "batching.pad.axis")
def _pad_can_be_trimmed(spec: Spec) -> Iterator[Problem]:
    if not (pad := _pad(spec)):
        return
    known = set(spec.input_axes)
    loose = {}
    for path, tensor in each_tensor(spec, "outputs"):
        if any(shapes.is_free(axis) and axis not in known for axis in tensor.shape):
            loose[tensor.name] = path, tensor
    for name, (path, tensor) in loose.items():
        if name not in pad.untrimmed:
            yield Problem(
                (*path, "shape"),
                f"{spell(tensor.shape)}, with a free axis that no input names",
                "only axes whose length is known, so that padding can be trimmed off",
                f"call the axis {pad.axis} if it is as long as the input's; otherwise list "
                f"{show(name)} in batching.pad.untrimmed, and callers get it padded",
            )
    for index, name in enumerate(pad.untrimmed):
        if name not in loose:
            expected = f"an output with a free axis that no input names: {listing(loose)}"
            fix = did_you_mean(name, loose, "remove it")
            yield Problem((*_PAD, "untrimmed", index), show(name), expected, fix)


@rule("batching", INPUT_AXES, "inputs.*.ragged")
def _ragged(spec: Spec) -> Iterator[Problem]:
    ragged = {index: tensor for index, tensor in enumerate(spec.inputs) if tensor.ragged}
    whole = [t for t in spec.inputs if not t.ragged] + [t for t in spec.outputs if not t.split_like]
    shared = {axis for tensor in whole for axis in tensor.shape if isinstance(axis, str)} - {BATCH}
    for index, tensor in ragged.items():
        path = ("spec", "inputs", index, "ragged")
        if not spec.batching or spec.batching.pad:
            yield Problem(path, "true", "batching without pad", "remove ragged, or change batching")
        elif names := sorted(map(str, shared.intersection(tensor.shape))):
            found = f"a ragged input whose axis {listing(names)} other tensors have too"
            expected = "axes of its own, because their lengths differ within a batch"
            yield Problem(path, found, expected, "rename the axis, or write -1")


@rule("inputs.*.name")
def _made_from_inputs(spec: Spec) -> Iterator[Problem]:
    derived = spec.batching.derived_inputs if spec.batching else []
    at = ("spec", "batching", "derivedInputs")
    mentions: list[tuple[FieldPath, str | None]] = [
        *(((*at, index, "of"), each.of) for index, each in enumerate(derived)),
        *((("spec", "outputs", i, "splitLike"), t.split_like) for i, t in enumerate(spec.outputs)),
    ]
    required = [tensor.name for tensor in spec.inputs if not tensor.optional]
    for path, name in mentions:
        if name is not None and name not in required:
            fix = did_you_mean(name, required, "name one of those")
            yield Problem(path, show(name), f"a required input: {listing(required)}", fix)
    yield from repeats(at, "name", [each.name for each in derived])
    for index, each in enumerate(derived):
        if any(tensor.name == each.name for tensor in spec.inputs):
            fix = "remove it from inputs: the server makes it"
            yield Problem(
                (*at, index, "name"), show(each.name), "an input that no caller sends", fix
            )
