"""Holds answers back until those of earlier requests have left."""

from collections import deque

from batchyard_runtime.errors import ServingError, for_caller
from batchyard_runtime.scheduling.request import Caller, Request
from batchyard_runtime.tensors import Array


class Ordering:
    def __init__(self) -> None:
        self._line = deque[_Place]()

    def join(self, request: Request) -> None:
        assert request.caller is not None
        request.caller = place = _Place(self, request, request.caller)
        self._line.append(place)

    def release(self) -> None:
        while self._line and self._line[0].is_settled:
            self._line.popleft().leave()


class _Place:
    def __init__(self, ordering: Ordering, request: Request, caller: Caller) -> None:
        self._ordering, self._request, self._caller = ordering, request, caller
        self._result: list[Array] | ServingError | None = None

    @property
    def is_settled(self) -> bool:
        return self._result is not None or self._request.caller is None

    def answer(self, outputs: list[Array]) -> None:
        self._result = outputs
        self._ordering.release()

    def fail(self, error: ServingError) -> None:
        self._result = error
        self._ordering.release()

    def leave(self) -> None:
        if self._request.caller is None or self._result is None:
            return
        self._request.caller = None
        try:
            if isinstance(self._result, ServingError):
                raise self._result
            self._caller.answer(self._result)
        except Exception as error:
            self._caller.fail(for_caller(error))
