"""What was found in a set of manifests, for people and for programs."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from batchyard_api.manifests import Document
from batchyard_api.problems import Problem, count, printable
from batchyard_api.resource import InferenceModel


@dataclass(frozen=True)
class Finding:
    file: Path
    line: int
    model: str | None
    problem: Problem

    def as_text(self, kind: str) -> str:
        where = printable(
            f"{self.file}:{self.line}: {kind}{f' in {self.model}' * bool(self.model)}"
        )
        return f"{where}: {self.problem.block()}"

    def as_data(self) -> dict[str, object]:
        problem = self.problem
        return {
            **{"file": str(self.file), "line": self.line, "model": self.model},
            **{"path": problem.field, "found": problem.found},
            **{"expected": problem.expected, "fix": problem.fix},
        }


@dataclass(frozen=True)
class Admitted:
    """A manifest that admission passes."""

    file: Path
    document: Document
    model: InferenceModel

    def finding(self, problem: Problem) -> Finding:
        line = self.document.line_of(problem.path)
        return Finding(self.file, line, self.model.metadata.name, problem)


@dataclass
class Report:
    admitted: list[Admitted] = field(default_factory=list)
    errors: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)

    @property
    def valid(self) -> bool:
        return not self.errors

    def as_text(self) -> str:
        blocks = [each.as_text("error") for each in self.errors]
        blocks += [each.as_text("warning") for each in self.warnings]
        names = ", ".join(each.model.metadata.name for each in self.admitted)
        verdict = (
            f"valid: {names}" if self.valid else f"invalid: {count(len(self.errors), 'problem')}"
        )
        return "\n\n".join([*blocks, verdict])

    def as_json(self) -> str:
        data = {
            "valid": self.valid,
            "problems": [each.as_data() for each in self.errors],
            "warnings": [each.as_data() for each in self.warnings],
        }
        return json.dumps(data, indent=2)
