"""A problem, with the file and line that it is about."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from batchyard_api.problems import Problem, printable

INVALID, NOT_SERVED = 1, 3
"""The command's exit codes."""


class Unsupported(Problem):
    """Something that Triton serves and batchyard does not."""


@dataclass(frozen=True, kw_only=True)
class InCode(Problem):
    """A fault of a Python model's own code."""

    file: Path
    line: int = 1


@dataclass(frozen=True)
class Finding:
    file: Path
    line: int
    model: str | None
    problem: Problem

    @property
    def kind(self) -> str:
        if isinstance(self.problem, Unsupported):
            return "unsupported"
        return "warning" if self.problem.warning else "error"

    def __str__(self) -> str:
        return f"{printable(str(self.file))}:{self.line}: {self.problem}"

    def as_text(self) -> str:
        where = f"{self.file}:{self.line}: {self.kind}{f' in {self.model}' * bool(self.model)}"
        return f"{printable(where)}: {self.problem.block()}"

    def as_data(self) -> dict[str, object]:
        problem = self.problem
        return {
            **{"file": str(self.file), "line": self.line, "model": self.model},
            **{"path": problem.field, "found": problem.found},
            **{"expected": problem.expected, "fix": problem.fix},
        }


def exit_code(findings: Iterable[Finding]) -> int:
    kinds = {finding.kind for finding in findings}
    return INVALID if "error" in kinds else NOT_SERVED if "unsupported" in kinds else 0
