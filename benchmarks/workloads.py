"""What is timed: a model, a protocol, a number of callers and the tensors that they send."""

from dataclasses import dataclass

import numpy as np

from benchmarks import models
from benchmarks.models import Model, Tensor
from benchmarks.wire import Protocol


@dataclass(frozen=True)
class Workload:
    """Callers that each send one row, wait for the answer and send again."""

    name: str
    title: str
    model: Model
    protocol: Protocol
    callers: int
    tensors: tuple[Tensor, ...]  # The callers are shared equally among these.
    distinct_ids: bool = False


def build(seed: int) -> list[Workload]:
    rng = np.random.default_rng(seed)
    mlp, sequence, image = models.mlp(rng), models.sequence(rng), models.image(rng)
    row = (rng.standard_normal((1, 63), np.float32),)
    mixed = tuple(rng.standard_normal((1, n, 16), np.float32) for n in range(4, 36, 4))
    large = (rng.standard_normal((1, 3, 160, 160), np.float32),)
    chain, fan_out, python = models.chain(rng), models.fan_out(rng), models.after_python(rng)
    binary, json, grpc = Protocol.BINARY, Protocol.JSON, Protocol.GRPC
    return [
        Workload("mlp-binary", "MLP", mlp, binary, 64, row),
        Workload("mlp-json", "MLP", mlp, json, 64, row),
        Workload("mlp-grpc", "MLP", mlp, grpc, 64, row),
        Workload("mlp-ids", "MLP, a new id each time", mlp, binary, 64, row, distinct_ids=True),
        Workload("single-binary", "MLP", mlp, binary, 1, row),
        Workload("single-grpc", "MLP", mlp, grpc, 1, row),
        Workload("mixed-binary", "Eight lengths, no padding", sequence, binary, 64, mixed),
        Workload("large-binary", "307 kB tensor", image, binary, 8, large),
        Workload("large-grpc", "307 kB tensor", image, grpc, 8, large),
        Workload("large-json", "307 kB tensor", image, json, 8, large),
        Workload("chain-binary", "Ten steps in a row", chain, binary, 64, row),
        Workload("fan-binary", "Ten steps, fanning out", fan_out, binary, 64, row),
        Workload("fan-grpc", "Ten steps, fanning out", fan_out, grpc, 64, row),
        Workload("python-binary", "A Python step, then the MLP", python, binary, 64, row),
    ]
