"""Checks across the fields of a spec."""

import itertools
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from batchyard_api import datatypes, quantities, shapes
from batchyard_api.problems import FieldPath, Problem, count, did_you_mean, listing, show
from batchyard_api.resource import Pad, Spec, Tensor
from batchyard_api.shapes import BATCH, spell

Check = Callable[[Spec], Iterator[Problem]]


@dataclass(frozen=True)
class Rule:
    check: Check
    reads: tuple[str, ...]
    """Fields besides the one that it reports; if one could not be read, the rule stays quiet."""


RULES: list[Rule] = []
_PAD = ("spec", "batching", "pad")
_INPUT_AXES = "inputs.*.shape.*"
_OWN_PROVIDER_OPTIONS = ("device_id", "enable_cuda_graph", "user_compute_stream")


def _rule(*reads: str) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        RULES.append(Rule(check, reads))
        return check

    return register


def _tensors(spec: Spec, *sides: str) -> Iterator[tuple[FieldPath, Tensor]]:
    for side in sides or ("inputs", "outputs"):
        for index, tensor in enumerate(getattr(spec, side)):
            yield ("spec", side, index), tensor


def _repeats(path: FieldPath, key: str, names: list[str]) -> Iterator[Problem]:
    first: dict[str, int] = {}
    for index, name in enumerate(names):
        if first.setdefault(name, index) != index:
            found = f"{show(name)}, which {path[-1]}[{first[name]}] has too"
            yield Problem((*path, index, key), found, f"each {key} once", "rename or remove one")


@_rule("inputs.*.name")
def _input_names(spec: Spec) -> Iterator[Problem]:
    return _repeats(("spec", "inputs"), "name", [tensor.name for tensor in spec.inputs])


@_rule("outputs.*.name")
def _output_names(spec: Spec) -> Iterator[Problem]:
    return _repeats(("spec", "outputs"), "name", [tensor.name for tensor in spec.outputs])


@_rule()
def _batch_comes_first(spec: Spec) -> Iterator[Problem]:
    for path, tensor in _tensors(spec):
        if BATCH in tensor.shape[1:]:
            yield Problem(
                (*path, "shape"),
                spell(tensor.shape),
                "batch as the first axis only, because requests are joined along it",
                "export the model with that axis first, or give the axis another name",
            )


@_rule("batching", "inputs.*.shape.0")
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
    if spec.batching and all(tensor.optional for tensor in spec.inputs):
        yield Problem(
            ("spec", "inputs"),
            "only optional inputs",
            "a required input, whose batch axis gives a request's rows",
            "remove optional from one of them",
        )


@_rule("batching.merge", "batching.split")
def _every_tensor_has_batch(spec: Spec) -> Iterator[Problem]:
    batching = spec.batching
    if not batching or not any(BATCH in tensor.shape for tensor in spec.inputs):
        return
    sides = ("inputs", "outputs") if batching.merge or batching.split else ("inputs",)
    for path, tensor in _tensors(spec, *sides):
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


def _with_batch(tensor: Tensor) -> str:
    shape = tensor.shape
    replaces_first = bool(shape) and (shape[0] == 1 or shapes.is_free(shape[0]))
    options = [[BATCH, *shape[1:]]] * replaces_first + [[BATCH, *shape]]
    return " or ".join(map(spell, options))


@_rule("batching", "inputs.*.shape.0")
def _no_batch_from_nowhere(spec: Spec) -> Iterator[Problem]:
    if spec.batching or BATCH in spec.input_axes:
        return
    for path, tensor in _tensors(spec, "outputs"):
        if shapes.has_batch(tensor.shape):
            yield Problem(
                (*path, "shape"),
                spell(tensor.shape),
                "no batch axis, because no input has one",
                "rename the axis; or start every input with batch and add batching",
            )


@_rule(_INPUT_AXES, "outputs.*.shape.*", "inputs.*.modelShape.*", "outputs.*.modelShape.*")
def _reshapes(spec: Spec) -> Iterator[Problem]:
    for path, tensor in _tensors(spec):
        inner = tensor.shape_in_model
        if not shapes.can_reshape(tensor.shape, inner):
            fix = "only merge, split, add or drop fixed axes; a reshape cannot reorder values"
            if shapes.has_batch(tensor.shape) and shapes.can_reshape(tensor.shape, [BATCH, *inner]):
                fix = f"write {spell([BATCH, *inner])}: modelShape includes batch"
            yield Problem(
                (*path, "modelShape"),
                spell(inner),
                f"as many values as {spell(tensor.shape)}, with the same free axes in their places",
                fix,
            )


@_rule(_INPUT_AXES, "batching.split")
def _max_lengths(spec: Spec) -> Iterator[Problem]:
    axes = spec.input_axes
    for axis in spec.max_lengths:
        path = ("spec", "maxLengths", axis)
        if axis not in axes:
            yield _unknown_axis(path, axis, spec)
        elif axis == BATCH and not (spec.batching and spec.batching.split):
            fix = "remove it: batching.maxSize limits rows, unless batching.split is on"
            yield Problem(path, "a limit on batch", "another named axis", fix)


def _unknown_axis(path: FieldPath, axis: str, spec: Spec) -> Problem:
    named = [name for name in spec.input_axes if name != BATCH]
    fix = did_you_mean(axis, named, "name that axis in the inputs' shapes, as in [batch, seq]")
    return Problem(path, show(axis), f"an axis that the inputs name: {listing(named)}", fix)


@_rule("batching.maxDelay", "queue.timeout")
def _waiting(spec: Spec) -> Iterator[Problem]:
    timeout = quantities.seconds(spec.queue.timeout)
    if not timeout:
        fix = "write how long callers will wait, such as 60s"
        yield Problem(("spec", "queue", "timeout"), show(spec.queue.timeout), "more than 0", fix)
    batching = spec.batching
    if not batching or not batching.delay_seconds:
        return
    path, found = ("spec", "batching", "maxDelay"), show(batching.max_delay)
    if not batching.merge:
        yield Problem(path, found, "no delay, because with merge: false nothing joins", "remove it")
    elif 0 < timeout <= batching.delay_seconds:
        expected = f"less than queue.timeout ({spec.queue.timeout}), or a lone request times out"
        yield Problem(path, found, expected, "lower maxDelay, or raise queue.timeout")


def _pad(spec: Spec) -> Pad | None:
    """The padding, if its axis is one that can be padded."""
    pad = spec.batching and spec.batching.pad
    return pad if pad and pad.axis != BATCH and pad.axis in spec.input_axes else None


@_rule(_INPUT_AXES)
def _pad_axis(spec: Spec) -> Iterator[Problem]:
    if spec.batching and spec.batching.pad and not _pad(spec):
        yield _unknown_axis((*_PAD, "axis"), spec.batching.pad.axis, spec)


@_rule()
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


@_rule(_INPUT_AXES, "inputs.*.name", "inputs.*.datatype", "batching.pad.axis")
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


@_rule(_INPUT_AXES, "outputs.*.shape.*", "outputs.*.name", "batching.pad.axis")
def _pad_can_be_trimmed(spec: Spec) -> Iterator[Problem]:
    if not (pad := _pad(spec)):
        return
    known = set(spec.input_axes)
    loose = {}
    for path, tensor in _tensors(spec, "outputs"):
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


@_rule()
def _labelled_outputs(spec: Spec) -> Iterator[Problem]:
    for index, tensor in enumerate(spec.outputs):
        if tensor.labels and tensor.datatype in ("BYTES", "BOOL"):
            found = f"labels on a {tensor.datatype} output"
            path = ("spec", "outputs", index, "labels")
            yield Problem(path, found, "an output that holds scores", "remove labels")


@_rule("source.uri", "source.files.*.uri", "source.files.*.path")
def _source(spec: Spec) -> Iterator[Problem]:
    source = spec.source
    paths = [posixpath.normpath(file.path) for file in source.files]
    yield from _repeats(("spec", "source", "files"), "path", paths)
    if source.secret_name and not any(at.scheme in ("hf", "https") for at in source.locations):
        expected = "no Secret, because nothing is downloaded"
        path = ("spec", "source", "secretName")
        yield Problem(path, show(source.secret_name), expected, "remove it")


@_rule("gpu.count")
def _gpus(spec: Spec) -> Iterator[Problem]:
    if spec.instance_count < spec.gpu_count:
        yield Problem(
            ("spec", "instances"),
            f"{count(spec.instance_count, 'instance')} for {spec.gpu_count} GPUs",
            "at least one for each GPU, or some would sit idle",
            f"remove instances, or set gpu.count: {spec.instance_count}",
        )
    path = ("spec", "onnx", "providerOptions")
    if spec.onnx.provider_options and not spec.gpu:
        expected = "none without a GPU, because they are the CUDA provider's"
        yield Problem(
            path, listing(spec.onnx.provider_options), expected, "add gpu, or remove them"
        )
    for option in _OWN_PROVIDER_OPTIONS:
        if option in spec.onnx.provider_options:
            yield Problem((*path, option), option, "an option that is not batchyard's", "remove it")


@_rule()
def _pod(spec: Spec) -> Iterator[Problem]:
    yield from _repeats(("spec", "pod", "env"), "name", [each.name for each in spec.pod.env])
    limits = spec.resources.limits.model_dump()
    for name, request in spec.resources.requests.model_dump().items():
        if (
            request
            and limits[name]
            and quantities.amount(request) > quantities.amount(limits[name])
        ):
            yield Problem(
                ("spec", "resources", "requests", name),
                show(request),
                f"at most the limit, {limits[name]}",
                "lower the request, or raise the limit",
            )
