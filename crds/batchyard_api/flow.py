"""How tensors flow through an ensemble's steps, which are known by their index."""

from collections.abc import Container, Iterable
from graphlib import TopologicalSorter

from batchyard_api.problems import show
from batchyard_api.resource import Spec


def describe(spec: Spec, index: int) -> str:
    return f"steps[{index}] ({show(spec.steps[index].model)})"


def writers(spec: Spec) -> dict[str, int]:
    return {name: index for index, step in enumerate(spec.steps) for name in step.outputs.values()}


def order(spec: Spec) -> list[int]:
    """Each step after those that it reads from. Raises graphlib's CycleError."""
    writer = writers(spec)
    before = {
        index: [writer[name] for name in step.inputs.values() if name in writer]
        for index, step in enumerate(spec.steps)
    }
    return list(TopologicalSorter(before).static_order())


def needed(spec: Spec, outputs: Iterable[str], absent: Container[str] = ()) -> set[int]:
    """The steps that lead to `outputs`, other than through the `absent` tensors."""
    writer, waiting = writers(spec), list(outputs)
    steps: set[int] = set()
    while waiting:
        name = waiting.pop()
        if name in writer and name not in absent and writer[name] not in steps:
            steps.add(writer[name])
            waiting += spec.steps[writer[name]].inputs.values()
    return steps
