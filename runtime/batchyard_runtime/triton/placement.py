"""Where a model runs and how many times at once: instance groups and ONNX Runtime's options."""

import re
from collections.abc import Iterator
from typing import Any

from batchyard_api.problems import Problem, show
from batchyard_runtime.triton import backends, pbtxt
from batchyard_runtime.triton.pbtxt import Config

_THREADS = "intra_op_thread_count"
# Triton's parameters are numbers, where the CUDA provider takes words.
_CUDA_OPTIONS: dict[str, list[str] | None] = {
    "cudnn_conv_algo_search": ["EXHAUSTIVE", "HEURISTIC", "DEFAULT"],
    "arena_extend_strategy": ["kNextPowerOfTwo", "kSameAsRequested"],
    "do_copy_in_default_stream": ["0", "1"],
    "gpu_mem_limit": None,
}
ONNX_PARAMETERS = (_THREADS, *_CUDA_OPTIONS)
_BOOLEANS = {"false": 0, "off": 0, "true": 1, "on": 1}


def kinds(config: Config) -> set[str]:
    return {pbtxt.word(group, "kind") for group in config.instance_group} or {"KIND_AUTO"}


def is_auto(config: Config) -> bool:
    """Whether the model takes a GPU if there is one, and does without if not."""
    return "KIND_GPU" not in kinds(config) and kinds(config) != {"KIND_CPU"}


def wants_gpu(config: Config, *, auto_takes_gpu: bool) -> bool:
    return "KIND_GPU" in kinds(config) or (is_auto(config) and auto_takes_gpu)


def listed_gpus(config: Config) -> list[int]:
    return sorted({gpu for group in config.instance_group for gpu in group.gpus})


def instances(config: Config) -> int:
    groups = config.instance_group
    return sum(max(group.count, 1) * max(len(group.gpus), 1) for group in groups) or 1


def check(config: Config) -> Iterator[Problem]:
    for name in ONNX_PARAMETERS if config.backend == backends.ONNX_RUNTIME else ():
        if name in config.parameters and _number(config, name) is None:
            words = _CUDA_OPTIONS.get(name)
            expected = f"a whole number from 0{f' to {len(words) - 1}' if words else ''}"
            found = show(config.parameters[name].string_value)
            yield Problem(("parameters", name), found, expected, "write one, or remove it")


def fields(config: Config, *, auto_takes_gpu: bool) -> dict[str, Any]:
    """The spec's `instances`, `gpu` and `onnx`."""
    on_gpu = wants_gpu(config, auto_takes_gpu=auto_takes_gpu)
    gpus = len(listed_gpus(config)) or 1 if on_gpu else 0
    spec: dict[str, Any] = {"gpu": {"count": gpus} if gpus else None}
    spec["instances"] = instances(config) if instances(config) != (gpus or 1) else None
    if config.backend == backends.ONNX_RUNTIME:
        options = _cuda_options(config) if gpus else None
        spec["onnx"] = {"threads": _number(config, _THREADS) or None, "providerOptions": options}
    return spec


def _cuda_options(config: Config) -> dict[str, str]:
    options: dict[str, str] = {}
    for each in config.optimization.execution_accelerators.gpu_execution_accelerator:
        options |= dict(sorted(each.parameters.items())) if each.name == "cuda" else {}
    for name, words in _CUDA_OPTIONS.items():
        if (number := _number(config, name)) is not None:
            options[name] = words[number] if words else str(number)
    return options


def _number(config: Config, name: str) -> int | None:
    """None if the parameter is absent, or is no value that it can have."""
    text = config.parameters[name].string_value.strip() if name in config.parameters else ""
    if name == _THREADS and re.fullmatch("-[0-9]{1,20}", text):
        return 0  # both leave the choice to ONNX Runtime
    number = int(text) if re.fullmatch("[0-9]{1,20}", text) else _BOOLEANS.get(text.lower())
    words = _CUDA_OPTIONS.get(name)
    return None if words and (number or 0) >= len(words) else number
