"""Which models a Python model's code calls, as far as its text tells. None of it is run."""

import ast
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_REQUEST = "InferenceRequest"
_LARGEST_FILE = 2**20


class Call(NamedTuple):
    file: Path
    line: int
    model: str | None
    """None if the name is only known when the code runs."""
    version: int


def find(folder: Path, version: int) -> Iterator[Call]:
    """The calls in the version's folder, and in the modules that all versions share."""
    files = sorted(folder.glob("*.py"))
    for parent, children, names in os.walk(folder / str(version)):
        children[:] = sorted(each for each in children if each != "site-packages")
        files += [Path(parent, name) for name in sorted(names) if name.endswith(".py")]
    for file in files:
        for node in ast.walk(_tree(file)):
            match node:
                case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)) if (
                    name == _REQUEST
                ):
                    given = {
                        each.arg: each.value.value
                        for each in node.keywords
                        if isinstance(each.value, ast.Constant)
                    }
                    model, number = given.get("model_name"), given.get("model_version")
                    yield Call(
                        file,
                        node.lineno,
                        model if isinstance(model, str) else None,
                        number if isinstance(number, int) else -1,
                    )


def _tree(file: Path) -> ast.AST:
    try:
        with file.open("rb") as stream, warnings.catch_warnings(action="ignore"):
            text = stream.read(_LARGEST_FILE)
            return ast.parse(text if _REQUEST.encode() in text else "")
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])  # Python cannot import it either
