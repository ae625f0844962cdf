"""A server's life: listen, load, serve, drain, stop."""

import asyncio
import contextlib
import gc
import logging
import signal
from collections.abc import Iterable

import uvloop

from batchyard_api.problems import printable
from batchyard_runtime import loading
from batchyard_runtime.catalog import Catalog
from batchyard_runtime.errors import LoadError
from batchyard_runtime.model import Model
from batchyard_runtime.protocol import http_routes
from batchyard_runtime.settings import Settings
from batchyard_runtime.transports.grpc_server import GrpcServer
from batchyard_runtime.transports.http_connection import Site
from batchyard_runtime.transports.http_server import HttpServer

log = logging.getLogger(__name__)


class StartError(Exception):
    """The server cannot serve what it was given. The text is for the user."""


def run(models: Iterable[Model], settings: Settings) -> None:
    """Serve until SIGTERM, which drains first, or SIGINT, which does not."""
    uvloop.run(_run(models, settings))


async def _run(models: Iterable[Model], settings: Settings) -> None:
    server = Server(models, settings)
    loop = asyncio.get_running_loop()
    signals = asyncio.Queue[signal.Signals]()
    for number in signal.SIGTERM, signal.SIGINT:
        loop.add_signal_handler(number, signals.put_nowait, number)
    try:
        # Listening comes first, so that a slow load is seen as live and not ready.
        await server.listen()
        load, first = asyncio.create_task(server.load()), asyncio.create_task(signals.get())
        await asyncio.wait([load, first], return_when=asyncio.FIRST_COMPLETED)
        if not load.done():
            load.cancel()
            await asyncio.wait([load])
            return
        load.result()
        # What has been made so far stays for good; the collector need not walk it again.
        gc.freeze()
        if await first == signal.SIGTERM:
            server.drain()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(signals.get(), settings.drain_seconds)
    finally:
        # A further Ctrl-C ends the process at once.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        await server.stop()


class Server:
    def __init__(self, models: Iterable[Model], settings: Settings) -> None:
        self.catalog = Catalog(models)
        self.ports: dict[str, int] = {}
        self._settings = settings
        self._http = HttpServer(Site(self.catalog, settings, http_routes.INFERENCE))
        self._transports: dict[str, HttpServer | GrpcServer] = {
            "http": self._http,
            "grpc": GrpcServer(self.catalog, settings),
            "metrics": HttpServer(Site(self.catalog, settings, http_routes.METRICS)),
        }

    async def listen(self) -> None:
        for name, transport in self._transports.items():
            port = getattr(self._settings, f"{name}_port")
            try:
                self.ports[name] = await transport.start(port)
            except OSError as error:
                raise StartError(
                    f"cannot listen on {self._settings.host}:{port} ({error.strerror or error}). "
                    f"Fix: stop what is using the port, or choose another with --{name}-port"
                ) from None
        addresses = (f"{name} on {self._settings.host}:{port}" for name, port in self.ports.items())
        log.info("listening: %s", ", ".join(addresses))

    async def load(self) -> None:
        for model in loading.members_first(self.catalog.models, self.catalog):
            try:
                await loading.load(model, self.catalog, self._settings)
            except Exception as error:
                cause = str(error)
                if not isinstance(error, LoadError):
                    log.exception("%s: loading failed unexpectedly", model.name)
                    cause = printable(f"{type(error).__name__}: {error}")
                raise StartError(f"model {model.name} failed to load: {cause}") from None
        log.info("ready")

    def drain(self) -> None:
        """Stop being ready, and send callers elsewhere, while still answering them."""
        log.info("draining for %g s", self._settings.drain_seconds)
        self.catalog.draining = True
        self._http.retire_connections()

    async def stop(self) -> None:
        """Refuse new requests, and answer those that were taken, within the exit timeout."""
        self.catalog.draining = self.catalog.stopping = True
        self._http.retire_connections()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._settings.exit_timeout
        schedulers = [model.scheduler for model in self.catalog.models if model.loaded]
        while loop.time() < deadline and not all(each.idle for each in schedulers):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await asyncio.gather(*(model.close() for model in self.catalog.models))
        grace = max(0.1, deadline - loop.time())
        await asyncio.gather(*(self._transports[name].stop(grace) for name in self.ports))
