"""Triton's error codes, which a model's code speaks, and the server's errors for them."""

from batchyard_api.problems import show
from batchyard_runtime import errors
from batchyard_runtime.backends.python.wire import BROKEN, Code, Fault
from batchyard_runtime.errors import ServingError

_ERRORS: dict[int, type[ServingError]] = {
    Code.UNKNOWN: errors.UnknownError,
    Code.INTERNAL: errors.InternalError,
    Code.NOT_FOUND: errors.NotFoundError,
    Code.INVALID_ARG: errors.RefusedByModelError,
    Code.UNAVAILABLE: errors.UnavailableError,
    Code.UNSUPPORTED: errors.UnsupportedError,
    Code.ALREADY_EXISTS: errors.AlreadyExistsError,
    Code.CANCELLED: errors.AbandonedError,
}
_CODES = {kind.grpc_status: int(code) for code, kind in _ERRORS.items()}
_CODES[errors.TooLargeError.grpc_status] = int(Code.INVALID_ARG)
# gRPC's clients drop a status whose message passes a few kilobytes.
_LONGEST_BYTES = 2000


def error_of(fault: Fault, model: str) -> ServingError:
    code, raw = fault[0], fault[1].encode(errors="backslashreplace")
    message = raw[:_LONGEST_BYTES].decode(errors="ignore") + "..." * (len(raw) > _LONGEST_BYTES)
    if code == BROKEN:
        return errors.InternalError(f"model {show(model)} {message}")
    return _ERRORS[code](message)


def fault_of(error: ServingError) -> Fault:
    return _CODES.get(error.grpc_status, int(Code.INTERNAL)), str(error)
