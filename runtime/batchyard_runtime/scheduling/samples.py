"""Made-up requests, for warming a model up and for testing what its spec promises."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from batchyard_api import datatypes
from batchyard_api.resource import Spec
from batchyard_api.shapes import BATCH
from batchyard_api.tensors import Input
from batchyard_runtime import layout
from batchyard_runtime.errors import RefusedByModelError
from batchyard_runtime.layout import Slot
from batchyard_runtime.scheduling.request import Call, Request
from batchyard_runtime.tensors import Data

# Text models take any length; convolutions need enough pixels for all their strides.
_LENGTHS = (8, 32, 224)
_MOST_VALUES = 2**24
_MOST_PROBED_INPUTS = 8
_WORDS = (b"one", b"two words", b"a few more words", b"4", b"five", b"6.5", b"seven")


@dataclass(frozen=True)
class Sampler:
    spec: Spec
    length: int
    """Of each free axis that `lengths` does not name."""
    lengths: dict[str, int] = field(default_factory=dict)
    binary: frozenset[str] = frozenset()
    """Integer inputs that take only 0 and 1, as token types do."""
    masks: frozenset[str] = frozenset()
    """Inputs that say which positions are real. In a sample, all are."""

    def request(self, seed: int) -> Request:
        """One row. Its floats are positive for seed 0, negative for 1, and of both signs after."""
        declared = [(t.name, t.datatype, self._sizes(t)) for t in self.spec.inputs]
        if any(math.prod(sizes) > _MOST_VALUES for _, _, sizes in declared):
            raise RefusedByModelError("a sample would be too large")
        checked = layout.check(self.spec, declared)
        call = Call(checked, tuple(tensor.name for tensor in self.spec.outputs))
        data = [self._values(slot, seed) for slot in checked.slots]
        return Request(call, data, 0, None)

    def _sizes(self, tensor: Input) -> tuple[int, ...]:
        def size(axis: int | str) -> int:
            if isinstance(axis, int):
                return self.length if axis < 0 else axis
            wanted = 1 if axis == BATCH else self.lengths.get(axis, self.length)
            return min(wanted, self.spec.max_lengths.get(axis, wanted))

        return tuple(map(size, tensor.shape))

    def _values(self, slot: Slot, seed: int) -> Data:
        name, datatype = slot.tensor.name, slot.tensor.datatype
        random = np.random.default_rng([seed, slot.position])
        if datatype == "BYTES":
            return [_WORDS[(seed + index) % len(_WORDS)] for index in range(slot.count)]
        if name in self.masks:
            pad = self.spec.batching and self.spec.batching.pad
            values = np.full(slot.count, 0 if pad and pad.values.get(name) else 1)
        elif datatype in datatypes.LARGEST_FLOATS:
            signs = (1, -1)[seed] if seed < 2 else random.choice([-2, 2], slot.count)
            values = random.uniform(0.1, 1, slot.count) * signs
        else:
            # Small, so that they are valid as indices and as lengths of the other inputs.
            highest = min([self.length - 1, 7, *self.lengths.values()])
            lowest, highest = (0, 1) if datatype == "BOOL" or name in self.binary else (1, highest)
            values = random.integers(lowest, highest, slot.count, endpoint=True)
            # The first value steps with the seed, so that two samples of one value still differ.
            values[0] = highest - seed % (highest - lowest + 1)
        return values.astype(slot.dtype).tobytes()


def candidates(spec: Spec) -> Iterator[Sampler]:
    """Samplers to try until the model accepts one, the most varied first."""
    masks = frozenset(t.name for t in spec.inputs if "mask" in t.name.lower())
    integers = [
        t.name
        for t in spec.inputs
        if t.datatype in datatypes.INTEGER_RANGES and t.name not in masks
    ]
    narrowed = [[], *([name] for name in reversed(integers[:_MOST_PROBED_INPUTS])), integers]
    free = any(axis == -1 for t in spec.inputs for axis in t.shape) or {*spec.input_axes} - {BATCH}
    for length in _LENGTHS if free else _LENGTHS[:1]:
        sampler = Sampler(spec, length, masks=masks)
        for binary in dict.fromkeys(map(frozenset, narrowed)):
            yield replace(sampler, binary=binary)
        if integers:
            yield replace(sampler, masks=masks | {*integers})
