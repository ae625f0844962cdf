"""Lets batches into an ensemble while there is memory for them. The rest wait, still small."""

import math
from collections.abc import Callable

from batchyard_api import shapes
from batchyard_runtime.backends.ensemble import routes
from batchyard_runtime.backends.ensemble.routes import Route
from batchyard_runtime.backends.ensemble.run import Run
from batchyard_runtime.errors import ServingError
from batchyard_runtime.memo import Memo
from batchyard_runtime.model import Model
from batchyard_runtime.scheduling.instances import Done
from batchyard_runtime.scheduling.request import Outcome, Request
from batchyard_runtime.tensors import DTYPES

# Until a run has shown how large its tensors get.
_FIRST_ROWS = 64


class Entrance:
    provider = "ensemble"

    def __init__(self, model: Model) -> None:
        self.on_room: Callable[[], None] = lambda: None
        self._model = model
        self._routes = Memo[tuple[str, tuple[str, ...]], Route]()
        self._runs: set[Run] = set()
        self._most_runs = model.spec.instance_count
        self._rows = 0
        self._budget = model.queue.max_bytes
        first_rows = max(_FIRST_ROWS, model.spec.batching.max_size if model.spec.batching else 1)
        self._bytes_a_row = max(self._budget / first_rows, _largest_declared_row(model))

    @property
    def ready(self) -> bool:
        return all(member.ready for member in self._model.members)

    @property
    def idle(self) -> bool:
        return not self._runs

    def room(self) -> int:
        if len(self._runs) >= self._most_runs:
            return 0
        largest = max([self._bytes_a_row, *(run.peak / run.rows for run in self._runs), 1])
        return max(int(self._budget / largest) - self._rows, 0 if self._runs else 1)

    def start(self, batch: list[Request], done: Done) -> None:
        call = batch[0].call
        try:
            route = self._routes.get(key := (call.layout.kind, call.outputs))
            route = route or self._routes.keep(key, routes.plan(self._model, call))
        except ServingError as error:
            done([Outcome(batch, error)])
            return
        run = Run(self._model, route, batch, done, self._ended)
        self._runs.add(run)
        self._rows += run.rows
        run.begin()

    async def close(self) -> None:
        pass

    def _ended(self, run: Run) -> None:
        self._runs.remove(run)
        self._rows -= run.rows
        if run.completed:
            # Quick to rise and slow to fall, since sizes may differ from request to request.
            self._bytes_a_row = max(run.peak / run.rows, self._bytes_a_row * 0.9)
        self.on_room()


def _largest_declared_row(model: Model) -> int:
    return max(
        math.prod(int(axis) for axis in tensor.shape if not shapes.is_free(axis))
        * DTYPES[tensor.datatype].itemsize
        for step, member in zip(model.spec.steps, model.members, strict=True)
        for tensor in map(member.outputs.__getitem__, step.outputs)
    )
