"""What a model answers, and what it gets back from a call."""

import json
from collections.abc import Iterable
from typing import Any

from batchyard_runtime.backends.python.wire import BROKEN, Code, Result
from batchyard_runtime.backends.python.worker.link import TritonModelException
from batchyard_runtime.backends.python.worker.utils.datatypes import text
from batchyard_runtime.backends.python.worker.utils.tensor import Tensor, named, pack, repeated

Parameters = dict[str, bool | int | float | str]


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG = list(Code)[:4]
    UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = list(Code)[4:]

    def __init__(self, message: object, code: int = Code.INTERNAL) -> None:
        self._message, self._code = text(message), Code(code)

    def __str__(self) -> str:
        return self._message

    def message(self) -> str:
        return self._message

    def code(self) -> Code:
        return self._code


class InferenceResponse:
    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        self._tensors = list(output_tensors)
        self._packed = pack(self._tensors)
        self._error = error if error is None or type(error) is TritonError else TritonError(error)
        self._parameters = plain(parameters) if parameters else None

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters or {})


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return named(inference_response._tensors, name)


def result_of(response: InferenceResponse, outputs: tuple[str, ...]) -> Result:
    if error := response._error:
        return None, (int(error.code()), error.message())
    packed, kinds, data = response._packed, [], []
    for name in repeated(response._tensors) if len(packed) < len(response._tensors) else ():
        if name in outputs:
            return None, (BROKEN, f"returned two tensors named {json.dumps(name)}: return one")
    for name in outputs:
        if name not in packed:
            found = f"only {json.dumps(list(packed))}" if packed else "nor any other"
            return None, (BROKEN, f"returned no output {json.dumps(name)}, {found}")
        datatype, shape, raw = packed[name]
        kinds.append((datatype, shape))
        data.append(raw)
    return tuple(kinds), data


def plain(parameters: Any) -> Parameters:
    """Parameters as a dict, or as the JSON that `request.parameters()` gives, in built-in types."""
    given = json.loads(parameters or "{}") if isinstance(parameters, str) else parameters
    for key, value in given.items():
        if not isinstance(key, str) or not isinstance(value, int | float | str):
            raise TritonModelException(
                f"parameter {key!r} is {type(value).__name__}: a parameter's name is a string, "
                "and its value a bool, a number or a string"
            )
    result: Parameters = json.loads(json.dumps(given))
    return result
