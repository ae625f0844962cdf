"""Admission's checks on a translated spec, whose models go by Triton's names."""

from dataclasses import replace

from batchyard_api import API_VERSION, KIND, structure
from batchyard_api.problems import Problem
from batchyard_api.resource import ENSEMBLE, InferenceModel, Spec
from batchyard_api.rules import RULES
from batchyard_runtime.findings import Unsupported
from batchyard_runtime.triton.translation import Fields

_STAND_IN = "model"


def manifest(object_name: str, model_name: str, spec: Fields) -> Fields:
    name = {"modelName": model_name} if model_name != object_name else {}
    return {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {"name": object_name},
        "spec": {"format": spec["format"], **name, **spec},
    }


def admit(name: str, spec: Fields) -> tuple[InferenceModel | None, list[Problem]]:
    """The model, if it has no problems. Those that Triton would not have are Unsupported."""
    # Only `import` has to make names legal for Kubernetes; messages here should use the real ones.
    steps = [step | {"model": _STAND_IN, "version": 1} for step in spec.get("steps", [])]
    reading = structure.read(manifest(_STAND_IN, name, spec | {"steps": steps}))
    model, problems = reading.model, reading.problems
    if model and not problems:
        real = [
            {"model": step["model"], "version": step.get("version", 1)}
            for step in spec.get("steps", [])
        ]
        metadata = model.metadata.model_copy(update={"name": name})
        model = model.model_copy(
            update={"metadata": metadata, "spec": with_steps(model.spec, real)}
        )
        problems = [problem for rule in RULES for problem in rule.check(model.spec)]
    problems = [_judged(problem, spec["format"]) for problem in problems]
    return None if problems else model, problems


def with_steps(spec: Spec, changes: list[Fields]) -> Spec:
    steps = [step.model_copy(update=new) for step, new in zip(spec.steps, changes, strict=True)]
    return spec.model_copy(update={"steps": steps})


def _judged(problem: Problem, format_: str) -> Problem:
    in_graph = format_ == ENSEMBLE and (problem.path[1] == "steps" or problem.path[-1] == "name")
    if in_graph or (problem.path[1] == "warmUp" and "inputs" in problem.path):
        return replace(problem, warning=False)
    return Unsupported(problem.path, problem.found, problem.expected, problem.fix)
