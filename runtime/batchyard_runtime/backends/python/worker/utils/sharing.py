"""Which values a Tensor has, when the model goes on writing to the array that it was made from.

An array may be filled after it is wrapped, as Triton allows. It may also be filled and wrapped
anew for each request, and then every tensor must keep the values that it was made with.
"""

import weakref
from collections import deque
from typing import Any

import numpy as np

from batchyard_runtime.backends.python.worker.link import TritonModelException
from batchyard_runtime.backends.python.worker.utils.datatypes import Array

# Bounds the history of memory that a long-lived tensor shares with ever new ones.
_MOST_REMEMBERED = 4096
_histories: dict[int, Any] = {}
"""Weak references, by memory. Cheaper than a WeakValueDictionary, and swept when it is large."""
_sweep_at = _MOST_REMEMBERED


class Loan:
    """One wrapping of an array that the model still holds."""

    __slots__ = ("__weakref__", "_array", "_first", "_history")

    def __init__(self, array: Array) -> None:
        self._array, self._first = array, array.tobytes()
        self._history = _history(id(array) if array.base is None else _memory(array))
        self._history.append((array, weakref.ref(self)))

    def values(self, name: str) -> bytes:
        now = self._array.tobytes()
        if now == self._first:
            return now
        for array, reference in reversed(list(self._history)):
            if (later := reference()) is self:
                break
            if np.may_share_memory(array, self._array):
                # Either set of values may then be another caller's.
                if later and later._first != array.tobytes():
                    raise TritonModelException(
                        f"the array of tensor {name!r} was changed both before and after another "
                        "tensor was made from it: give each tensor an array of its own"
                    )
                return self._first
        return now


def _memory(array: Array) -> int:
    """A number that all views of one block share."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    if array.base is None or type(array.base) is bytearray:
        return id(array if array.base is None else array.base)
    # Another library's memory comes with a new owner each time.
    return int(array.__array_interface__["data"][0])


def _history(memory: int) -> deque[tuple[Array, "weakref.ref[Loan]"]]:
    global _sweep_at
    known = _histories.get(memory)
    history: deque[Any] | None = known and known()
    if history is None:
        if len(_histories) > _sweep_at:
            for key, reference in list(_histories.items()):
                if reference() is None:
                    _histories.pop(key, None)
            _sweep_at = _MOST_REMEMBERED + 2 * len(_histories)
        history = deque(maxlen=_MOST_REMEMBERED)
        _histories[memory] = weakref.ref(history)
    return history
