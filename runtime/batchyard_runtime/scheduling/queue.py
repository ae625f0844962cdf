"""Waiting requests, in one lane for each shape, so that an unlike request never ends a batch."""

from collections import deque

from batchyard_api import quantities
from batchyard_api.resource import Spec
from batchyard_runtime.scheduling.request import Request


class _Lane(deque[Request]):
    rows = 0


class Queue:
    """Has no clock of its own: every time is given to it, in nanoseconds."""

    def __init__(self, spec: Spec) -> None:
        batching = spec.batching
        self.max_requests = spec.queue.max_requests
        self.max_bytes = int(quantities.amount(spec.queue.max_bytes))
        self._max_rows = batching.max_size if batching and batching.merge else 1
        self._delay = round(batching.delay_seconds * 1e9) if batching else 0
        self._lanes: dict[str, _Lane] = {}
        self.requests = 0
        self.bytes = 0

    def add(self, request: Request) -> bool:
        """Returns whether there was room."""
        if self.requests >= self.max_requests or self.bytes + request.size > self.max_bytes:
            return False
        lane = self._lanes.get(request.call.lane)
        if lane is None:
            lane = self._lanes[request.call.lane] = _Lane()
        lane.append(request)
        lane.rows += request.rows
        self.requests += 1
        self.bytes += request.size
        return True

    def take(self, now: float) -> list[Request]:
        """The next batch that is due, if any: by priority, then by age."""
        lanes = list(self._lanes.values())
        if self._delay:
            oldest = now - self._delay
            lanes = [x for x in lanes if x.rows >= self._max_rows or x[0].arrived <= oldest]
        if not lanes:
            return []
        lane = lanes[0] if len(lanes) == 1 else min(lanes, key=_turn)
        if lane.rows <= self._max_rows:
            batch, rows = list(lane), lane.rows
            lane.clear()
        else:
            batch = [lane.popleft()]
            rows = batch[0].rows
            while lane and rows + lane[0].rows <= self._max_rows:
                rows += lane[0].rows
                batch.append(lane.popleft())
        self._left(lane, batch, rows)
        return batch

    def next_due(self) -> int:
        """When the longest-waiting request has waited out the delay."""
        return min(lane[0].arrived for lane in self._lanes.values()) + self._delay

    def remove(self, request: Request) -> bool:
        """Returns whether `request` was still waiting."""
        lane = self._lanes.get(request.call.lane)
        if lane is None or request not in lane:
            return False
        lane.remove(request)
        self._left(lane, [request], request.rows)
        return True

    def waiting(self) -> list[Request]:
        return [request for lane in self._lanes.values() for request in lane]

    def _left(self, lane: _Lane, requests: list[Request], rows: int) -> None:
        lane.rows -= rows
        self.requests -= len(requests)
        self.bytes -= sum([request.size for request in requests])
        if not lane:
            del self._lanes[requests[0].call.lane]


def _turn(lane: _Lane) -> tuple[int, int]:
    return lane[0].call.priority, lane[0].arrived
