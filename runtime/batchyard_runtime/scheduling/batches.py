"""Runs one batch: join and pad, run, check the outputs, split and trim."""

import math
from time import monotonic_ns

import numpy as np

from batchyard_api import datatypes, shapes
from batchyard_api.resource import Spec
from batchyard_api.shapes import BATCH
from batchyard_runtime import tensors
from batchyard_runtime.errors import for_caller
from batchyard_runtime.scheduling import output_check, ragged
from batchyard_runtime.scheduling.backend import Backend
from batchyard_runtime.scheduling.request import Execution, Outcome, Request
from batchyard_runtime.tensors import Array


class Runner:
    """Keeps no state between batches, so all instances share one."""

    def __init__(self, spec: Spec, backend: Backend) -> None:
        self.backend = backend
        self._outputs = {tensor.name: tensor for tensor in spec.outputs}
        self._batched = spec.batching is not None
        self._derived = spec.batching.derived_inputs if spec.batching else []
        self._split_like = {t.name: t for t in spec.outputs if t.split_like}
        self._pad = spec.batching.pad if spec.batching else None

    def run(self, requests: list[Request], instance: int) -> list[Outcome]:
        """Never raises: each request is in exactly one of the outcomes."""
        if self.backend.scales_by_batch and len(requests) > 1:
            groups = _of_like_magnitude(requests)
            return [outcome for group in groups for outcome in self._isolating(group, instance)]
        return self._isolating(requests, instance)

    def _isolating(self, requests: list[Request], instance: int) -> list[Outcome]:
        try:
            return [self.together(requests, instance)]
        except Exception as error:
            failure = for_caller(error)
        if len(requests) == 1:
            return [Outcome(requests, failure)]
        # In halves, until only the guilty requests fail.
        middle = len(requests) // 2
        return [
            outcome
            for half in (requests[:middle], requests[middle:])
            for outcome in self._isolating(half, instance)
        ]

    def together(self, requests: list[Request], instance: int) -> Outcome:
        """One run for all of `requests`, which share a lane. Raises a ServingError."""
        started = monotonic_ns()
        rows = sum([request.rows for request in requests])
        inputs = self._join(requests, rows)
        asked = {request.call.outputs for request in requests}
        names = asked.pop() if len(asked) == 1 else tuple({name for each in asked for name in each})
        joined = monotonic_ns()
        arrays = self.backend.run(inputs, names, instance)
        ran = monotonic_ns()
        lengths = {**requests[0].call.layout.lengths, BATCH: rows}
        outputs = dict(zip(names, arrays, strict=True))
        for name, array in outputs.items():
            if name not in self._split_like:
                outputs[name] = output_check.checked(self._outputs[name], array, lengths)
        answers = self._split(requests, outputs)
        execution = Execution(rows, started, joined - started, ran - joined, monotonic_ns() - ran)
        return Outcome(requests, answers, execution)

    def _join(self, requests: list[Request], rows: int) -> dict[str, Array]:
        needs_padding = self._pad and any(r.call.layout.unpadded is not None for r in requests)
        inputs = {}
        for index, slot in enumerate(requests[0].call.layout.slots):
            tensor = slot.tensor
            sizes = (rows, *slot.padded[1:]) if self._batched else slot.sizes
            flat = tensors.join([request.data[index] for request in requests], slot.dtype)
            if tensor.ragged:
                inputs[tensor.name] = flat
                continue
            if needs_padding and self._pad and self._pad.axis in tensor.shape:
                value = self._pad.values.get(tensor.name, "" if slot.dtype.hasobject else 0)
                padded = np.empty(sizes, slot.dtype)
                padded.fill(value.encode() if isinstance(value, str) else value)
                flat = _laid_into(padded, flat, requests, index)
            if tensor.model_shape is not None:
                sizes = shapes.reshape(sizes, tensor.shape, tensor.model_shape)
            inputs[tensor.name] = flat.reshape(sizes)
        for derived in self._derived:
            inputs[derived.name] = ragged.derive(derived, requests)
        return inputs

    def _split(self, requests: list[Request], outputs: dict[str, Array]) -> list[list[Array]]:
        if len(requests) == 1:
            answers = [[outputs[name] for name in requests[0].call.outputs]]
        else:
            answers, stop = [], 0
            for request in requests:
                start, stop = stop, stop + request.rows
                answer = []
                for name in request.call.outputs:
                    answer.append(outputs[name][start:stop])
                answers.append(answer)
        for name, tensor in self._split_like.items():
            if name in outputs:
                ragged.scatter(tensor, outputs[name], requests, answers)
        if self._pad:
            for request, answer in zip(requests, answers, strict=True):
                self._trim(request, answer, self._pad.axis)
        return answers

    def _trim(self, request: Request, answer: list[Array], padded_axis: str) -> None:
        length = request.call.layout.unpadded
        for index, name in enumerate(request.call.outputs):
            shape = self._outputs[name].shape
            if length is not None and padded_axis in shape:
                keep = (slice(length if axis == padded_axis else None) for axis in shape)
                answer[index] = answer[index][tuple(keep)]


def _of_like_magnitude(requests: list[Request]) -> list[list[Request]]:
    """Groups in which no float input's largest value is twice another request's."""
    groups: dict[object, list[Request]] = {}
    for request in requests:
        peaks = [
            float(np.abs(tensors.join([data], slot.dtype)).max(initial=0))
            for slot, data in zip(request.call.layout.slots, request.data, strict=True)
            if slot.tensor.datatype in datatypes.LARGEST_FLOATS
        ]
        octaves = tuple(math.frexp(peak)[1] if peak else None for peak in peaks)
        groups.setdefault(octaves if math.isfinite(sum(peaks)) else request, []).append(request)
    return list(groups.values())


def _laid_into(padded: Array, flat: Array, requests: list[Request], index: int) -> Array:
    """Copy each request's part of `flat` to the start of its rows of `padded`."""
    row = at = 0
    for request in requests:
        sizes = request.call.layout.slots[index].sizes[1:]
        place = padded[slice(row, row + request.rows), *map(slice, sizes)]
        place[...] = flat[at : at + place.size].reshape(place.shape)
        row += request.rows
        at += place.size
    return padded
