"""A rate only counts if the answers were right and the server agrees that it gave them."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import wire
from benchmarks.errors import BenchmarkError
from benchmarks.server import Counters, Server
from benchmarks.workloads import Workload


def answers(server: Server, workload: Workload) -> None:
    """Compare with plain onnxruntime. Callers send unlike values at once, so a mix-up shows."""
    plain = workload.model.plain()
    tensors = [
        workload.tensors[caller % len(workload.tensors)] + np.float32(caller / 16)
        for caller in range(workload.callers)
    ]
    ids = [f"caller-{n}" if workload.distinct_ids else "" for n in range(workload.callers)]
    requests = [
        wire.encode(workload.protocol, workload.model.name, tensor, request_id)
        for tensor, request_id in zip(tensors, ids, strict=True)
    ]
    port = server.port(workload.protocol)
    with ThreadPoolExecutor(workload.callers) as pool:
        replies = list(pool.map(lambda request: wire.send(request, port), requests))

    for tensor, request_id, reply in zip(tensors, ids, replies, strict=True):
        expected = plain(tensor)
        found = reply.tensor
        if found.shape != expected.shape or not np.allclose(found, expected, rtol=1e-4, atol=1e-5):
            raise BenchmarkError(f"it answered\n{found}\nwhere onnxruntime gives\n{expected}")
        if reply.id != request_id:
            raise BenchmarkError(f"it answered request {request_id!r} with id {reply.id!r}.")


def counters(server: Server, workload: Workload, before: Counters, sent: int) -> Counters:
    """Check that all that was sent succeeded: h2load counts a failed gRPC call as a success."""
    for _ in range(20):  # A server may count a request just after answering it.
        now = server.counters(workload.model)
        succeeded = now.succeeded - before.succeeded
        if succeeded == sent and not now.failed:
            return now
        time.sleep(0.05)
    raise BenchmarkError(f"of {sent} requests it counts {succeeded} good and {now.failed} failed.")
