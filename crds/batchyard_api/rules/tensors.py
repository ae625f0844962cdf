"""Rules for tensors' names and shapes, and for the samples that warm a model up."""

from collections.abc import Iterator

from batchyard_api import shapes
from batchyard_api.problems import Problem, count, did_you_mean, listing, show
from batchyard_api.resource import Spec
from batchyard_api.rules.registry import INPUT_AXES, each_tensor, repeats, rule, unknown_axis
from batchyard_api.shapes import BATCH, spell


@rule("inputs.*.name")
def _input_names(spec: Spec) -> Iterator[Problem]:
    return repeats(("spec", "inputs"), "name", [tensor.name for tensor in spec.inputs])


@rule("outputs.*.name")
def _output_names(spec: Spec) -> Iterator[Problem]:
    return repeats(("spec", "outputs"), "name", [tensor.name for tensor in spec.outputs])


@rule()
def _batch_comes_first(spec: Spec) -> Iterator[Problem]:
    for path, tensor in each_tensor(spec):
        if BATCH in tensor.shape[1:]:
            yield Problem(
                (*path, "shape"),
                spell(tensor.shape),
                "batch as the first axis only, because requests are joined along it",
                "export the model with that axis first, or give the axis another name",
            )


@rule(INPUT_AXES, "outputs.*.shape.*", "inputs.*.modelShape.*", "outputs.*.modelShape.*")
def _reshapes(spec: Spec) -> Iterator[Problem]:
    for path, tensor in each_tensor(spec):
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


@rule(INPUT_AXES, "batching.split")
def _max_lengths(spec: Spec) -> Iterator[Problem]:
    axes = spec.input_axes
    for axis in spec.max_lengths:
        path = ("spec", "maxLengths", axis)
        if axis not in axes:
            yield unknown_axis(path, axis, spec)
        elif axis == BATCH and not (spec.batching and spec.batching.split):
            fix = "remove it: batching.maxSize limits rows, unless batching.split is on"
            yield Problem(path, "a limit on batch", "another named axis", fix)


@rule()
def _labelled_outputs(spec: Spec) -> Iterator[Problem]:
    for index, tensor in enumerate(spec.outputs):
        if tensor.labels and tensor.datatype in ("BYTES", "BOOL"):
            found = f"labels on a {tensor.datatype} output"
            path = ("spec", "outputs", index, "labels")
            yield Problem(path, found, "an output that holds scores", "remove labels")


@rule(INPUT_AXES)
def _image_layouts(spec: Spec) -> Iterator[Problem]:
    for index, tensor in enumerate(spec.inputs):
        if tensor.image_layout and len(tensor.shape) - shapes.has_batch(tensor.shape) != 3:
            found = f"{tensor.image_layout} for the shape {spell(tensor.shape)}"
            path = ("spec", "inputs", index, "imageLayout")
            yield Problem(path, found, "three axes, besides batch", "remove imageLayout")


@rule(INPUT_AXES, "inputs.*.name", "warmUp.*.inputs.*.name", "warmUp.*.inputs.*.shape.*")
def _warm_up(spec: Spec) -> Iterator[Problem]:
    inputs = {tensor.name: tensor for tensor in spec.inputs}
    for index, sample in enumerate(spec.warm_up):
        path, lengths = ("spec", "warmUp", index, "inputs"), dict[str, int]()
        names = [each.name for each in sample.inputs]
        yield from repeats(path, "name", names)
        if missing := [t.name for t in spec.inputs if not t.optional and t.name not in names]:
            yield Problem(path, f"no {listing(missing)}", "every required input", "add the rest")
        for place, each in enumerate(sample.inputs):
            if each.name not in inputs:
                fix = did_you_mean(each.name, inputs, "remove it")
                yield Problem(
                    (*path, place, "name"), show(each.name), f"one of {listing(inputs)}", fix
                )
            elif not shapes.fits(shape := inputs[each.name].shape, tuple(each.shape), lengths):
                expected = f"a shape that fits {spell(shapes.fill(shape, lengths))}"
                fix = "write the whole shape, as a caller would send it"
                yield Problem((*path, place, "shape"), spell(each.shape), expected, fix)
            if each.random and each.file:
                yield Problem((*path, place), "both random and file", "one of them", "remove one")
        rows = sample.requests * lengths.get(BATCH, 1)
        if rows > spec.max_rows:
            expected = f"at most {spec.max_rows}, as in any batch"
            yield Problem((*path[:-1], "requests"), count(rows, "row"), expected, "send fewer")
