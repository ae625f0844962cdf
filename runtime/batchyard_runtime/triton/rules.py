"""What Triton refuses in one config, whatever its backend. Admission judges an ensemble's graph."""

import math
from collections.abc import Iterator

from batchyard_api import locations, shapes
from batchyard_api.problems import FieldPath, Problem, count, did_you_mean, listing, show
from batchyard_api.resource import ENSEMBLE
from batchyard_api.shapes import ANY, spell
from batchyard_runtime.triton import backends, pbtxt, scheduler_rules, tensors
from batchyard_runtime.triton.pbtxt import Config

STEPS = ("ensemble_scheduling", "step")


def check(config: Config, name: str) -> Iterator[Problem]:
    if config.name and config.name != name:
        expected = f"{show(name)}, the name of its folder"
        yield Problem(("name",), show(config.name), expected, "remove name, or rename the folder")
    if config.max_batch_size < 0:
        fix = "write 0 if dims are the whole shapes"
        yield Problem(("max_batch_size",), str(config.max_batch_size), "0 or more", fix)
    for path, tensor in tensors.each(config):
        yield from _tensor(config, path, tensor)
    yield from _ragged(config)
    yield from _instance_groups(config)
    yield from _warm_up(config)
    yield from scheduler_rules.check(config)
    if config.platform == ENSEMBLE:
        yield from _ensemble(config)
    for index, control in enumerate(config.model_metrics.metric_control):
        if not (control.metric_identifier.family and control.histogram_options.buckets):
            path, expected = ("model_metrics", "metric_control", index), "a family and buckets"
            yield Problem(path, "a control that lacks one", expected, "complete it, or remove it")


def _tensor(config: Config, path: FieldPath, tensor: Config) -> Iterator[Problem]:
    dims, name = list(tensor.dims), show(tensor.name)
    if not tensor.name:
        yield Problem((*path, "name"), "nothing", "the tensor's name", "add it")
    if not tensors.datatype(tensor):
        fix = "add one, as in data_type: TYPE_FP32"
        yield Problem((*path, "data_type"), f"no type for {name}", "a type", fix)
    if not dims:
        fix = "for one value, write dims: [1] and reshape: { shape: [] }"
        yield Problem((*path, "dims"), f"no dims for {name}", "at least one", fix)
    elif wrong := _lengths((*path, "dims"), dims):
        yield wrong
    elif tensor.HasField("reshape"):
        yield from _reshape(config, (*path, "reshape"), dims, list(tensor.reshape.shape))
    if path[0] == "input" and tensor.format and len(dims) != 3:
        found = f"{pbtxt.word(tensor, 'format')} for the dims {spell(dims)}"
        yield Problem((*path, "format"), found, "three dims", "remove format")
    for flag in "is_shape_tensor", "is_non_linear_format_io":
        if getattr(tensor, flag) and config.backend != backends.TENSORRT:
            yield Problem((*path, flag), "true", "it only in a TensorRT model", "remove it")
    if path[0] == "output" and (file := tensor.label_filename) and not locations.stays_inside(file):
        expected, fix = "a file inside the model's folder", 'remove any leading / and ".."'
        yield Problem((*path, "label_filename"), show(file), expected, fix)


def _lengths(path: FieldPath, dims: list[int]) -> Problem | None:
    if all(dim == ANY or dim > 0 for dim in dims):
        return None
    return Problem(path, spell(dims), "lengths of 1 or more, or -1", "write -1 for one that varies")


def _reshape(
    config: Config, path: FieldPath, dims: list[int], shape: list[int]
) -> Iterator[Problem]:
    if wrong := _lengths(path, shape):
        yield wrong
    elif not shapes.can_reshape(dims, shape):
        expected = f"as many values as the dims {spell(dims)}, which is {math.prod(dims)}"
        if ANY in (*dims, *shape):
            expected = f"as many -1 as the dims {spell(dims)}, and as many values around each"
        yield Problem(path, spell(shape), expected, "only merge, split, add or drop fixed axes")
    elif not shape and not config.max_batch_size:
        found = "an empty reshape with max_batch_size 0, which is served as a scalar"
        fix = "nothing, unless Triton must load it too"
        yield Problem(path, found, "one only with batching, in Triton", fix, warning=True)


def _ragged(config: Config) -> Iterator[Problem]:
    inputs, outputs = list(tensors.distinct(config.input)), list(tensors.distinct(config.output))
    for side in "batch_input", "batch_output":
        for index, each in enumerate(getattr(config, side)):
            path = (side, index, "source_input")
            if len(each.source_input) != 1:
                found = count(len(each.source_input), "name")
                yield Problem(path, found, "exactly one input", "name the input that it describes")
            elif inputs and each.source_input[0] not in inputs:
                yield _unknown(path, each.source_input[0], "inputs", inputs)
            if side == "batch_input" and tensors.datatype(each) not in ("INT32", "FP32"):
                found, expected = pbtxt.word(each, "data_type"), "TYPE_INT32 or TYPE_FP32"
                yield Problem((side, index, "data_type"), found, expected, "use one of those")
    split = set()
    for index, each in enumerate(config.batch_output):
        for name in each.target_name:
            path = ("batch_output", index, "target_name")
            if name in split:
                yield Problem(path, f"{show(name)} again", "each output once", "remove one")
            elif outputs and name not in outputs:
                yield _unknown(path, name, "outputs", outputs)
            split.add(name)


def _unknown(path: FieldPath, name: str, side: str, known: list[str]) -> Problem:
    fix = did_you_mean(name, known, "use one of those")
    return Problem(path, show(name), f"one of the {side}: {listing(known)}", fix)


def _instance_groups(config: Config) -> Iterator[Problem]:
    for index, group in enumerate(config.instance_group):
        path, kind = ("instance_group", index), pbtxt.word(group, "kind")
        if group.gpus and kind in ("KIND_CPU", "KIND_MODEL"):
            found = f"{spell(group.gpus)} with {kind}"
            yield Problem((*path, "gpus"), found, "no gpus", "remove them, or write KIND_GPU")
        elif kind == "KIND_GPU" and any(gpu < 0 for gpu in group.gpus):
            fix = "remove gpus, or write numbers that nvidia-smi shows"
            yield Problem((*path, "gpus"), spell(group.gpus), "GPUs numbered from 0", fix)
        if group.profile and config.backend != backends.TENSORRT:
            expected = "it only in a TensorRT model"
            yield Problem((*path, "profile"), listing(group.profile), expected, "remove it")


def _warm_up(config: Config) -> Iterator[Problem]:
    declared = {tensor.name: tensor for tensor in config.input}
    for index, sample in enumerate(config.model_warmup):
        for name, given in sorted(sample.inputs.items()) if sample.batch_size else ():
            path = ("model_warmup", index, "inputs", name)
            if name in declared and given.data_type != declared[name].data_type:
                found, expected = (pbtxt.word(t, "data_type") for t in (given, declared[name]))
                yield Problem((*path, "data_type"), found, expected, "use the input's type")
            if any(dim < 1 for dim in given.dims):
                fix = "write the lengths of one real request"
                yield Problem((*path, "dims"), spell(given.dims), "lengths of 1 or more", fix)
            if not given.WhichOneof("input_data_type"):
                expected = "zero_data, random_data or input_data_file"
                yield Problem(path, "no values", expected, "add zero_data: true")


def _ensemble(config: Config) -> Iterator[Problem]:
    written = {field.name for field, _ in config.ListFields()}
    for name in "instance_group", "optimization", "model_warmup":
        if name in written:
            yield Problem((name,), "it in an ensemble", "it only in members", "move it to them")
    if "ensemble_scheduling" not in written:
        expected = 'steps, as the platform is "ensemble"'
        yield Problem(STEPS[:1], "nothing", expected, "add ensemble_scheduling { step [...] }")
    elif not config.ensemble_scheduling.step:
        yield Problem(STEPS, "no steps", "at least one", "add a step for each member")
    for side in "input", "output":
        if side not in written:
            yield Problem((side,), "nothing", f"at least one {side}", "list the ensemble's own")
    for index, step in enumerate(config.ensemble_scheduling.step):
        if not step.model_name:
            yield Problem((*STEPS, index, "model_name"), "nothing", "a model's name", "add it")
