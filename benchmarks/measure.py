"""One round of each kind of measurement."""

import itertools
import subprocess
import time
from dataclasses import dataclass

import numpy as np

from benchmarks import checks, load, machine
from benchmarks.errors import BenchmarkError
from benchmarks.models import Model
from benchmarks.server import Launcher
from benchmarks.workloads import Workload

_MAX_PLAIN_RUNS = 1_000_000
_SETTLE_SECONDS = 0.5


@dataclass(frozen=True)
class Serving:
    requests_per_second: float
    p50_us: float
    p99_us: float
    cpu_us_per_request: float
    mean_batch_size: float
    peak_resident_mib: float | None = None
    generator_busy: float | None = None


@dataclass(frozen=True)
class StartUp:
    seconds_to_ready: float
    idle_resident_mib: float


def serving(launch: Launcher, workload: Workload, seconds: float) -> Serving:
    with launch(workload.model) as server:
        checks.answers(server, workload)
        port = server.port(workload.protocol)
        count = round(load.warm_up(workload, port) * seconds)

        before, cpu_before = server.counters(workload.model), machine.cpu_seconds(server.pid)
        burst = load.run(workload, port, count)
        cpu = machine.cpu_seconds(server.pid) - cpu_before
        after = checks.counters(server, workload, before, burst.requests)

        # Logging each request slows the generator, so latencies come from a burst of their own.
        logged = load.run(workload, port, count // 3, latencies=True)
        checks.counters(server, workload, after, logged.requests)

        return Serving(
            requests_per_second=burst.rate,
            p50_us=float(np.percentile(logged.latencies_us, 50)),
            p99_us=float(np.percentile(logged.latencies_us, 99)),
            cpu_us_per_request=cpu / burst.requests * 1e6,
            mean_batch_size=burst.requests / (after.executions - before.executions),
            peak_resident_mib=machine.resident_mib(server.pid, peak=True),
            generator_busy=burst.generator_busy,
        )


def plain_onnxruntime(workload: Workload, seconds: float) -> Serving:
    """The same tensors, one call after another in this process: no network and no batching."""
    plain = workload.model.plain()
    for tensor in workload.tensors:
        plain(tensor)
    with machine.on_server_core():
        cpu_before, times = time.thread_time(), [time.perf_counter()]
        for tensor in itertools.islice(itertools.cycle(workload.tensors), _MAX_PLAIN_RUNS):
            plain(tensor)
            times.append(time.perf_counter())
            if times[-1] - times[0] > seconds:
                break
        cpu = time.thread_time() - cpu_before
    latencies_us = np.diff(times) * 1e6
    return Serving(
        requests_per_second=len(latencies_us) / (times[-1] - times[0]),
        p50_us=float(np.percentile(latencies_us, 50)),
        p99_us=float(np.percentile(latencies_us, 99)),
        cpu_us_per_request=cpu / len(latencies_us) * 1e6,
        mean_batch_size=1,
    )


def start_up(launch: Launcher, model: Model) -> StartUp:
    with launch(model) as server:
        time.sleep(_SETTLE_SECONDS)
        return StartUp(server.seconds_to_ready, machine.resident_mib(server.pid))


def wall_seconds(command: list[str]) -> float:
    with machine.on_server_core():
        started = time.perf_counter()
        result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
        seconds = time.perf_counter() - started
    if result.returncode:
        raise BenchmarkError(f"`{' '.join(command)}` failed:\n{result.stdout}{result.stderr}")
    return seconds
