"""Gives a model's waiting requests to its instances, and their answers to the callers.

Everything here runs on the event loop, with no task or future for a request. A batch is formed
only when an instance is free for it, so a request can be dropped up to the moment that it runs.
"""

import asyncio
import math
import threading
from queue import SimpleQueue
from time import monotonic_ns, thread_time_ns

from batchyard_api.quantities import spell_bytes
from batchyard_api.resource import Spec
from batchyard_runtime.errors import (
    AbandonedError,
    ServingError,
    TooLargeError,
    UnavailableError,
    for_caller,
)
from batchyard_runtime.memo import Memo
from batchyard_runtime.scheduling.batches import Outcome, Runner
from batchyard_runtime.scheduling.queue import Queue
from batchyard_runtime.scheduling.request import Request
from batchyard_runtime.scheduling.statistics import Statistics

# A batch that was measured to take less than this runs on the loop: the way to a thread and back
# would cost about as much as the run.
_QUICK_NS = 250_000
# How long the loop runs such batches before it reads its sockets again.
_TURN_NS = 2_000_000
# Looking for requests that have timed out reads the whole queue, so it is not done more often.
_EXPIRY_STEP_NS = 5_000_000


class Scheduler:
    def __init__(self, spec: Spec, runner: Runner, queue: Queue, statistics: Statistics) -> None:
        self._runner, self._queue, self._statistics = runner, queue, statistics
        self._loop = asyncio.get_running_loop()
        self._inboxes = [SimpleQueue[list[Request] | None]() for _ in range(spec.instance_count)]
        self._free = list(range(spec.instance_count))
        self._quick_rows = Memo[str, int]()
        self._dispatch_is_next = False
        self._delay_timer: asyncio.TimerHandle | None = None
        self._expiry_timer: asyncio.TimerHandle | None = None
        self._next_expiry = math.inf
        for instance in self._free:
            threading.Thread(target=self._work, args=[instance], daemon=True).start()

    @property
    def idle(self) -> bool:
        return not self._queue.requests and len(self._free) == len(self._inboxes)

    def submit(self, request: Request) -> None:
        """Raises a ServingError if there is no room; otherwise the request's caller will hear."""
        request.arrived = now = monotonic_ns()
        if not self._queue.add(request):
            self._add_to_full_queue(request)
        if now + request.call.timeout_ns < self._next_expiry:
            self._expire_at(now + request.call.timeout_ns)
        if not self._dispatch_is_next and self._free:
            # After this turn of the loop, so that all that it reads becomes one batch.
            self._dispatch_is_next = True
            self._loop.call_soon(self._dispatch)

    def abandon(self, request: Request) -> None:
        request.caller = None
        if self._queue.remove(request):
            self._fail(request, AbandonedError())

    def close(self) -> None:
        """Turn away what still waits, and end the instances' threads once they are free."""
        for request in self._queue.waiting():
            self._queue.remove(request)
            self._fail(request, UnavailableError("the server is stopping: send the request again"))
        for inbox in self._inboxes:
            inbox.put(None)

    def _add_to_full_queue(self, request: Request) -> None:
        queue = self._queue
        if request.size > queue.max_bytes:
            raise TooLargeError(
                f"the request has {spell_bytes(request.size)}, but the model's queue holds at most "
                f"{spell_bytes(queue.max_bytes)} (queue.maxBytes): send less at a time"
            )
        # A burst must not be refused while an instance is free, even if batches leave early.
        while self._free and (batch := queue.take(math.inf)):
            self._inboxes[self._free.pop()].put(batch)
            if queue.add(request):
                return
        limit = f"{spell_bytes(queue.max_bytes)} (queue.maxBytes)"
        if queue.requests >= queue.max_requests:
            limit = f"{queue.max_requests} requests (queue.maxRequests)"
        raise UnavailableError(f"the model's queue is full at {limit}: try again later")

    def _dispatch(self) -> None:
        self._dispatch_is_next = False
        if self._delay_timer:
            self._delay_timer.cancel()
            self._delay_timer = None
        began = monotonic_ns()
        while self._free and self._queue.requests:
            now = monotonic_ns()
            if now - began > _TURN_NS:
                self._dispatch_is_next = True
                self._loop.call_soon(self._dispatch)
                return
            if now >= self._next_expiry:
                self._expire()
                continue
            batch = self._queue.take(now)
            if not batch:
                wait = (self._queue.next_due() - now) / 1e9
                self._delay_timer = self._loop.call_later(wait, self._dispatch)
                return
            rows = sum([request.rows for request in batch])
            if rows <= self._quick_rows.get(batch[0].call.layout.kind, 0):
                self._deliver(*self._run(batch, self._free[-1]))
            else:
                self._inboxes[self._free.pop()].put(batch)

    def _run(self, batch: list[Request], instance: int) -> tuple[list[Outcome], int]:
        # Processor time, since a thread's wall time includes its waits for the busy loop.
        began = thread_time_ns()
        outcomes = self._runner.run(batch, instance)
        return outcomes, thread_time_ns() - began

    def _work(self, instance: int) -> None:
        while batch := self._inboxes[instance].get():
            self._loop.call_soon_threadsafe(self._returned, instance, *self._run(batch, instance))
            del batch  # or its tensors stay in memory for as long as the model is idle

    def _returned(self, instance: int, outcomes: list[Outcome], spent: int) -> None:
        self._free.append(instance)
        self._deliver(outcomes, spent)
        self._dispatch()

    def _deliver(self, outcomes: list[Outcome], spent: int) -> None:
        for outcome in outcomes:
            if isinstance(outcome.answers, ServingError):
                self._fail(outcome.requests[0], outcome.answers)
                continue
            answered = arrivals = 0
            for request, answer in zip(outcome.requests, outcome.answers, strict=True):
                try:
                    if request.caller is None:
                        raise AbandonedError
                    request.caller.answer(answer)
                except Exception as error:
                    self._fail(request, for_caller(error))
                else:
                    answered += 1
                    arrivals += request.arrived
            self._statistics.ran(outcome.executions, answered, arrivals)
        if len(outcomes) == 1 and outcomes[0].executions and self._runner.backend.steady:
            self._learn(outcomes[0], spent)

    def _learn(self, outcome: Outcome, spent: int) -> None:
        """Track the most rows of this shape that run quickly."""
        kind, rows = outcome.requests[0].call.layout.kind, outcome.executions[0].rows
        known = self._quick_rows.get(kind, 0)
        if spent < _QUICK_NS and rows > known:
            self._quick_rows.keep(kind, rows)
        elif spent > 2 * _QUICK_NS and rows <= known:
            self._quick_rows.keep(kind, rows // 2)

    def _fail(self, request: Request, error: ServingError) -> None:
        self._statistics.failed(error, monotonic_ns() - request.arrived)
        if request.caller is not None:
            request.caller.fail(error)

    def _expire_at(self, when: int) -> None:
        if self._expiry_timer:
            self._expiry_timer.cancel()
        self._next_expiry = when
        wait = max(when - monotonic_ns(), _EXPIRY_STEP_NS) / 1e9
        self._expiry_timer = self._loop.call_later(wait, self._expire)

    def _expire(self) -> None:
        now, later = monotonic_ns(), []
        self._next_expiry = math.inf
        for request in self._queue.waiting():
            if (deadline := request.arrived + request.call.timeout_ns) > now:
                later.append(deadline)
            elif self._queue.remove(request):
                waited = f"{request.call.timeout_ns / 1e9:g} s"
                message = (
                    f"the request reached its timeout of {waited} in the queue: try again later"
                )
                self._fail(request, UnavailableError(message))
        if later:
            self._expire_at(min(later))
