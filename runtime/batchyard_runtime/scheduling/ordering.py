"""Holds answers back until those of earlier requests have left."""

from collections import OrderedDict
from functools import partial

from batchyard_runtime.errors import ServingError, for_caller
from batchyard_runtime.scheduling.request import Callbacks, Caller, Request
from batchyard_runtime.tensors import Array

Result = list[Array] | ServingError


class Ordering:
    def __init__(self) -> None:
        self._line = OrderedDict[Request, tuple[Caller, Result | None]]()

    def join(self, request: Request) -> None:
        assert request.caller is not None
        self._line[request] = request.caller, None
        settle = partial(self._settle, request)
        request.caller = Callbacks(settle, settle)

    def leave(self, request: Request) -> None:
        """Give up a place. Those behind it move at the next `release`."""
        self._line.pop(request, None)

    def release(self) -> None:
        while self._line:
            caller, result = next(iter(self._line.values()))
            if result is None:
                return
            self._line.popitem(last=False)
            try:
                if isinstance(result, ServingError):
                    raise result
                caller.answer(result)
            except Exception as error:
                caller.fail(for_caller(error))

    def _settle(self, request: Request, result: Result) -> None:
        self._line[request] = self._line[request][0], result
        self.release()
