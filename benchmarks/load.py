"""A counted burst of a workload's requests, from whichever generator can send them."""

import resource
import time
from dataclasses import dataclass

from benchmarks import distinct_ids, h2load
from benchmarks.workloads import Workload

_MAX_REQUESTS = 2_000_000
_TIMEOUT = 60
_WARM_UP_SECONDS = 0.1


@dataclass(frozen=True)
class Burst:
    requests: int
    seconds: float
    latencies_us: list[float]
    generator_busy: float  # The share of its core that the generator used.

    @property
    def rate(self) -> float:
        return self.requests / self.seconds


def run(workload: Workload, port: int, requests: int, *, latencies: bool = False) -> Burst:
    """Send about this many requests. All are answered on return, so counters can be compared."""
    each = max(2, min(requests, _MAX_REQUESTS) // workload.callers)
    generate = distinct_ids.run if workload.distinct_ids else h2load.run
    started, cpu_before = time.perf_counter(), _cpu_seconds()
    seconds, latencies_us = generate(workload, port, each, timeout=_TIMEOUT, latencies=latencies)
    busy = (_cpu_seconds() - cpu_before) / (time.perf_counter() - started)
    return Burst(each * workload.callers, seconds, latencies_us, busy)


def warm_up(workload: Workload, port: int) -> float:
    """Send ever longer bursts until one is long enough to estimate the rate, and return that."""
    burst = run(workload, port, 0)
    for _ in range(5):
        burst = run(workload, port, round(burst.rate * _WARM_UP_SECONDS * 1.5))
        if burst.seconds >= _WARM_UP_SECONDS:
            break
    return burst.rate


def _cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)  # Only those that have ended.
    return time.process_time() + children.ru_utime + children.ru_stime
