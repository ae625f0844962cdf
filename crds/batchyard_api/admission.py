"""Whether an InferenceModel may be applied. The webhook, `validate` and `serve` all ask here."""

from collections.abc import Iterator
from dataclasses import dataclass

from batchyard_api import locations, structure
from batchyard_api.problems import FieldPath, Problem, show
from batchyard_api.resource import InferenceModel, Spec
from batchyard_api.rules import RULES


@dataclass(frozen=True)
class Verdict:
    model: InferenceModel | None
    """None exactly when there are problems."""
    problems: list[Problem]


def check(manifest: object, *, in_cluster: bool = False) -> Verdict:
    """Every problem of `manifest`, which is a whole object as JSON would hold it."""
    reading = structure.read(manifest)
    problems = reading.problems
    if reading.model:
        spec = reading.model.spec
        found = list(_local_sources(spec)) if in_cluster else []
        for rule in RULES:
            needs = [("spec", *path.split(".")) for path in rule.reads]
            if not any(_under(path, guess) for path in needs for guess in reading.guessed):
                found += rule.check(spec)
        problems += [p for p in found if not any(_under(p.path, at) for at in reading.guessed)]
    problems.sort(key=lambda problem: structure.position(problem.path))
    return Verdict(None if problems else reading.model, problems)


def _under(path: FieldPath, parent: FieldPath) -> bool:
    pairs = zip(path, parent, strict=False)
    return len(path) >= len(parent) and all(str(a) in ("*", str(b)) for a, b in pairs)


def _local_sources(spec: Spec) -> Iterator[Problem]:
    for index, location in enumerate(spec.source.locations):
        if location.scheme == locations.LOCAL:
            yield Problem(
                ("spec", "source", *(("files", index - 1) if index else ()), "uri"),
                f"the local path {show(location.path)}",
                f"a place that a pod can reach: {', '.join(locations.SCHEMES.values())}",
                "upload the file; below 1 MiB, `kubectl create configmap NAME --from-file=FILE` "
                "makes it configmap://NAME",
            )
