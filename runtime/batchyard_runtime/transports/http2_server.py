"""The gRPC port, on libnghttp2: its listener, and the ageing and closing of its connections."""

import asyncio

from batchyard_runtime.catalog import Catalog
from batchyard_runtime.protocol.grpc_service import Service
from batchyard_runtime.settings import Settings
from batchyard_runtime.transports.http2_connection import Connection

_BACKLOG = 4096
_SWEEP_SECONDS = 1.0
_KEPT_FREE_BYTES = 16 * 2**20


class Http2Server:
    _listener: asyncio.Server
    _sweeper: asyncio.Task[None]

    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._service, self._settings = Service(catalog), settings
        self.connections = set[Connection]()

    async def start(self, port: int) -> int:
        # glibc keeps free memory up to twice the largest block that it has unmapped. Otherwise it
        # would return the frames of every large batch to the system, and fault them in again.
        bytes(_KEPT_FREE_BYTES // 2)
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: Connection(self._service, self._settings.max_request_bytes, self.connections),
            self._settings.host,
            port,
            backlog=_BACKLOG,
        )
        self._sweeper = asyncio.create_task(self._sweep())
        return int(self._listener.sockets[0].getsockname()[1])

    def retire_connections(self) -> None:
        """Only those that are open now: a caller that comes back has nowhere else to go."""
        for connection in list(self.connections):
            connection.retire()

    async def stop(self, grace: float) -> None:
        """Stop listening, and give the calls that were taken `grace` seconds to end."""
        self._listener.close()
        self._sweeper.cancel()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + grace
        while self.connections:
            for connection in list(self.connections):
                if loop.time() < deadline:
                    connection.stop()
                else:
                    connection.abort()
            await asyncio.sleep(0.005)

    async def _sweep(self) -> None:
        oldest = self._settings.max_connection_age
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = asyncio.get_running_loop().time()
            for connection in list(self.connections):
                if 0 < oldest < now - connection.opened:
                    connection.retire()
                connection.sweep()
