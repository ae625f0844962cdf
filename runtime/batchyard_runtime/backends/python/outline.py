"""What can be told about a model.py without running it."""

import ast
import warnings
from pathlib import Path

from batchyard_api.problems import printable
from batchyard_runtime.errors import LoadError
from batchyard_runtime.findings import InCode
from batchyard_runtime.storage import URI

_CLASS = "TritonPythonModel"
_COMPLETE = "auto_complete_config"


def check(file: Path, name: str) -> None:
    """`name` is what the user calls the file."""
    if not {_CLASS, "*"} & _names(_parse(file, name)):
        found = f"no {_CLASS} in {printable(name)}"
        fix = "give the model's class that name"
        expected = f"a class {_CLASS} with a method execute"
        raise LoadError(InCode(URI, found, expected, fix, file=file))


def may_complete_config(file: Path) -> bool:
    """Whether its class has auto_complete_config, or may get it from somewhere else."""
    tree = _parse(file, file.name)
    names = _names(tree)
    classes = {node.name: node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}

    def may_inherit(name: str) -> bool:
        node = classes.pop(name, None)
        if node is None:
            return name not in ("object", "ABC", "abc.ABC")
        return bool(node.decorator_list) or any(may_inherit(ast.unparse(x)) for x in node.bases)

    return _COMPLETE in names or (bool({_CLASS, "*"} & names) and may_inherit(_CLASS))


def _parse(file: Path, name: str) -> ast.Module:
    line = 1
    try:
        # Its warnings are for when it runs.
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes(), name)
            compile(tree, name, "exec", dont_inherit=True)  # finds a stray `return`, too
    except SyntaxError as error:
        line = error.lineno or 1
        found = f"{type(error).__name__}: {error.msg} ({name}, line {line})"
    except (OSError, ValueError, RecursionError, MemoryError) as error:
        found = f"that {name} cannot be read as Python ({error})"
    else:
        return tree
    expected, fix = "a Python source file", "correct the file"
    raise LoadError(InCode(URI, printable(found), expected, fix, file=file, line=line))


def _names(tree: ast.Module) -> set[str]:
    """Every name that is defined, imported or assigned to, at any depth."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.ClassDef(name) | ast.FunctionDef(name) | ast.Name(name, ast.Store()):
                names.add(name)
            case ast.Attribute(_, name, ast.Store()):
                names.add(name)
            case ast.alias(name, alias):
                names.add(alias or name)
    return names
