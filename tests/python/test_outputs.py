"""Which values and shapes an output has by the time it reaches its caller."""

import pytest

from batchyard_api import admission
from tests.python.support import ask, each, refusal, together
from tests.support.manifests import manifest, tensor

LOOSE = {"python": {"looseShapes": True}, "batching": {"maxSize": 8, "merge": False}}
LATE = "t = pb.Tensor('y', {0}); {0}[:] = x"
EARLY = "{0}[:] = x; t = pb.Tensor('y', {0})"


def batch_of_four(python, step, *, at_once):
    body = f"""
    buffer = np.zeros(4, np.int64)
    def execute(self, requests):
        made = []
        for i, request in enumerate(requests):
            x, own = x_of(request), np.zeros(1, np.int64)
            {step}
            made.append({"t" if at_once else "pb.InferenceResponse([t])"})
        return {"[pb.InferenceResponse([t]) for t in made]" if at_once else "made"}
    """
    return python(body, batching=together(4))


@pytest.mark.parametrize(
    ("step", "at_once"),
    [
        (LATE.format("own"), True),
        (LATE.format("self.buffer[i : i + 1]"), True),
        (LATE.format("self.buffer[:1]"), False),
        (EARLY.format("self.buffer[:1]"), False),
        (EARLY.format("self.buffer[:1]"), True),
        (EARLY.format("np.frombuffer(self.buffer.data, np.int64)[:1]"), True),
    ],
)
def test_each_caller_gets_its_own_values_whenever_the_array_is_filled(python, step, at_once):
    served = batch_of_four(python, step, at_once=at_once)
    assert list(served.pool.map(lambda i: ask(served, i), [1, 2, 3, 4])) == [[1], [2], [3], [4]]


def test_values_that_may_be_another_callers_are_never_sent(python):
    served = batch_of_four(python, LATE.format("self.buffer[:1]"), at_once=True)
    for _, message in served.pool.map(lambda i: refusal(served, i), [1, 2, 3, 4]):
        assert "give each tensor an array of its own" in message


@pytest.mark.parametrize("shape", [["batch", 1], [-1, 1]])
def test_f14_loose_shapes_keep_the_datatype_and_the_number_of_values(python, shape):
    returned = "[np.uint8([7]), np.uint8([[[7]]]), np.uint8([7, 7]), np.uint8([[7, 7]]), x]"
    body = each(f"return reply({returned}[x[0]])")
    served = python(body, outputs=[tensor("y", "UINT8", shape)], **LOOSE)
    assert (ask(served, 0), ask(served, 1), ask(served, 2, 2)) == ([7], [[[7]]], [7, 7])
    assert "shape [2] for" in refusal(served, 2)[1]
    assert "shape [1,2] for" in refusal(served, 3)[1]
    assert "returned INT64" in refusal(served, 4)[1]


@pytest.mark.parametrize(
    ("batching", "refused"),
    [({}, True), ({"merge": False, "split": True}, True), ({"merge": False}, False)],
)
def test_loose_shapes_are_refused_where_rows_must_be_trusted(batching, refused):
    spec = LOOSE | {"format": "python", "batching": {"maxSize": 8, **batching}}
    (verdict,) = admission.check_together([manifest("m", **spec)])
    assert [each.field for each in verdict.problems] == ["spec.python.looseShapes"] * refused
