"""Runs one batch: join and pad, run, check the outputs, split and trim."""

import copy
from dataclasses import dataclass
from time import monotonic_ns
from typing import NamedTuple

import numpy as np

from batchyard_api import shapes
from batchyard_api.problems import count, show
from batchyard_api.resource import Output, Spec
from batchyard_api.shapes import BATCH, spell
from batchyard_runtime import tensors
from batchyard_runtime.backends import Backend
from batchyard_runtime.errors import AbandonedError, BadOutputError, ServingError, for_caller
from batchyard_runtime.scheduling.request import Request
from batchyard_runtime.tensors import Array


class Execution(NamedTuple):
    """One run of the model. Times are in nanoseconds."""

    rows: int
    started: int
    input: int
    infer: int
    output: int


@dataclass(slots=True)
class Outcome:
    requests: list[Request]
    answers: list[list[Array]] | ServingError
    """For each request, the outputs that it asked for."""
    executions: list[Execution]


class Runner:
    """Keeps no state between batches, so all instances share one."""

    def __init__(self, spec: Spec, backend: Backend) -> None:
        self.backend = backend
        self._outputs = {tensor.name: tensor for tensor in spec.outputs}
        self._batched = spec.batching is not None
        self._max_rows = spec.batching.max_size if spec.batching else 1
        self._pad = spec.batching.pad if spec.batching else None

    def run(self, requests: list[Request], instance: int) -> list[Outcome]:
        """Never raises: each request is in exactly one of the outcomes."""
        try:
            if requests[0].rows > self._max_rows:
                return [self._in_pieces(requests[0], instance)]
            return [self.together(requests, instance)]
        except Exception as error:
            failure = for_caller(error)
        if len(requests) == 1:
            return [Outcome(requests, failure, [])]
        # In halves, until only the guilty requests fail.
        middle = len(requests) // 2
        return self.run(requests[:middle], instance) + self.run(requests[middle:], instance)

    def together(self, requests: list[Request], instance: int) -> Outcome:
        """One run for all of `requests`, which share a lane. Raises a ServingError."""
        started = monotonic_ns()
        rows = sum([request.rows for request in requests])
        inputs = self._join(requests, rows)
        asked = {request.call.outputs for request in requests}
        names = list(dict.fromkeys([name for each in asked for name in each]))
        joined = monotonic_ns()
        arrays = self.backend.run(inputs, names, instance)
        ran = monotonic_ns()
        lengths = {**requests[0].call.layout.lengths, BATCH: rows}
        outputs = {
            name: _checked(self._outputs[name], array, lengths)
            for name, array in zip(names, arrays, strict=True)
        }
        answers = self._split(requests, outputs)
        execution = Execution(rows, started, joined - started, ran - joined, monotonic_ns() - ran)
        return Outcome(requests, answers, [execution])

    def _join(self, requests: list[Request], rows: int) -> dict[str, Array]:
        needs_padding = self._pad and any(r.call.layout.unpadded is not None for r in requests)
        inputs = {}
        for index, slot in enumerate(requests[0].call.layout.slots):
            tensor = slot.tensor
            sizes = (rows, *slot.padded[1:]) if self._batched else slot.sizes
            flat = tensors.join([request.data[index] for request in requests], slot.dtype)
            if needs_padding and self._pad and self._pad.axis in tensor.shape:
                value = self._pad.values.get(tensor.name, "" if slot.dtype.hasobject else 0)
                padded = np.empty(sizes, slot.dtype)
                padded.fill(value.encode() if isinstance(value, str) else value)
                flat = _laid_into(padded, flat, requests, index)
            if tensor.model_shape is not None:
                sizes = shapes.reshape(sizes, tensor.shape, tensor.model_shape)
            inputs[tensor.name] = flat.reshape(sizes)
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

    def _in_pieces(self, request: Request, instance: int) -> Outcome:
        answers, executions = [], []
        for start in range(0, request.rows, self._max_rows):
            if request.caller is None:
                raise AbandonedError
            piece = copy.copy(request)
            piece.rows = min(self._max_rows, request.rows - start)
            steps = [len(data) // request.rows for data in request.data]
            piece.data = [
                data[start * step : (start + piece.rows) * step]
                for data, step in zip(request.data, steps, strict=True)
            ]
            outcome = self.together([piece], instance)
            assert isinstance(outcome.answers, list)
            answers += outcome.answers
            executions += outcome.executions
        whole = []
        for name, parts in zip(request.call.outputs, zip(*answers, strict=True), strict=True):
            if len({part.shape[1:] for part in parts}) > 1:
                raise BadOutputError(
                    f"output {show(name)} has a different shape in each piece of this request, so "
                    f"they cannot be joined: send at most {count(self._max_rows, 'row')} at a time"
                )
            whole.append(np.concatenate(parts))
        return Outcome([request], [whole], executions)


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


def _checked(tensor: Output, array: Array, lengths: dict[str, int]) -> Array:
    """`array` in the shape that callers see, if it is what the spec promises."""
    if array.dtype != tensors.DTYPES[tensor.datatype]:
        raise BadOutputError(
            f"the model returned {array.dtype} for output {show(tensor.name)}, "
            f"which is declared {tensor.datatype}"
        )
    shape, sizes = tensor.shape_in_model, array.shape
    if tensor.model_shape is not None and shapes.fits(shape, sizes, dict(lengths)):
        shape, sizes = tensor.shape, shapes.reshape(sizes, shape, tensor.shape)
        array = array.reshape(sizes)
    if shapes.fits(shape, sizes, lengths):
        return array
    message = (
        f"the model returned shape {spell(sizes)} for output {show(tensor.name)}, which is "
        f"declared {spell(shape)} and so should be {spell(shapes.fill(shape, lengths))}"
    )
    if shapes.has_batch(shape) and sizes and sizes[0] != lengths[BATCH]:
        message += f": {count(lengths[BATCH], 'row')} expected, {sizes[0]} found"
    raise BadOutputError(message)
