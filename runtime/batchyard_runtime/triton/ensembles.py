"""An ensemble against its members."""

from collections.abc import Container, Iterator, Sequence

from batchyard_api import edges, flow, shapes
from batchyard_api.problems import FieldPath, Problem, show
from batchyard_api.resource import Spec
from batchyard_runtime.triton import admitting, wording
from batchyard_runtime.triton.pbtxt import Config
from batchyard_runtime.triton.rules import STEPS


def version_for(step: Config, path: FieldPath, served: list[int]) -> int | Problem:
    asked = max(served) if step.model_version == -1 else step.model_version
    if asked in served:
        return int(asked)
    found = str(asked) if asked else "none, which asks for version 0"
    expected = f"-1, or a version that {show(step.model_name)} serves: {served}"
    fix = "write model_version: -1 for the newest; or add the version, and a version_policy for it"
    return Problem((*path, "model_version"), found, expected, fix)


def keeps_rows(spec: Spec, members: Sequence[Spec]) -> bool:
    """Whether every step has one row out for each row in, so that requests can travel together."""
    return bool(spec.batching) and all(
        shapes.has_batch(output.shape) for member in members for output in member.outputs
    )


def check_edges(config: Config, spec: Spec, members: Sequence[Spec]) -> tuple[bool, list[Problem]]:
    """Whether the edges need Triton's rule for the batch axis, and what is wrong with them."""
    # Each member goes by its name, and by its version too where steps use several.
    first: dict[str, Spec] = {}
    names = [
        step.model
        if first.setdefault(step.model, member) is member
        else f"{step.model}/{member.version}"
        for step, member in zip(spec.steps, members, strict=True)
    ]
    spec = admitting.with_steps(spec, [{"model": name} for name in names])
    neighbours = dict(zip(names, members, strict=True))

    def problems(adapt: bool) -> list[Problem]:
        found = edges.check("", spec.model_copy(update={"adapt_batch_axis": adapt}), neighbours)
        # What admission only warns of is checked as requests run, as in Triton.
        return [wording.reworded(each, config) for each in found if not each.warning]

    plain = problems(adapt=False)
    if plain and len({bool(each.batching) for each in (spec, *members)}) > 1:
        return True, problems(adapt=True)
    return False, plain


def check_sizes(config: Config, members: Sequence[Config]) -> Iterator[Problem]:
    for index, member in enumerate(members):
        if 0 < member.max_batch_size < config.max_batch_size:
            name = show(config.ensemble_scheduling.step[index].model_name)
            yield Problem(
                ("max_batch_size",),
                str(config.max_batch_size),
                f"at most {member.max_batch_size}, the max_batch_size of its member {name}",
                "lower it, or raise the member's",
            )


def check_loaded(config: Config, loaded: Container[str]) -> Iterator[Problem]:
    for index, step in enumerate(config.ensemble_scheduling.step):
        if step.model_name not in loaded:
            found, fix = f"{show(step.model_name)}, which did not load", "see that model's reason"
            yield Problem((*STEPS, index, "model_name"), found, "a loaded model", fix)


def check_streams(spec: Spec, members: Sequence[Config]) -> Iterator[Problem]:
    """Each decoupled step starts a stream of its own, and two streams cannot be joined."""
    source: dict[str, int] = {}

    def joined(path: FieldPath, streams: set[int]) -> Iterator[Problem]:
        if len(streams) > 1:
            names = " and ".join(show(spec.steps[each].model) for each in sorted(streams))
            found = f"a join of tensors from the decoupled steps {names}"
            yield Problem(path, found, "tensors from one such step", "let one step make them all")

    for index in flow.order(spec):
        step = spec.steps[index]
        streams = {source[name] for name in step.inputs.values() if name in source}
        yield from joined((*STEPS, index, "input_map"), streams)
        if members[index].model_transaction_policy.decoupled:
            streams = {index}
        source |= {name: min(streams) for name in step.outputs.values() if streams}
    yield from joined(("output",), {source[t.name] for t in spec.outputs if t.name in source})
