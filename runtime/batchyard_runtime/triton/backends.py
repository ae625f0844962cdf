"""Which of Triton's backends a model is for."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from batchyard_api.problems import Problem, did_you_mean, listing, show
from batchyard_api.resource import ENSEMBLE, ONNX, PYTHON
from batchyard_runtime.triton.pbtxt import Config

ONNX_RUNTIME, TENSORRT = "onnxruntime", "tensorrt"


class _Known(NamedTuple):
    backend: str
    platform: str
    file: str


# In the order in which Triton tries them.
_KNOWN = [
    _Known("tensorflow", "tensorflow_savedmodel", "model.savedmodel"),
    _Known("tensorflow", "tensorflow_graphdef", "model.graphdef"),
    _Known(TENSORRT, "tensorrt_plan", "model.plan"),
    _Known(ONNX_RUNTIME, "onnxruntime_onnx", "model.onnx"),
    _Known("openvino", "", "model.xml"),
    _Known("pytorch", "pytorch_libtorch", "model.pt"),
    _Known("torch_aoti", "torch_aoti", "model.pt2"),
    _Known(PYTHON, "", "model.py"),
]
_BY_PLATFORM = {each.platform: each.backend for each in _KNOWN if each.platform}


def detect(config: Config, name: str, files: Container[str]) -> str:
    """`files` are those of the model's first version. Empty if nothing tells."""
    if config.backend or config.platform:
        return str(config.backend or _BY_PLATFORM.get(config.platform, ""))
    if config.default_model_filename:
        files = [config.default_model_filename]
    by_name = "" if config.default_model_filename else name.partition(".")[2]
    return next((each.backend for each in _KNOWN if each.file in files), by_name)


def format_of(config: Config) -> str | None:
    """None for a backend that is not served."""
    if config.platform == ENSEMBLE:
        return ENSEMBLE
    return {ONNX_RUNTIME: ONNX, PYTHON: PYTHON}.get(config.backend)


def file_name(config: Config) -> str:
    usual = (each.file for each in _KNOWN if each.backend == config.backend)
    return str(config.default_model_filename or next(usual, ""))


def check(config: Config) -> Iterator[Problem]:
    backend, platform = config.backend, config.platform
    platforms = [each for each, theirs in _BY_PLATFORM.items() if theirs == backend]
    if platform == ENSEMBLE:
        if backend:
            yield Problem(("backend",), show(backend), "none in an ensemble", "remove it")
    elif config.HasField("ensemble_scheduling"):
        found = f"steps in a model whose platform is {show(platform)}"
        fix = 'write platform: "ensemble", with no backend; or remove ensemble_scheduling'
        yield Problem(("ensemble_scheduling",), found, "them only in an ensemble", fix)
    elif not backend and platform:
        known = [ENSEMBLE, *_BY_PLATFORM]
        fix = did_you_mean(platform, known, "use one of those, or name a backend instead")
        if platform in (each.backend for each in _KNOWN):
            fix = f"write backend: {show(platform)} instead"
        yield Problem(("platform",), show(platform), f"one of {listing(known)}", fix)
    elif not backend:
        expected = "a backend, or a model.onnx or model.py in the version's folder"
        fix = 'write backend: "onnxruntime" or backend: "python"'
        yield Problem(("backend",), "nothing that tells the kind of model", expected, fix)
    elif platforms and platform and platform not in platforms:
        expected = f"{' or '.join(platforms)}, as the backend is {backend}"
        yield Problem(("platform",), show(platform), expected, "remove it")
