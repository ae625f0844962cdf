"""Inference over gRPC, one call or a stream of them, from bytes to bytes and with no task."""

from collections import deque
from collections.abc import Callable

from tritonclient.grpc import service_pb2

from batchyard_runtime.catalog import Catalog
from batchyard_runtime.errors import ServingError, for_caller
from batchyard_runtime.protocol import grpc_infer, grpc_methods
from batchyard_runtime.scheduling.request import Request
from batchyard_runtime.tensors import Array

Result = bytes | ServingError

INFER = "ModelInfer"
STREAM = "ModelStreamInfer"
STRICT_STREAM_HEADER = "triton_grpc_error"
MOST_IN_A_STREAM = 1024
"""Requests of one stream that may be unanswered before the transport stops reading it."""


class Inference:
    """One request. Unless it is cancelled, `respond` gets its result once, perhaps at once."""

    __slots__ = ("_plan", "_request", "_respond", "id")

    def __init__(self, respond: Callable[[Result], None]) -> None:
        self._respond = respond
        self._request: Request | None = None
        self.id = ""

    def start(self, catalog: Catalog, data: bytes) -> None:
        model = None
        try:
            message = grpc_methods.parse(INFER, data)
            self.id = message.id
            model = catalog.serving(message.model_name, message.model_version)
            self._plan, values = grpc_infer.read(model, message)
            call = self._plan.call
            request = Request(call, values, call.layout.size or len(data), self)
            request.id, request.parameters = self.id, self._plan.parameters
            model.scheduler.submit(request)
            self._request = request
        except Exception as cause:
            error = for_caller(cause)
            if model:
                model.statistics.failed(error)
            self._respond(error)

    def cancel(self) -> None:
        if request := self._request:
            self._request = None
            self._plan.model.scheduler.abandon(request)

    def answer(self, outputs: list[Array]) -> None:
        self._request = None
        self._respond(grpc_infer.write(self._plan, outputs))

    def fail(self, error: ServingError) -> None:
        self._request = None
        self._respond(error)


class Stream:
    """Requests run at the same time, and their replies leave in the order of the requests.

    A failed request gets a reply with an `error_message`, and the stream goes on. In a `strict`
    stream, `send` gets the error instead, and the transport ends the stream with it.
    """

    def __init__(self, catalog: Catalog, send: Callable[[Result], None], *, strict: bool) -> None:
        self._catalog, self._send, self._strict = catalog, send, strict
        self._line = deque[Inference]()
        self._results: dict[Inference, Result] = {}

    @property
    def unanswered(self) -> int:
        return len(self._line)

    def receive(self, data: bytes) -> None:
        inference = Inference(lambda result: self._settle(inference, result))
        self._line.append(inference)
        inference.start(self._catalog, data)

    def cancel(self) -> None:
        while self._line:
            self._line.pop().cancel()
        self._results.clear()

    def _settle(self, inference: Inference, result: Result) -> None:
        self._results[inference] = result
        while self._line and self._line[0] in self._results:
            first = self._line.popleft()
            self._send(self._reply(first, self._results.pop(first)))

    def _reply(self, inference: Inference, result: Result) -> Result:
        reply = service_pb2.ModelStreamInferResponse()
        if isinstance(result, bytes):
            reply.infer_response.MergeFromString(result)
        elif self._strict:
            return result
        else:
            reply.error_message, reply.infer_response.id = str(result), inference.id
        reply.infer_response.parameters["triton_final_response"].bool_param = True
        return bytes(reply.SerializeToString())
