"""Keeps one worker alive for each instance of a Python model, and hands them batches."""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic
from typing import Any

from batchyard_api import quantities
from batchyard_api.problems import show
from batchyard_runtime.backends.python.calls import Calls
from batchyard_runtime.backends.python.instance import Instance
from batchyard_runtime.backends.python.wire import Setup
from batchyard_runtime.catalog import Catalog
from batchyard_runtime.custom_metrics import Account
from batchyard_runtime.errors import LoadError, UnavailableError
from batchyard_runtime.model import Model
from batchyard_runtime.scheduling.instances import ANY_ROWS, Done
from batchyard_runtime.scheduling.request import Outcome, Request
from batchyard_runtime.settings import Settings

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_STOP_SECONDS = 5


class Supervisor:
    provider = "python"

    def __init__(self, model: Model, catalog: Catalog, settings: Settings) -> None:
        self.on_room: Callable[[], None] = lambda: None
        self._model, self._catalog, self._settings = model, catalog, settings
        self._metrics = Account(catalog.custom_metrics)
        self._instances: list[Instance] = []
        self._keepers: list[asyncio.Task[None]] = []

    async def open(self, setups: list[Setup]) -> None:
        """Start all workers at once. Raises the first LoadError, with none left running."""
        began = monotonic()
        starts = [asyncio.create_task(self._launch(setup)) for setup in setups]
        try:
            instances = await asyncio.gather(*starts)
        except BaseException:
            await _cancel(starts)
            await self.close()
            raise
        timeout = quantities.seconds(self._model.spec.python.timeout)
        patience = max(timeout, 10 * (monotonic() - began), 60)
        for instance, setup in zip(instances, setups, strict=True):
            self._keepers.append(asyncio.create_task(self._keep(instance, setup, patience)))

    @property
    def ready(self) -> bool:
        return any(instance.ready for instance in self._instances)

    @property
    def idle(self) -> bool:
        return all(instance.idle for instance in self._instances)

    def room(self) -> int:
        return ANY_ROWS if self._free() else 0

    def start(self, batch: list[Request], done: Done) -> None:
        if instance := self._free():
            instance.run(batch, done)
        else:  # only a warm-up starts a batch without asking for room
            error = UnavailableError(f"a worker of model {show(self._model.name)} has ended")
            done([Outcome(batch, error)])

    async def close(self) -> None:
        await _cancel(self._keepers)
        await asyncio.gather(*(each.process.stop(_STOP_SECONDS) for each in self._instances))
        self._metrics.close()

    def _free(self) -> Instance | None:
        for instance in self._instances:
            if instance.free:
                return instance
        return None

    async def _launch(self, setup: Setup) -> Instance:
        calls = Calls(self._model, self._catalog, to_any=self._settings.open_calls)
        instance = Instance(self._model, calls, self._metrics, self._tell_room)
        await instance.process.start(setup, self._model.spec.instance_count)
        self._instances.append(instance)
        self._tell_room()
        return instance

    def _tell_room(self) -> None:
        self.on_room()

    async def _keep(self, instance: Instance, setup: Setup, patience: float) -> None:
        """Replace a worker whenever it ends: at once if it had worked, else ever more slowly."""
        name, pause = self._model.name, 0.0
        while True:
            since = monotonic()
            log.error("%s: a worker %s; starting another", name, await instance.ended)
            self._instances.remove(instance)
            if instance.has_answered or monotonic() - since > _LONGEST_PAUSE:
                pause = 0
            while True:
                await asyncio.sleep(pause)
                pause = min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)
                try:
                    async with asyncio.timeout(patience):
                        instance = await self._launch(setup)
                    break
                except (LoadError, TimeoutError) as error:
                    why = str(error) or f"it was still loading after {patience:.0f} s"
                    log.error("%s: a new worker failed, next try in %g s: %s", name, pause, why)
            log.info("%s: a new worker is ready", name)


async def _cancel(tasks: list[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
