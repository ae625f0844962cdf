"""A checked request on its way through a model."""

from dataclasses import dataclass
from typing import Protocol

from batchyard_runtime.errors import ServingError
from batchyard_runtime.layout import Layout
from batchyard_runtime.tensors import Array, Data


@dataclass(frozen=True, slots=True)
class Call:
    """All that a request asks for, apart from its values. Like requests share one."""

    layout: Layout
    outputs: tuple[str, ...]
    priority: int
    timeout_ns: int
    lane: str
    """Requests wait together, and are joined, exactly when this is equal."""


class Caller(Protocol):
    """Gets exactly one of these calls, on the event loop, unless it abandons the request."""

    def answer(self, outputs: list[Array]) -> None: ...

    def fail(self, error: ServingError) -> None: ...


class Request:
    __slots__ = ("arrived", "call", "caller", "data", "rows", "size")
    arrived: int

    def __init__(self, call: Call, data: list[Data], size: int, caller: Caller | None) -> None:
        self.call = call
        self.rows = call.layout.rows
        self.data = data
        """One item for each of the layout's slots."""
        self.size = size
        self.caller = caller
        """None once nobody waits for the answer."""
