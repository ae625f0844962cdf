"""How a server is set up, apart from its models."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from batchyard_api import GRPC_PORT, HTTP_PORT, METRICS_PORT


class Device(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


@dataclass(frozen=True)
class Storage:
    cache: Path | None = None
    """Where downloads go. None is the user's cache, which Hugging Face's tools share."""
    mounts: Mapping[str, Path] = field(default_factory=dict)
    """The folder that holds each volume, by a name such as `pvc://models`."""


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    http_port: int = HTTP_PORT
    grpc_port: int = GRPC_PORT
    metrics_port: int = METRICS_PORT
    device: Device | None = None
    """None follows each manifest's `gpu`, so that leaving a GPU is always something asked for."""
    storage: Storage = field(default_factory=Storage)
    max_request_bytes: int = 64 * 2**20
    max_json_depth: int = 100
    drain_seconds: float = 5
    """Requests keep arriving after SIGTERM, until every node has heard that the pod is going."""
    exit_timeout: float = 30
    max_connection_age: float = 0
    """A Service balances connections, so callers only find new pods by connecting again."""
