"""Imports a model.py as Triton does, and says where it went wrong."""

import importlib.util
import site
import sys
import traceback
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any

from batchyard_runtime.backends.python.wire import Setup


def model_class(setup: Setup) -> Any:
    file, folder = Path(setup.file), Path(setup.folder)
    homes = [each for each in file.parents if each.is_relative_to(folder)]
    _prefer([home / "site-packages" for home in homes])
    # Only now, so that a NumPy among the model's own packages is the one that both use.
    from batchyard_runtime.backends.python.worker import utils

    utils.get_model_dir = lambda: str(file.parent)
    sys.modules["triton_python_backend_utils"] = sys.modules["c_python_backend_utils"] = utils
    # Last, as in Triton, so that no sibling hides an installed module.
    sys.path += map(str, homes)
    package = file.parent.name if file.parent.name.isdecimal() else "model_folder"
    _run(package, file.with_name("__init__.py"), is_package=True)
    name = f"{package}.{file.stem}"
    return (sys.modules.get(name) or _run(name, file, is_package=False)).TritonPythonModel


def cause(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def located(error: BaseException, setup: Setup) -> tuple[str, str, int]:
    """The cause in words; then the file and last line of the model's own code that led to it."""
    places = [(each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__)]
    text = cause(error)
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
        text = f"{type(error).__name__}: {error.msg}"
    for name, line in reversed(places):
        path = Path(name)
        if path.is_relative_to(setup.folder) and not _installed(path.relative_to(setup.folder)):
            return f"{text} ({path.relative_to(setup.folder)}, line {line})", name, line or 1
    return f"{text} ({Path(setup.file).name})", setup.file, 1


def _installed(path: Path) -> bool:
    return "site-packages" in path.parts


def _prefer(folders: list[Path]) -> None:
    """Put packages after the standard library, but before those that the server has."""
    before = list(sys.path)
    for folder in filter(Path.is_dir, folders):
        site.addsitedir(str(folder))
    added = [each for each in sys.path if each not in before]
    installed = {*site.getsitepackages(), site.getusersitepackages()}
    at = next((i for i, each in enumerate(before) if each in installed), len(before))
    sys.path[:] = [*before[:at], *added, *before[at:]]


def _run(name: str, file: Path, *, is_package: bool) -> Any:
    loader = SourceFileLoader(name, str(file)) if file.is_file() else None
    spec = ModuleSpec(name, loader, origin=str(file) if loader else None)
    spec.has_location = loader is not None
    if is_package:
        spec.submodule_search_locations = [str(file.parent)]
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if loader:
        loader.exec_module(module)
    return module
