"""Checks the names, types and shapes of a request's inputs, and says what to send instead."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batchyard_api import shapes
from batchyard_api.problems import count, did_you_mean, listing, show
from batchyard_api.resource import Spec
from batchyard_api.shapes import BATCH, Sizes, spell
from batchyard_api.tensors import Input
from batchyard_runtime import tensors
from batchyard_runtime.errors import BadRequestError, TooLargeError
from batchyard_runtime.tensors import Buffer, Data

Declared = tuple[str, str, Sizes]
"""An input as a request declares it: name, datatype, shape."""

# Each takes some 50 bytes as an object, however few it took on the wire.
MOST_STRINGS = 2**20
# An empty tensor's other axes cost the caller nothing, but the model may allocate by them.
_MOST_BESIDE_EMPTY_AXIS = 2**20


@dataclass(frozen=True, slots=True)
class Slot:
    """One input of a checked request."""

    tensor: Input
    position: int
    """Its place among the request's inputs."""
    sizes: Sizes
    padded: Sizes
    count: int
    dtype: np.dtype[Any]

    def check_size(self, sent: int) -> None:
        needed = self.count * self.dtype.itemsize
        if sent != needed and not self.dtype.hasobject:
            raise BadRequestError(
                f"input {show(self.tensor.name)} has {sent} bytes, but {self.tensor.datatype} "
                f"{spell(self.sizes)} takes {needed}: convert the data to {self.tensor.datatype}, "
                "or correct the shape"
            )

    def check_count(self, sent: int) -> None:
        if sent != self.count:
            raise BadRequestError(
                f"input {show(self.tensor.name)} has {count(sent, 'value')}, but its shape "
                f"{spell(self.sizes)} takes {self.count}"
            )

    def from_raw(self, raw: Buffer) -> Data:
        if self.dtype.hasobject:
            return tensors.split_strings(raw, self.count, self.tensor.name)
        self.check_size(len(raw))
        if self.dtype.kind == "b" and bytes(raw).translate(None, b"\0\1"):
            raise BadRequestError(
                f"input {show(self.tensor.name)} is BOOL: send bytes 0 and 1 only"
            )
        return raw

    @property
    def takes_any_bytes(self) -> bool:
        """Whether `from_raw` has nothing to check but the size."""
        return self.dtype.kind not in "Ob"


@dataclass(frozen=True, slots=True)
class Layout:
    """The inputs of a request that fits its model."""

    slots: tuple[Slot, ...]
    """In the spec's order, whatever the request's."""
    rows: int
    size: int | None
    """The inputs' bytes; None with strings, whose shape does not tell."""
    lengths: dict[str, int]
    """The length of each named axis, as the model will see it."""
    unpadded: int | None
    """The padded axis's own length, if padding lengthens it."""
    kind: str
    """Equal for requests that can be joined. A string, because Python keeps a string's hash."""

    def with_rows(self, rows: int) -> "Layout":
        slots = tuple(
            _slot(
                slot.tensor, slot.position, (rows, *slot.sizes[1:]), {**self.lengths, BATCH: rows}
            )
            for slot in self.slots
        )
        return replace(self, slots=slots, rows=rows, lengths={**self.lengths, BATCH: rows})


def check(spec: Spec, declared: Sequence[Declared]) -> Layout:
    positions = _positions(spec, declared)
    present = [
        (tensor, positions[tensor.name]) for tensor in spec.inputs if tensor.name in positions
    ]
    lengths: dict[str, int] = {}
    setters: dict[str, str] = {}
    faults = []
    for tensor, position in present:
        _, datatype, sizes = declared[position]
        if datatype != tensor.datatype:
            faults.append(
                f"input {show(tensor.name)} has datatype {show(datatype)}, but the model takes "
                f"{tensor.datatype}: convert the data and send that"
            )
        if fault := _shape_fault(spec, tensor, sizes, lengths, setters):
            faults.append(fault)
    if faults := faults or _limit_faults(spec, lengths, setters):
        raise BadRequestError("; ".join(faults))

    unpadded = None
    if spec.batching and (pad := spec.batching.pad) and pad.axis in lengths:
        own = lengths[pad.axis]
        if own < pad.buckets[-1] and own not in pad.buckets:
            unpadded, lengths[pad.axis] = own, pad.buckets[bisect.bisect(pad.buckets, own)]
    slots = tuple(_slot(tensor, at, declared[at][2], lengths) for tensor, at in present)
    first = bool(spec.batching)
    kind = repr([(slot.tensor.name, slot.tensor.ragged or slot.padded[first:]) for slot in slots])
    strings = [slot.count for slot in slots if slot.dtype.hasobject]
    if sum(strings) > MOST_STRINGS:
        raise TooLargeError(
            f"the request has {sum(strings)} strings, and the limit is {MOST_STRINGS}: send fewer"
        )
    size = None if strings else sum(slot.count * slot.dtype.itemsize for slot in slots)
    return Layout(slots, lengths.get(BATCH, 1), size, lengths, unpadded, kind)


def _slot(tensor: Input, position: int, sizes: Sizes, lengths: dict[str, int]) -> Slot:
    padded = tuple(
        lengths[axis] if isinstance(axis, str) else size
        for axis, size in zip(tensor.shape, sizes, strict=True)
    )
    return Slot(tensor, position, sizes, padded, math.prod(sizes), tensors.DTYPES[tensor.datatype])


def _positions(spec: Spec, declared: Sequence[Declared]) -> dict[str, int]:
    known = {tensor.name: tensor for tensor in spec.inputs}
    positions: dict[str, int] = {}
    for position, (name, _, _) in enumerate(declared):
        if name not in known:
            raise unknown_tensor("input", name, list(known))
        if positions.setdefault(name, position) != position:
            raise BadRequestError(f"input {show(name)} is in the request twice: send it once")
    missing = [t for t in spec.inputs if not t.optional and t.name not in positions]
    if missing:
        wanted = ", ".join(f"{show(t.name)} ({t.datatype} {spell(t.shape)})" for t in missing)
        raise BadRequestError(
            f"the request is missing {count(len(missing), 'input')}: add {wanted}"
        )
    if spec.batching and not positions:
        raise BadRequestError(f"the request has no inputs: send one of {listing(known)}")
    return positions


def unknown_tensor(side: str, name: str, known: list[str]) -> BadRequestError:
    fix = did_you_mean(name, known, "use one of those")
    return BadRequestError(f"the model has no {side} {show(name)}, only {listing(known)}: {fix}")


def _shape_fault(
    spec: Spec, tensor: Input, sizes: Sizes, lengths: dict[str, int], setters: dict[str, str]
) -> str | None:
    """What is wrong with `sizes`. If nothing, its named axes go into `lengths`."""
    if len(sizes) > shapes.MOST_AXES:
        fault = f"the model takes {spell(tensor.shape)}"
        return f"input {show(tensor.name)} has {len(sizes)} axes, but {fault}"
    trial = dict(lengths)
    if min(sizes, default=0) < 0:
        fault = f"send the real length of each axis of {spell(tensor.shape)}"
    elif 0 in sizes and math.prod(filter(None, sizes)) > _MOST_BESIDE_EMPTY_AXIS:
        fault = f"an empty tensor's other axes may multiply to at most {_MOST_BESIDE_EMPTY_AXIS}"
    elif not shapes.fits(tensor.shape, sizes, trial):
        fault = _misfit(spec, tensor, sizes, lengths, setters)
    else:
        setters.update(dict.fromkeys(trial.keys() - lengths.keys(), tensor.name))
        lengths.update(trial)
        return None
    return f"input {show(tensor.name)} has shape {spell(sizes)}: {fault}"


def _misfit(
    spec: Spec, tensor: Input, sizes: Sizes, lengths: dict[str, int], setters: dict[str, str]
) -> str:
    shape = tensor.shape
    takes = f"the model takes {spell(shape)}"
    if known := [
        axis for axis in dict.fromkeys(shape) if isinstance(axis, str) and axis in lengths
    ]:
        takes += ", where " + " and ".join(
            f"{axis} is {lengths[axis]} as in input {show(setters[axis])}" for axis in known
        )

    def is_within_limits(option: Sizes) -> bool:
        shapes.fits(shape, option, trial := dict(lengths))
        return not _limit_faults(spec, trial, dict.fromkeys(trial, ""))

    if options := shapes.suggest(shape, sizes, lengths):
        options = list(filter(is_within_limits, options)) or options
        return f"{takes}. Send {' or '.join(map(spell, options))}"
    wanted = shapes.fill(shape, lengths)
    if shapes.has_batch(shape) and len(sizes) == len(shape) - 1:
        sizes = (1, *sizes)
    if len(sizes) != len(shape):
        return f"{takes}. Send {spell(wanted)}"
    # Channels last where the model wants them first, or the other way round.
    first = int(shapes.has_batch(shape))
    rows, rest = sizes[:first], sizes[first:]
    for moved in rows + rest[-1:] + rest[:-1], rows + rest[1:] + rest[:1]:
        if shapes.fits(shape, moved, dict(lengths)):
            return f"{takes}. Transpose the data, and send {spell(moved)}"
    # Keep what the caller chose for the free axes, and correct the rest.
    chosen = dict(lengths)
    wanted = [
        chosen.setdefault(axis, size) if isinstance(axis, str) else size if axis < 0 else axis
        for axis, size in zip(shape, sizes, strict=True)
    ]
    return f"{takes}. Send {spell(wanted)}"


def _limit_faults(spec: Spec, lengths: dict[str, int], setters: dict[str, str]) -> list[str]:
    faults = [
        f"input {show(setters[axis])} has {axis} = {lengths[axis]}, but the model takes at most "
        f"{longest} (maxLengths.{axis}): shorten it"
        for axis, longest in spec.max_lengths.items()
        if lengths.get(axis, 0) > longest
    ]
    if (batching := spec.batching) and BATCH in lengths:
        rows = lengths[BATCH]
        if rows == 0:
            faults.append(f"input {show(setters[BATCH])} has batch = 0: send at least one row")
        if rows > batching.max_size and not batching.split:
            faults.append(
                f"the request has {rows} rows, but the model takes at most {batching.max_size} "
                "(batching.maxSize): send fewer at a time, or set batching.split: true on the model"
            )
    return faults
