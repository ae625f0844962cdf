"""An HTTP port: its listener, and the ageing and closing of its connections."""

import asyncio

from batchyard_runtime.transports.http_connection import Connection, Site

_BACKLOG = 4096
_SWEEP_SECONDS = 1
_HALF_SENT_SECONDS = 60
# Longer than load balancers keep an idle connection, so that none sends into a closing one.
_IDLE_SECONDS = 620


class HttpServer:
    _listener: asyncio.Server
    _sweeper: asyncio.Task[None]

    def __init__(self, site: Site) -> None:
        self._site = site

    async def start(self, port: int) -> int:
        """Returns the port, which for 0 the system chooses."""
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: Connection(self._site), self._site.settings.host, port, backlog=_BACKLOG
        )
        self._sweeper = asyncio.create_task(self._sweep())
        return int(self._listener.sockets[0].getsockname()[1])

    @property
    def busy(self) -> bool:
        return any(connection.busy for connection in self._site.connections)

    def retire_connections(self) -> None:
        for connection in self._site.connections:
            connection.retiring = True

    async def stop(self, grace: float) -> None:
        """Stop listening, and give replies that are on their way `grace` seconds to leave."""
        self._listener.close()
        self._sweeper.cancel()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + grace
        while self._site.connections:
            for connection in list(self._site.connections):
                if loop.time() >= deadline or not connection.busy:
                    connection.close(flush=loop.time() < deadline)
            await asyncio.sleep(0.005)

    async def _sweep(self) -> None:
        oldest = self._site.settings.max_connection_age
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = asyncio.get_running_loop().time()
            for connection in list(self._site.connections):
                connection.retiring |= 0 < oldest < now - connection.opened
                connection.silent_sweeps = 0 if connection.busy else connection.silent_sweeps + 1
                patience = _HALF_SENT_SECONDS if connection.half_sent else _IDLE_SECONDS
                if connection.silent_sweeps * _SWEEP_SECONDS > patience:
                    connection.close(flush=False)
