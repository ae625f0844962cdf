"""Puts a problem with a translated spec into the terms of the config that it came from."""

import re
from dataclasses import replace

from batchyard_api import shapes
from batchyard_api.problems import FieldPath, Problem, show
from batchyard_runtime import model_config
from batchyard_runtime.findings import InCode
from batchyard_runtime.triton import tensors, translation
from batchyard_runtime.triton.pbtxt import Config
from batchyard_runtime.triton.rules import STEPS

_TENSOR_FIELDS = {
    "datatype": "data_type",
    "shape": "dims",
    "modelShape": "reshape",
    "ragged": "allow_ragged_batch",
    "imageLayout": "format",
    "labels": "label_filename",
}
_STEP_FIELDS = {
    "model": "model_name",
    "version": "model_version",
    "inputs": "input_map",
    "outputs": "output_map",
}
_BATCHER = "dynamic_batching"
_PLACES: dict[FieldPath, FieldPath] = {
    ("modelName",): ("name",),
    ("source",): ("default_model_filename",),
    ("batching",): (_BATCHER,),
    ("batching", "maxSize"): ("max_batch_size",),
    ("batching", "maxDelay"): (_BATCHER, "max_queue_delay_microseconds"),
    ("batching", "preferredSizes"): (_BATCHER, "preferred_batch_size"),
    ("batching", "derivedInputs"): ("batch_input",),
    ("queue",): (_BATCHER,),
    ("instances",): ("instance_group",),
    ("gpu",): ("instance_group",),
    ("onnx",): ("parameters",),
    ("parameters",): ("parameters",),
}
_STOP_MERGING = "remove dynamic_batching, or set max_batch_size: 0"
_STOP_AUTO_MERGING = (
    "write max_batch_size: 0 in config.pbtxt, which needs no other line: auto-complete turned "
    "batching on, because no config lists the inputs and outputs"
)
# None of these can be part of a name that a message leaves unquoted.
_PHRASES = {
    r"steps\[": "step[",
    r"(?:spec\.|batching\.)maxSize": "max_batch_size",
    r"lower maxDelay": "lower the delay",
    r"queue\.timeout": "default_timeout_microseconds",
    r"spec\.outputs": "output",
    r"remove spec\.gpu": "write kind: KIND_CPU",
    r"(lower|for) gpu\.count": r"\1 the number of gpus",
    r"onnx\.providerOptions": "the config's parameters",
    r"remove ragged": "remove allow_ragged_batch",
    r"set batching\.split: true on .*": "raise that model's max_batch_size",
    r"maps read \{.*\}": "a map's key is the member's tensor, and its value the ensemble's",
    r"set batching\.merge: false.*": _STOP_MERGING,
    r"; or set adaptBatchAxis.*": "; or make both models batch, or neither",
    r"keep another shape to itself with modelShape": "keep another shape to itself with reshape",
    r"make the datatypes equal": "give both the same data_type",
    r"^remove it; or change format": "remove it",
    r"\bBYTES(?= \[)": "STRING",
    r"\b((?:U?INT|FP|BF)\d\d?|BOOL|STRING)(?= \[)": r"TYPE_\1",
}
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')


def reworded(problem: Problem, config: Config, written: Config | None = None) -> Problem:
    """`written` is the config as it was before auto-complete."""
    if isinstance(problem, InCode):
        return replace(problem, path=("code",))
    path = _path(problem.path[1:], config)
    if len(path) == 3 and path[2] == "data_type":
        found, expected, fix = (
            re.sub(r"^(write )?([A-Z0-9]+)", _type_name, text)
            for text in (problem.found, problem.expected, problem.fix)
        )
        return replace(problem, path=path, found=found, expected=expected, fix=fix)
    found, expected, fix = map(_phrased, (problem.found, problem.expected, problem.fix))
    if len(path) == 3 and path[2] in ("dims", "reshape"):
        fix = _dims_fix(fix, path[2], config)
        if config.max_batch_size and found.startswith("[batch"):
            found += ", where max_batch_size adds the first axis"
    elif added := re.fullmatch(r"add \{name: (.*), datatype: (.*), shape: (\[.*\])\}", fix):
        datatype, dims = model_config.data_type(added[2]), _dims(added[3], config)
        fix = f"add input {{ name: {added[1]} data_type: {datatype} dims: {dims} }}"
    elif written is not None and not written.HasField(_BATCHER):
        fix = fix.replace(_STOP_MERGING, _STOP_AUTO_MERGING)
    elif path[:1] == ("model_warmup",) and fix.startswith("write the whole shape"):
        fix = "write the input's dims, with a length for each -1"
    return replace(problem, path=path, found=found, expected=expected, fix=fix)


def _path(path: FieldPath, config: Config) -> FieldPath:
    match path:
        case ("inputs" | "outputs") as plural, *rest:
            side = plural.removesuffix("s")
            if not rest:
                return (side,)
            index = list(tensors.distinct(getattr(config, side)).values())[int(rest[0])]
            if rest[1:] == ["splitLike"]:
                return ("batch_output",)
            return (side, index, *(_TENSOR_FIELDS.get(str(each), each) for each in rest[1:2]))
        case "steps", *rest:
            fields = [_STEP_FIELDS.get(str(each), each) for each in rest[1:2]]
            return (*STEPS, *rest[:1], *fields, *rest[2:3])
        case "warmUp", int(place), *rest:
            index, sample = list(translation.warm_ups(config).items())[place]
            names = [sorted(sample.inputs)[int(each)] for each in rest[1:2]]
            return ("model_warmup", index, *rest[:1], *names)
        case ("instances",) if config.ensemble_scheduling.step:
            return ("ensemble_scheduling", "max_inflight_requests")
    return _PLACES.get(path[:2]) or _PLACES.get(path[:1], ())


def _phrased(text: str) -> str:
    # What is in quotes is the user's, so it is set aside meanwhile.
    quoted: list[str] = []

    def set_aside(match: re.Match[str]) -> str:
        quoted.append(match[0])
        return f"\0{len(quoted) - 1}\0"

    text = _QUOTED.sub(set_aside, text)
    for pattern, words in _PHRASES.items():
        text = re.sub(pattern, words, text)
    return re.sub("\0([0-9]+)\0", lambda match: quoted[int(match[1])], text)


def _type_name(match: re.Match[str]) -> str:
    return (match[1] or "") + model_config.data_type(match[2])


def _dims_fix(fix: str, field: str | int, config: Config) -> str:
    if fix.startswith("export the model again with a free first axis"):
        return (
            "export the model again with a free first axis; or set max_batch_size: 0, and write "
            "each tensor's whole shape as its dims"
        )
    if written := re.match(r"write (\[.*?\])(.*)", fix):
        dims = _dims(written[1], config)
        if dims == "[]":
            return "write dims: [1] and reshape: { shape: [] }"
        if field == "reshape":
            return f"write reshape: {{ shape: {dims} }}"
        rest = re.sub(r"set modelShape: \[.*?\]", f"add reshape: {{ shape: {dims} }}", written[2])
        return f"write dims: {dims}{rest}"
    return fix


def _dims(spelt: str, config: Config) -> str:
    axes = [int(axis) if axis.isdigit() else shapes.ANY for axis in re.findall(r"[^][,]+", spelt)]
    return shapes.spell(axes[1:] if config.max_batch_size else axes)


def naming_step(problem: Problem, config: Config) -> Problem:
    """A step is known by its model, which its path does not show."""
    name = config.ensemble_scheduling.step[problem.path[2]].model_name
    return replace(problem, found=f"in the step for {show(name)}, {problem.found}")
