"""Waiting requests, in one lane for each shape, so that an unlike request never ends a batch."""

import itertools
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
        self.max_bytes = int(quantities.amount(spec.queue.max_bytes))
        self._max_requests = spec.queue.max_requests
        self._max_at_level = {
            x.priority: x.max_requests for x in spec.queue.levels if x.max_requests
        }
        self._max_rows = batching.max_size if batching and batching.merge else 1
        self._preferred = frozenset(batching.preferred_sizes if batching else ())
        self._enough_rows = max(self._preferred, default=self._max_rows)
        self._delay = round(batching.delay_seconds * 1e9) if batching else 0
        self._lanes: dict[str, _Lane] = {}
        self.requests = 0
        self._bytes = 0

    @property
    def callers(self) -> int:
        return sum(request.weight or 1 for request in self.waiting())

    def limit_reached(self, request: Request) -> str | None:
        """The limit that keeps `request` out, if any."""
        if self.requests >= self._max_requests:
            return f"{self._max_requests} requests (queue.maxRequests)"
        if self._bytes + request.size > self.max_bytes:
            return f"{quantities.spell_bytes(self.max_bytes)} (queue.maxBytes)"
        if self._max_at_level and (
            most := self._max_at_level.get(level := int(request.call.level))
        ):
            lanes = [lane for lane in self._lanes.values() if int(lane[0].call.level) == level]
            if sum(map(len, lanes)) >= most:
                return f"{most} requests of priority {level} (queue.levels)"
        return None

    def add(self, request: Request) -> None:
        lane = self._lanes.get(request.call.lane)
        if lane is None:
            lane = self._lanes[request.call.lane] = _Lane()
        lane.append(request)
        lane.rows += request.rows
        self.requests += 1
        self._bytes += request.size

    def take(self, now: float, room: int) -> list[Request]:
        """The next batch that is due, if any: by priority, then by age."""
        lanes, overdue = list(self._lanes.values()), now - self._delay
        if self._delay:
            lanes = [x for x in lanes if x[0].arrived <= overdue or self._is_enough(x)]
        if not lanes:
            return []
        lane = lanes[0] if len(lanes) == 1 else min(lanes, key=_turn)
        most = min(room, self._max_rows)
        if self._preferred and not (self._delay and lane[0].arrived <= overdue):
            most = min(most, self._preferred_rows(lane) or self._enough_rows)
        if lane.rows <= most:
            batch, rows = list(lane), lane.rows
            lane.clear()
        else:
            batch = [lane.popleft()]
            rows = batch[0].rows
            while lane and rows + lane[0].rows <= most:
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

    def _is_enough(self, lane: _Lane) -> bool:
        return lane.rows >= self._enough_rows or bool(
            self._preferred and self._preferred_rows(lane)
        )

    def _preferred_rows(self, lane: _Lane) -> int:
        """The largest preferred size that the lane's first requests add up to, or 0."""
        totals = itertools.accumulate(request.rows for request in lane)
        return max(
            self._preferred.intersection(itertools.islice(totals, self._enough_rows)), default=0
        )

    def _left(self, lane: _Lane, requests: list[Request], rows: int) -> None:
        lane.rows -= rows
        self.requests -= len(requests)
        self._bytes -= sum([request.size for request in requests])
        if not lane:
            del self._lanes[requests[0].call.lane]


def _turn(lane: _Lane) -> tuple[float, int]:
    return lane[0].call.level, lane[0].arrived
