"""Server reflection, so that tools such as grpcurl need no .proto files."""

from typing import Any

from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from tritonclient.grpc import service_pb2

from batchyard_api.problems import show
from batchyard_runtime.errors import ServingError
from batchyard_runtime.protocol import grpc_methods
from batchyard_runtime.protocol.grpc_calls import Send

# The two versions have the same messages.
SERVICES = ("grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection")

_SERVED: list[Any] = [service_pb2.DESCRIPTOR, health_pb2.DESCRIPTOR, reflection_pb2.DESCRIPTOR]
_NOT_FOUND = 5


class Reflection:
    unanswered = 0

    def __init__(self, send: Send) -> None:
        self._send = send

    def receive(self, data: bytes, deadline: float) -> None:
        try:
            request = grpc_methods.decode(reflection_pb2.ServerReflectionRequest, data)
        except ServingError as error:
            self._send(error)
            return
        reply = reflection_pb2.ServerReflectionResponse(
            valid_host=request.host, original_request=request, **_answer(request)
        )
        self._send(reply.SerializeToString())

    def finish(self, error: ServingError | None) -> None:
        self._send(error)

    def cancel(self) -> None:
        """Every request has been answered."""


def _answer(request: Any) -> dict[str, Any]:
    kind = request.WhichOneof("message_request")
    if kind == "list_services":
        names = [each.full_name for file in _SERVED for each in file.services_by_name.values()]
        return {"list_services_response": {"service": [{"name": name} for name in names]}}
    files = {each.name: each for file in _SERVED for each in _with_imports(file)}
    asked = str(getattr(request, kind)) if kind else ""
    file = files.get(asked if kind == "file_by_filename" else _file_of(asked))
    if file is None:
        text = f"{show(asked)} is not in this server's .proto files"
        return {"error_response": {"error_code": _NOT_FOUND, "error_message": text}}
    if kind == "all_extension_numbers_of_type":
        # These files declare no extensions.
        return {"all_extension_numbers_response": {"base_type_name": asked}}
    protos = [each.serialized_pb for each in _with_imports(file)]
    return {"file_descriptor_response": {"file_descriptor_proto": protos}}


def _with_imports(file: Any) -> list[Any]:
    return [file, *(each for imported in file.dependencies for each in _with_imports(imported))]


def _file_of(symbol: str) -> str:
    pool = service_pb2.DESCRIPTOR.pool
    try:
        return str(pool.FindFileContainingSymbol(symbol).name)
    except KeyError:
        pass
    try:
        return str(pool.FindMethodByName(symbol).containing_service.file.name)
    except KeyError:
        return ""
