"""Shapes with named axes: whether real sizes fit one, and what to send when they do not."""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence

Axis = int | str
Shape = Sequence[Axis]
Sizes = tuple[int, ...]

BATCH = "batch"
ANY = -1
MOST_AXES = 32
_MOST_SUGGESTIONS = 3
_MOST_TRIES = 2000


def spell(shape: Shape) -> str:
    return f"[{','.join(map(str, shape))}]"


def is_free(axis: Axis) -> bool:
    return axis == ANY or isinstance(axis, str)


def has_batch(shape: Shape) -> bool:
    return bool(shape) and shape[0] == BATCH


def fits(shape: Shape, sizes: Sizes, lengths: dict[str, int]) -> bool:
    """Whether `sizes` fit `shape`. Axis names that `lengths` lacks are added to it."""
    if len(shape) != len(sizes):
        return False
    for axis, size in zip(shape, sizes, strict=True):
        if isinstance(axis, str):
            if lengths.setdefault(axis, size) != size:
                return False
        elif axis not in (ANY, size):
            return False
    return True


def fill(shape: Shape, lengths: Mapping[str, int]) -> list[Axis]:
    """`shape` with a number for each axis whose length is known."""
    return [lengths.get(axis, axis) if isinstance(axis, str) else axis for axis in shape]


def suggest(shape: Shape, sizes: Sizes, lengths: Mapping[str, int]) -> list[Sizes]:
    """Shapes that fit and would hold the same values in the same order, likeliest first."""
    found = with_ones_moved(shape, sizes, lengths)
    found = found or _fitting(shape, _regrouped(fill(shape, lengths), sizes), lengths)
    return found[:_MOST_SUGGESTIONS]


def with_ones_moved(shape: Shape, sizes: Sizes, lengths: Mapping[str, int]) -> list[Sizes]:
    """Shapes that fit and differ from `sizes` only by axes of length 1, likeliest first."""
    return _fitting(shape, _of_rank(len(shape), sizes), lengths)


def _fitting(shape: Shape, guesses: Iterator[Sizes], lengths: Mapping[str, int]) -> list[Sizes]:
    tried = dict.fromkeys(itertools.islice(guesses, _MOST_TRIES))
    return [guess for guess in tried if fits(shape, guess, dict(lengths))]


def _of_rank(rank: int, sizes: Sizes) -> Iterator[Sizes]:
    if len(sizes) > rank and math.prod(sizes[: len(sizes) - rank]) == 1:
        yield sizes[len(sizes) - rank :]
    kept = [size for size in sizes if size != 1]
    for places in itertools.combinations(range(rank), len(kept)):
        at = dict(zip(places, kept, strict=True))
        yield tuple(at.get(place, 1) for place in range(rank))


def _regrouped(shape: Shape, sizes: Sizes) -> Iterator[Sizes]:
    # With the same rank, the sizes are simply wrong: regrouping the values would make the request
    # pass and the answer wrong.
    fixed = math.prod(int(axis) for axis in shape if not is_free(axis))
    if len(shape) != len(sizes) and fixed and sum(map(is_free, shape)) <= 1:
        guess = tuple(math.prod(sizes) // fixed if is_free(axis) else int(axis) for axis in shape)
        if math.prod(guess) == math.prod(sizes) and same_order(sizes, guess):
            yield guess


def same_order(one: Sequence[int], other: Sequence[int]) -> bool:
    """Whether one way to group the same values only merges axes of the other, and swaps none."""
    ours, theirs = ({1, *itertools.accumulate(each, operator.mul)} for each in (one, other))
    return ours <= theirs or theirs <= ours


def adapted(given: Shape, taken: Shape) -> Shape:
    """`given` with a first axis of 1 gained or lost, if Triton would do that to feed `taken`."""
    if len(given) == len(taken) - 1 and (has_batch(taken) or taken[0] == ANY):
        return [1, *given]
    if (
        len(given) == len(taken) + 1
        and not has_batch(taken)
        and (is_free(given[0]) or given[0] == 1)
    ):
        return given[1:]
    return given


def can_reshape(shape: Shape, target: Shape) -> bool:
    """Whether every tensor of `shape` is also one of `target`, with its free axes kept whole."""
    ours, theirs = ([axis for axis in each if is_free(axis)] for each in (shape, target))
    return _fixed_runs(shape) == _fixed_runs(target) and all(
        a == b or (ANY in (a, b) and BATCH not in (a, b)) for a, b in zip(ours, theirs, strict=True)
    )


def reshape(sizes: Sizes, shape: Shape, target: Shape) -> Sizes:
    """The sizes under `target` of a tensor that has `sizes` under `shape`."""
    free = (size for axis, size in zip(shape, sizes, strict=True) if is_free(axis))
    return tuple(next(free) if is_free(axis) else int(axis) for axis in target)


def _fixed_runs(shape: Shape) -> list[int]:
    """How many values lie before, between and after the free axes."""
    runs = [1]
    for axis in shape:
        if is_free(axis):
            runs.append(1)
        else:
            runs[-1] *= int(axis)
    return runs
