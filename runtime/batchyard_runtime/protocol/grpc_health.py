"""grpc.health.v1, for Kubernetes' gRPC probes and for balancers that watch their backends."""

import asyncio

from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from batchyard_api.problems import show
from batchyard_runtime.catalog import Catalog
from batchyard_runtime.errors import NotFoundError, ServingError
from batchyard_runtime.protocol import grpc_methods
from batchyard_runtime.protocol.grpc_calls import Send

SERVICE = "grpc.health.v1.Health"

_WHOLE_SERVER = ("", grpc_methods.SERVICE)
# Readiness is worked out from each model's instances when asked for, so nothing announces it.
_WATCH_SECONDS = 0.1


async def check(catalog: Catalog, data: bytes) -> bytes:
    name = grpc_methods.decode(HealthCheckRequest, data).service
    reply = _health(catalog, name)
    if reply.status == HealthCheckResponse.SERVICE_UNKNOWN:
        raise NotFoundError(f"there is no service {show(name)}: name a model, or leave it empty")
    return bytes(reply.SerializeToString())


async def list_all(catalog: Catalog, data: bytes) -> bytes:
    statuses = {name: _health(catalog, name) for name in _WHOLE_SERVER}
    return bytes(health_pb2.HealthListResponse(statuses=statuses).SerializeToString())


class Watch:
    """Sends the status at once, and again whenever it has changed."""

    unanswered = 0

    def __init__(self, catalog: Catalog, send: Send) -> None:
        self._catalog, self._send = catalog, send
        self._timer: asyncio.TimerHandle | None = None

    def receive(self, data: bytes, deadline: float) -> None:
        self.cancel()
        try:
            self._look(grpc_methods.decode(HealthCheckRequest, data).service, None)
        except ServingError as error:
            self._send(error)

    def finish(self, error: ServingError | None) -> None:
        if error or not self._timer:
            self._send(error)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _look(self, name: str, last: int | None) -> None:
        reply = _health(self._catalog, name)
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_WATCH_SECONDS, self._look, name, reply.status)
        if reply.status != last:
            self._send(reply.SerializeToString())


def _health(catalog: Catalog, name: str) -> HealthCheckResponse:
    if name not in _WHOLE_SERVER and not catalog.versions(name):
        return HealthCheckResponse(status="SERVICE_UNKNOWN")
    ready = catalog.ready if name in _WHOLE_SERVER else catalog.is_ready(name, "")
    return HealthCheckResponse(status="SERVING" if ready else "NOT_SERVING")
