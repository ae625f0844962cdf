"""The gRPC port, on grpcio."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import grpc

from batchyard_runtime.catalog import Catalog
from batchyard_runtime.errors import ServingError, for_caller
from batchyard_runtime.protocol import grpc_infer, grpc_methods
from batchyard_runtime.scheduling.request import Request
from batchyard_runtime.settings import Settings
from batchyard_runtime.tensors import Array

# The text travels percent-encoded in a header, and clients refuse headers above 8 kB.
_LONGEST_ERROR_BYTES = 2000
_UNLIMITED = 2**31 - 1


class _Waiter(asyncio.Future[list[Array]]):
    def answer(self, outputs: list[Array]) -> None:
        if not self.done():
            self.set_result(outputs)

    def fail(self, error: ServingError) -> None:
        if not self.done():
            self.set_exception(error)


class GrpcServer:
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._catalog, self._host = catalog, settings.host
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            method: grpc.unary_unary_rpc_method_handler(self._handler(method))
            for method in (grpc_methods.INFER, *grpc_methods.METHODS)
        }
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(grpc_methods.SERVICE, handlers)],
            options=[
                ("grpc.max_receive_message_length", settings.max_request_bytes),
                (
                    "grpc.max_connection_age_ms",
                    round(settings.max_connection_age * 1e3) or _UNLIMITED,
                ),
                # By default a second server shares the port unnoticed, and takes half the calls.
                ("grpc.so_reuseport", 0),
                # By default a burst above 1,000 calls is cancelled at random; queues decide here.
                ("grpc.server.max_pending_requests", _UNLIMITED),
                ("grpc.server.max_pending_requests_hard_limit", _UNLIMITED),
                # By default a client whose keep-alive is under 5 minutes loses its connection.
                ("grpc.keepalive_permit_without_calls", 1),
                ("grpc.http2.min_ping_interval_without_data_ms", 1000),
            ],
        )

    async def start(self, port: int) -> int:
        host = f"[{self._host}]" if ":" in self._host else self._host
        try:
            port = self._server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            raise OSError("the address is in use, or is not this machine's") from None
        await self._server.start()
        return port

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)

    def _handler(self, method: str) -> Callable[[bytes, Any], Coroutine[Any, Any, bytes]]:
        async def handle(data: bytes, context: Any) -> bytes:
            try:
                if method == grpc_methods.INFER:
                    return await self._infer(data)
                return grpc_methods.answer(self._catalog, method, data)
            except Exception as cause:
                error = for_caller(cause)
                context.set_code(grpc.StatusCode[error.grpc_status])
                context.set_details(
                    str(error).encode()[:_LONGEST_ERROR_BYTES].decode(errors="ignore")
                )
                return b""

        return handle

    async def _infer(self, data: bytes) -> bytes:
        message = grpc_methods.parse(grpc_methods.INFER, data)
        model = self._catalog.serving(message.model_name, message.model_version)
        waiter = _Waiter()
        try:
            plan, values = grpc_infer.read(model, message)
            request = Request(plan.call, values, plan.call.layout.size or len(data), waiter)
            model.scheduler.submit(request)
        except ServingError as error:
            model.statistics.failed(error)
            raise
        del message
        try:
            return grpc_infer.write(plan, await waiter)
        except asyncio.CancelledError:
            model.scheduler.abandon(request)
            raise
