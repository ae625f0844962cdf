"""What a model.py imports as `triton_python_backend_utils`."""

import logging
from collections.abc import Callable
from typing import Any, NoReturn

from batchyard_runtime.backends.python.worker.link import TritonModelException, server
from batchyard_runtime.backends.python.worker.utils.config import (
    ModelConfig,
    get_input_config_by_name,
    get_output_config_by_name,
    using_decoupled_model_transaction_policy,
)
from batchyard_runtime.backends.python.worker.utils.datatypes import (
    TRITON_STRING_TO_NUMPY,
    deserialize_bytes_tensor,
    numpy_to_triton_type,
    serialize_byte_tensor,
    text,
    triton_string_to_numpy,
    triton_to_numpy_type,
)
from batchyard_runtime.backends.python.worker.utils.metrics import Metric, MetricFamily
from batchyard_runtime.backends.python.worker.utils.requests import (
    TRITONSERVER_MEMORY_CPU,
    TRITONSERVER_MEMORY_GPU,
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_END,
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_START,
    TRITONSERVER_REQUEST_RELEASE_ALL,
    TRITONSERVER_RESPONSE_COMPLETE_FINAL,
    InferenceRequest,
    InferenceResponseSender,
    InferenceTrace,
    PreferredMemory,
    get_input_tensor_by_name,
)
from batchyard_runtime.backends.python.worker.utils.responses import (
    InferenceResponse,
    TritonError,
    get_output_tensor_by_name,
)
from batchyard_runtime.backends.python.worker.utils.tensor import Tensor

__all__ = [
    "TRITONSERVER_MEMORY_CPU",
    "TRITONSERVER_MEMORY_GPU",
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_END",
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_START",
    "TRITONSERVER_REQUEST_RELEASE_ALL",
    "TRITONSERVER_REQUEST_RELEASE_RESCHEDULE",
    "TRITONSERVER_RESPONSE_COMPLETE_FINAL",
    "TRITON_STRING_TO_NUMPY",
    "InferenceRequest",
    "InferenceResponse",
    "InferenceResponseSender",
    "InferenceTrace",
    "Logger",
    "Metric",
    "MetricFamily",
    "ModelConfig",
    "PreferredMemory",
    "Tensor",
    "TritonError",
    "TritonModelException",
    "deserialize_bytes_tensor",
    "get_input_config_by_name",
    "get_input_tensor_by_name",
    "get_model_dir",
    "get_output_config_by_name",
    "get_output_tensor_by_name",
    "is_model_ready",
    "load_model",
    "numpy_to_triton_type",
    "serialize_byte_tensor",
    "triton_string_to_numpy",
    "triton_to_numpy_type",
    "unload_model",
    "using_decoupled_model_transaction_policy",
]

TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2

get_model_dir: Callable[[], str]
"""Set before the model is imported."""


class Logger:
    VERBOSE, INFO, WARNING, ERROR = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR

    @staticmethod
    def log(message: object, level: int = INFO) -> None:
        server.log(int(level), text(message))

    @staticmethod
    def log_verbose(message: object) -> None:
        Logger.log(message, Logger.VERBOSE)

    @staticmethod
    def log_info(message: object) -> None:
        Logger.log(message, Logger.INFO)

    @staticmethod
    def log_warn(message: object) -> None:
        Logger.log(message, Logger.WARNING)

    @staticmethod
    def log_error(message: object) -> None:
        Logger.log(message, Logger.ERROR)


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    return bool(server.ask("is_ready", text(model_name), text(model_version)))


def load_model(*_: Any, **__: Any) -> NoReturn:
    raise TritonModelException(
        "a model cannot load or unload others here: serve them from the start, and call them"
    )


unload_model = load_model
