"""Which models a Python model's code calls, as far as its text tells. None of it is run."""

import ast
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from batchyard_runtime.triton import folders

# The functions that name a model, each with the place of that argument. The version follows it.
_PLACES = {"InferenceRequest": 4, "is_model_ready": 0}


class Call(NamedTuple):
    file: Path
    line: int
    model: str | None
    version: int | None
    """Each is None if it is only known when the code runs. Version -1 is the newest."""


def find(folder: Path, version: int) -> Iterator[Call]:
    """The calls in the model's folder, apart from other versions' and installed packages'."""
    texts, places = dict(_sources(folder, version)), dict(_PLACES)
    trees: dict[Path, ast.AST] = {}
    # A name that one file gives to a function may be used, or changed again, in another.
    searched = 0
    while searched < len(places):
        searched = len(places)
        for file, text in texts.items():
            if any(name.encode() in text for name in places):
                trees[file] = trees.get(file) or _tree(text)
                places |= dict(_aliases(trees[file], places))
    for file in sorted(trees):
        yield from sorted(_calls(file, trees[file], places), key=lambda call: call.line)


def _sources(folder: Path, version: int) -> Iterator[tuple[Path, bytes]]:
    others = {folder / str(each) for each in folders.versions(folder) if each != version}
    for parent, children, names in folders.walk(folder):
        children[:] = [c for c in children if c != "site-packages" and parent / c not in others]
        for file in (parent / name for name in names if name.endswith(".py")):
            with suppress(OSError):  # Python cannot import it either
                yield file, file.read_bytes()


def _tree(text: bytes) -> ast.AST:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])


def _name(node: ast.AST) -> str:
    match node:
        case ast.Attribute(attr=name) | ast.Name(id=name):
            return name
        case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(name)), *_]):
            return name
    return ""


def _aliases(tree: ast.AST, places: Mapping[str, int]) -> Iterator[tuple[str, int]]:
    for node in ast.walk(tree):
        match node:
            case ast.alias(name, str(alias)) if name in places:
                yield alias, places[name]
            case ast.Assign([target], value) if _name(value) in places and _name(target):
                yield _name(target), places[_name(value)]


def _calls(file: Path, tree: ast.AST, places: Mapping[str, int]) -> Iterator[Call]:
    for node in ast.walk(tree):
        match node:
            case ast.Call(function) if _name(function) in places:
                yield Call(file, node.lineno, *_target(node, places[_name(function)]))
            case ast.Call(ast.Name("isinstance" | "issubclass")):
                pass
            # Handed on, as to functools.partial, or subclassed: its calls cannot be followed.
            case ast.Call(args=used) | ast.ClassDef(bases=used):
                if any(_name(each) in places for each in used):
                    yield Call(file, node.lineno, None, None)


def _target(call: ast.Call, place: int) -> tuple[str | None, int | None]:
    starred = any(isinstance(each, ast.Starred) for each in call.args)
    names = "model_name", "model_version"
    given: dict[str | None, ast.expr] = {each.arg: each.value for each in call.keywords}
    given |= zip(names, [] if starred else call.args[place:], strict=False)
    match given.get("model_name"):
        case ast.Constant(str(model)):
            pass
        case _:
            return None, None
    if "model_version" not in given:
        return model, None if starred or None in given else -1
    try:
        return model, int(ast.literal_eval(given["model_version"]) or -1)
    except (ValueError, TypeError):
        return model, None
