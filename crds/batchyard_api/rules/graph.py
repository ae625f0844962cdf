"""Rules for an ensemble's graph that need no look at its members."""

import itertools
from collections.abc import Iterator
from graphlib import CycleError

from batchyard_api import flow
from batchyard_api.problems import FieldPath, Problem, closest, did_you_mean, listing, show
from batchyard_api.resource import ENSEMBLE, Spec
from batchyard_api.rules.registry import rule

_READS = ("format", "steps.*.inputs.*", "steps.*.outputs.*", "inputs.*.name", "outputs.*.name")
_MAPS_READ = "maps read {member's tensor: ensemble's tensor}"


@rule(*_READS)
def _graph(spec: Spec) -> Iterator[Problem]:
    if spec.format != ENSEMBLE or not spec.steps:
        return
    # One misspelt name leaves a tensor unwritten, another unread and a step dead: say it once.
    faults = [*_empty_maps(spec), *_double_writes(spec), *_unwritten(spec), *_cycle(spec)]
    yield from faults or _unused(spec)


def _empty_maps(spec: Spec) -> Iterator[Problem]:
    for index, step in enumerate(spec.steps):
        for side in "inputs", "outputs":
            if not getattr(step, side):
                fix = f"map one of the {side} of {show(step.model)}; {_MAPS_READ}"
                yield Problem(
                    ("spec", "steps", index, side), "an empty map", "at least one entry", fix
                )


def _double_writes(spec: Spec) -> Iterator[Problem]:
    writers = dict.fromkeys((tensor.name for tensor in spec.inputs), "the caller")
    for index, step in enumerate(spec.steps):
        for name, tensor in step.outputs.items():
            if tensor in writers:
                yield Problem(
                    ("spec", "steps", index, "outputs", name),
                    f"{show(tensor)}, which {writers[tensor]} writes too",
                    "one writer for each tensor",
                    "give one of them another name",
                )
            writers.setdefault(tensor, flow.describe(spec, index))


def _unwritten(spec: Spec) -> Iterator[Problem]:
    written = dict.fromkeys([*(tensor.name for tensor in spec.inputs), *flow.writers(spec)])
    expected = f"an input of the ensemble, or a tensor that a step writes: {listing(written)}"
    reads: list[tuple[FieldPath, str, str | None]] = [
        (("spec", "steps", index, "inputs", name), tensor, name)
        for index, step in enumerate(spec.steps)
        for name, tensor in step.inputs.items()
    ]
    reads += [(("spec", "outputs", i, "name"), t.name, None) for i, t in enumerate(spec.outputs)]
    unwritten = (each for each in reads if each[1] not in written)
    for path, tensor, key in itertools.islice(unwritten, 100):
        fix = did_you_mean(tensor, written, f"map a step's output to it; {_MAPS_READ}")
        if key in written and not closest(tensor, written):
            fix = f"did you mean {{{show(tensor)}: {show(key)}}}? The {_MAPS_READ}"
        yield Problem(path, f"{show(tensor)}, which nothing writes", expected, fix)


def _cycle(spec: Spec) -> Iterator[Problem]:
    try:
        flow.order(spec)
    except CycleError as error:
        cycle = error.args[1]
        found = "a cycle: " + " -> ".join(flow.describe(spec, index) for index in cycle)
        expected = "steps that can run one after another"
        fix = "let one of them read a tensor that does not depend on its own outputs"
        yield Problem(("spec", "steps", min(cycle)), found, expected, fix)


def _unused(spec: Spec) -> Iterator[Problem]:
    outputs = [tensor.name for tensor in spec.outputs]
    read = {*outputs, *(tensor for step in spec.steps for tensor in step.inputs.values())}
    for index, each in enumerate(spec.inputs):
        if each.name not in read:
            found = f"{show(each.name)}, which no step reads"
            fix = "map it to a step's input, or remove it"
            yield Problem(("spec", "inputs", index, "name"), found, "every input to be used", fix)
    needed = flow.needed(spec, outputs)
    for index, step in enumerate(spec.steps):
        path = ("spec", "steps", index)
        if index not in needed:
            found = f"a dead step: nothing that {show(step.model)} writes leads to an output"
            fix = "remove it, or add its tensor to spec.outputs"
            yield Problem(path, found, "every step to be used", fix)
            continue
        for name, tensor in step.outputs.items():
            if tensor not in read:
                found, expected = f"{show(tensor)}, which nothing reads", "every tensor to be used"
                yield Problem((*path, "outputs", name), found, expected, "remove it", warning=True)
