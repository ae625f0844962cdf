"""The one interface between a model's scheduler and what runs its batches."""

from collections.abc import Callable
from typing import Protocol

from batchyard_runtime.scheduling.request import Outcome, Request

Done = Callable[[list[Outcome]], None]
ANY_ROWS = 2**31


class Instances(Protocol):
    """Everything here is called on the event loop, and calls back on it."""

    provider: str
    """What really computes, such as CUDAExecutionProvider."""
    on_room: Callable[[], None]
    """Set by the scheduler. To be called whenever `room` may have grown."""

    @property
    def ready(self) -> bool:
        """False while nothing can run. Requests wait in the queue meanwhile."""

    @property
    def idle(self) -> bool: ...

    def room(self) -> int:
        """The most rows that a batch may have if it starts now; 0 if none can start."""

    def start(self, batch: list[Request], done: Done) -> None:
        """Run requests of one lane, and never raise.

        `done` may be called at once or later, and several times, until each request has been in
        exactly one outcome. Outputs have been checked against the spec by then.
        """

    async def close(self) -> None: ...
