"""Rounds in which the contenders take turns, reduced to their medians."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TypeVar

from benchmarks import batchyard, measure, triton
from benchmarks.measure import Serving, StartUp
from benchmarks.models import Model
from benchmarks.server import Launcher
from benchmarks.workloads import Workload

Figures = TypeVar("Figures", Serving, StartUp)


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    protocol: str
    callers: int
    ratio: float  # batchyard's rate over the peer's.
    medians: dict[str, Serving]
    rounds: dict[str, list[Serving]]
    triton_settings: triton.Settings | None


@dataclass(frozen=True)
class Comparison:
    batchyard_program: str
    triton_program: str | None
    rounds: int
    seconds: float

    @property
    def peer(self) -> str:
        return triton.NAME if self.triton_program else "onnxruntime"

    def serving(self, workload: Workload) -> Row:
        settings = triton.tune(self.triton_program, workload) if self.triton_program else None
        turns = {
            name: partial(measure.serving, launch, workload, self.seconds)
            for name, launch in self._launchers(settings).items()
        }
        if not self.triton_program:
            turns[self.peer] = partial(measure.plain_onnxruntime, workload, self.seconds)
        rounds = self._alternate(turns)
        medians = {name: _median(figures) for name, figures in rounds.items()}
        ours, theirs = medians[batchyard.NAME], medians[self.peer]
        return Row(
            name=workload.name,
            title=workload.title,
            protocol=workload.protocol,
            callers=workload.callers,
            ratio=ours.requests_per_second / theirs.requests_per_second,
            medians=medians,
            rounds=rounds,
            triton_settings=settings,
        )

    def start_up(self, model: Model) -> dict[str, StartUp]:
        launchers = self._launchers().items()
        turns = {name: partial(measure.start_up, launch, model) for name, launch in launchers}
        return {name: _median(figures) for name, figures in self._alternate(turns).items()}

    def commands(self, model: Model) -> dict[str, float]:
        def seconds(*arguments: str) -> float:
            command = [self.batchyard_program, *arguments]
            return statistics.median(measure.wall_seconds(command) for _ in range(self.rounds))

        with batchyard.manifest(model) as path:
            return {
                "batchyard --help": seconds("--help"),
                "batchyard validate": seconds("validate", str(path)),
            }

    def versions(self, model: Model) -> dict[str, str]:
        """Ask each server. This also shows early that both start, and warms the disk cache."""
        versions = {}
        for name, launch in self._launchers().items():
            with launch(model) as server:
                versions[name] = server.version()
        return versions

    def _launchers(self, settings: triton.Settings | None = None) -> dict[str, Launcher]:
        launchers: dict[str, Launcher] = {
            batchyard.NAME: partial(batchyard.serve, self.batchyard_program)
        }
        if self.triton_program:
            settings = settings or triton.Settings()
            launchers[triton.NAME] = partial(triton.serve, self.triton_program, settings)
        return launchers

    def _alternate(self, turns: Mapping[str, Callable[[], Figures]]) -> dict[str, list[Figures]]:
        """Swap who goes first in each round, so that a machine that drifts favours neither."""
        results: dict[str, list[Figures]] = {name: [] for name in turns}
        order = list(turns)
        for _ in range(self.rounds):
            for name in order:
                results[name].append(turns[name]())
            order.reverse()
        return results


def _median(rounds: list[Figures]) -> Figures:
    taken = [field for field, value in asdict(rounds[0]).items() if value is not None]
    medians = {field: statistics.median(getattr(one, field) for one in rounds) for field in taken}
    return replace(rounds[0], **medians)
