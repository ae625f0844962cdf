"""A running KServe v2 server, alone on its core."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from benchmarks import machine, wire
from benchmarks.errors import BenchmarkError
from benchmarks.models import Model

_READY_TIMEOUT = 60
_STOP_TIMEOUT = 10


@dataclass(frozen=True)
class Counters:
    succeeded: int
    failed: int
    executions: int


@dataclass(frozen=True)
class Server:
    name: str
    pid: int
    http_port: int
    grpc_port: int
    seconds_to_ready: float

    def port(self, protocol: wire.Protocol) -> int:
        return self.grpc_port if protocol is wire.Protocol.GRPC else self.http_port

    def version(self) -> str:
        return str(self._get("/v2")["version"])

    def counters(self, model: Model) -> Counters:
        statistics = self._get(f"/v2/models/{model.name}/stats")["model_stats"][0]
        outcomes = statistics["inference_stats"]
        return Counters(
            succeeded=int(outcomes["success"]["count"]),
            failed=int(outcomes["fail"]["count"]),
            executions=int(statistics["execution_count"]),
        )

    def _get(self, path: str) -> Any:
        status, body = wire.get(path, self.http_port)
        if status != HTTPStatus.OK:
            raise BenchmarkError(f"{self.name} answered {status} to {path}: {body[:500]!r}")
        return json.loads(body)


Launcher = Callable[[Model], AbstractContextManager[Server]]


@contextmanager
def running(name: str, command: Sequence[str], stop: signal.Signals) -> Iterator[Server]:
    """Start a server on free ports, for which batchyard and Triton take the same flags."""
    http, grpc, metrics = _free_ports(3)
    ports = ["--http-port", str(http), "--grpc-port", str(grpc), "--metrics-port", str(metrics)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with machine.on_server_core():
            started = time.perf_counter()
            process = subprocess.Popen(
                [*command, *ports],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
                start_new_session=True,
            )
        try:
            _wait_until_ready(process, http)
            yield Server(name, process.pid, http, grpc, time.perf_counter() - started)
        except BenchmarkError as error:
            log.seek(0)
            tail = "".join(log.readlines()[-15:])
            raise BenchmarkError(f"{name}: {error}\nThe end of its log:\n{tail}") from error
        finally:
            _stop(process, stop)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((wire.HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def _wait_until_ready(process: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + _READY_TIMEOUT
    while time.monotonic() < deadline:
        if process.poll() is not None:
            raise BenchmarkError(f"it exited with status {process.returncode} before it was ready.")
        with suppress(OSError):
            if wire.get("/v2/health/ready", port)[0] == HTTPStatus.OK:
                return
        time.sleep(0.005)
    raise BenchmarkError(f"it was not ready after {_READY_TIMEOUT} s.")


def _stop(process: subprocess.Popen[bytes], stop: signal.Signals) -> None:
    if process.poll() is not None:
        return
    os.killpg(process.pid, stop)
    try:
        process.wait(_STOP_TIMEOUT)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
