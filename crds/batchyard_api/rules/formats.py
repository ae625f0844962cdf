"""Which fields each format needs, and which mean nothing for it."""

from collections.abc import Iterator
from typing import Any

from batchyard_api import quantities
from batchyard_api.problems import FieldPath, Problem, show
from batchyard_api.resource import ENSEMBLE, ONNX, PYTHON, Spec
from batchyard_api.rules.registry import rule

# Each field's formats. A `*` stands for every item of a list.
_ONLY_FOR = {
    "onnx": (ONNX,),
    "python": (PYTHON,),
    "parameters": (PYTHON,),
    "calls": (PYTHON,),
    "steps": (ENSEMBLE,),
    "adaptBatchAxis": (ENSEMBLE,),
    "gpu": (ONNX, PYTHON),
    "warmUp": (ONNX, PYTHON),
    "source.entry": (ONNX, PYTHON),
    "source.sha256": (ONNX, PYTHON),
    "batching.pad": (ONNX,),
    "batching.verify": (ONNX,),
    "batching.derivedInputs": (ONNX,),
    "inputs.*.ragged": (ONNX, PYTHON),
    "outputs.*.splitLike": (ONNX,),
}


def _written(value: Any, steps: list[str], path: FieldPath) -> Iterator[FieldPath]:
    if not steps:
        yield path
    elif steps[0] == "*":
        for index, item in enumerate(value):
            yield from _written(item, steps[1:], (*path, index))
    elif steps[0] in value:
        yield from _written(value[steps[0]], steps[1:], (*path, steps[0]))


@rule("format")
def _meaningless_fields(spec: Spec) -> Iterator[Problem]:
    written = spec.model_dump(exclude_defaults=True)
    for field, formats in _ONLY_FOR.items():
        for path in (
            _written(written, field.split("."), ("spec",)) if spec.format not in formats else ()
        ):
            expected = f"it only with format {' or '.join(formats)}"
            fix = "set it on the members" if spec.format == ENSEMBLE else "or change format"
            yield Problem(
                path, f"this field with format {spec.format}", expected, f"remove it; {fix}"
            )


@rule("format")
def _required_fields(spec: Spec) -> Iterator[Problem]:
    labelled = any(tensor.labels for tensor in spec.outputs)
    if not spec.source and (spec.format != ENSEMBLE or labelled):
        fix = "add it, as in source: {uri: pvc://models/my-model}"
        yield Problem(("spec", "source"), "nothing", "where the model's files are", fix)
    if spec.format == ENSEMBLE and spec.source and not labelled:
        expected = "none, because an ensemble's members have their own"
        yield Problem(("spec", "source"), "a source", expected, "remove it")
    if spec.format == ENSEMBLE and not spec.steps:
        fix = "add one, as in {model: encoder, inputs: {x: text}, outputs: {scores: scores}}"
        yield Problem(("spec", "steps"), "no steps", "at least one", fix)
    if not quantities.seconds(spec.python.timeout):
        path = ("spec", "python", "timeout")
        yield Problem(path, show(spec.python.timeout), "more than 0", "write one such as 5m")
