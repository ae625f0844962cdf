"""The gRPC methods other than inference: from a request's bytes to the reply's."""

from collections.abc import Callable
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from batchyard_runtime.catalog import Catalog
from batchyard_runtime.errors import BadRequestError, ServingError
from batchyard_runtime.protocol import descriptions
from batchyard_runtime.protocol.descriptions import Description

SERVICE = "inference.GRPCInferenceService"

METHODS: dict[str, Callable[[Catalog, Any], Description]] = {
    "ServerLive": lambda catalog, _: {"live": True},
    "ServerReady": lambda catalog, _: {"ready": catalog.ready},
    "ModelReady": lambda catalog, of: {"ready": catalog.is_ready(of.name, of.version)},
    "ServerMetadata": lambda catalog, _: descriptions.server(),
    "ModelMetadata": lambda catalog, of: descriptions.metadata(catalog, of.name, of.version),
    "ModelConfig": lambda catalog, of: {
        "config": descriptions.config(catalog, of.name, of.version)
    },
    "ModelStatistics": lambda catalog, of: descriptions.statistics(catalog, of.name, of.version),
    "RepositoryIndex": lambda catalog, of: {
        "models": descriptions.index(catalog, only_ready=of.ready)
    },
}


def details(error: ServingError) -> str:
    # The text travels percent-encoded in a header, and clients refuse headers above 8 kB.
    return str(error).encode()[:2000].decode(errors="ignore")


def parse(method: str, data: bytes) -> Any:
    try:
        return getattr(service_pb2, f"{method}Request").FromString(data)
    except DecodeError:
        raise BadRequestError(
            f"the message is not a {method}Request: generate the client from the KServe v2 protocol"
        ) from None


def answer(catalog: Catalog, method: str, data: bytes) -> bytes:
    reply = getattr(service_pb2, f"{method}Response")()
    json_format.ParseDict(METHODS[method](catalog, parse(method, data)), reply)
    return bytes(reply.SerializeToString())
