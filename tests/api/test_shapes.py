import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchyard_api import shapes

AXES = st.sampled_from([1, 2, 3, -1, "batch", "seq"])


@pytest.mark.parametrize(
    ("shape", "sent", "told"),
    [
        (["batch", 10, 10, 60, 16], (10, 10, 60, 16), [(1, 10, 10, 60, 16)]),
        (["batch", "seq"], (2,), [(2, 1), (1, 2)]),
        (["batch"], (2, 1), [(2,)]),
        (["batch", 4], (1, 1, 4), [(1, 4)]),
        (["batch", 4], (12,), [(3, 4)]),
        (["batch", 1, 8, 8], (5, 8, 8), [(5, 1, 8, 8)]),
        (["batch", 4], (4, 2), []),
        (["batch", 3, 8, 8], (8, 8, 3), []),
        (["batch", 3, "h", "w"], (8, 8, 3), []),
        ([], (1,), [()]),
    ],
)
def test_the_shape_to_send(shape, sent, told):
    assert shapes.suggest(shape, sent, {}) == told


@given(st.lists(AXES, max_size=5), st.lists(st.integers(0, 6), max_size=5).map(tuple))
def test_a_suggestion_fits_and_holds_the_same_values(shape, sent):
    for option in shapes.suggest(shape, sent, {}):
        assert shapes.fits(shape, option, {})
        assert math.prod(option) == math.prod(sent)


@given(st.lists(AXES, max_size=4), st.lists(AXES, max_size=4))
def test_an_allowed_reshape_keeps_the_number_of_values(shape, target):
    sizes = tuple({-1: 5, "batch": 7, "seq": 11}.get(axis, axis) for axis in shape)
    for each in target, [*shape, 1]:
        if shapes.can_reshape(shape, each):
            assert math.prod(shapes.reshape(sizes, shape, each)) == math.prod(sizes)
