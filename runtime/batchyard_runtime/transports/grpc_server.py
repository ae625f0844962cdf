"""The gRPC port, on grpcio."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

import grpc

from batchyard_runtime.catalog import Catalog
from batchyard_runtime.errors import ServingError, for_caller
from batchyard_runtime.protocol import grpc_calls, grpc_methods
from batchyard_runtime.protocol.grpc_calls import Inference, Result, Stream
from batchyard_runtime.settings import Settings

_UNLIMITED = 2**31 - 1


class GrpcServer:
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._catalog, self._host = catalog, settings.host
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            method: grpc.unary_unary_rpc_method_handler(self._handler(method))
            for method in grpc_methods.METHODS
        }
        handlers[grpc_calls.INFER] = grpc.unary_unary_rpc_method_handler(self._infer)
        handlers[grpc_calls.STREAM] = grpc.stream_stream_rpc_method_handler(self._stream)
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
                return grpc_methods.answer(self._catalog, method, data)
            except Exception as error:
                return _refuse(context, for_caller(error))

        return handle

    async def _infer(self, data: bytes, context: Any) -> bytes:
        waiter = asyncio.Future[Result]()
        inference = Inference(lambda result: None if waiter.done() else waiter.set_result(result))
        inference.start(self._catalog, data)
        try:
            result = await waiter
        finally:
            inference.cancel()
        return result if isinstance(result, bytes) else _refuse(context, result)

    async def _stream(self, requests: AsyncIterator[bytes], context: Any) -> None:
        strict = (grpc_calls.STRICT_STREAM_HEADER, "true") in tuple(context.invocation_metadata())
        replies, room = (
            asyncio.Queue[Result | None](),
            asyncio.Semaphore(grpc_calls.MOST_IN_A_STREAM),
        )
        stream = Stream(self._catalog, replies.put_nowait, strict=strict)

        async def read() -> None:
            async for data in requests:
                await room.acquire()
                stream.receive(data)

        reading = asyncio.create_task(read())
        reading.add_done_callback(lambda _: replies.put_nowait(None))
        try:
            while not reading.done() or stream.unanswered or not replies.empty():
                reply = await replies.get()
                if isinstance(reply, ServingError):
                    _refuse(context, reply)
                    return
                if reply is not None:
                    await context.write(reply)
                    room.release()
        finally:
            reading.cancel()
            stream.cancel()


def _refuse(context: Any, error: ServingError) -> bytes:
    context.set_code(grpc.StatusCode[error.grpc_status])
    context.set_details(grpc_methods.details(error))
    return b""
