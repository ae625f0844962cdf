import pytest

from batchyard_api import admission
from tests.ensembles.support import chain, ensemble, step
from tests.support.manifests import manifest, tensor

FOUR = ["batch", 4]


def verdict(steps, members=None, **spec):
    """Members a and b take and give FP32 [batch,4], unless `members` says otherwise."""
    others = [
        manifest(name, **fields) for name, fields in {"a": {}, "b": {}, **(members or {})}.items()
    ]
    return admission.check_together([ensemble(steps, **{"shape": FOUR, **spec}), *others])[0]


def gives(shape, datatype="FP32", **spec):
    return {"a": {"outputs": [tensor("y", datatype, shape)], **spec}}


def unbatched(shape):
    return {
        "inputs": [tensor("x", shape=shape)],
        "outputs": [tensor("y", shape=shape)],
        "batching": None,
    }


AB = chain("a", "b")
TWO_INPUTS = {"inputs": [tensor("x", shape=["batch", "n"]), tensor("k", shape=["batch", "n"])]}
ANY_ROWS = gives([-1, 4], batching={"maxSize": 8, "merge": False})

# fmt: off
REFUSED = [
    ([], {}, {}, "spec.steps", "no steps"),
    (AB, {}, {"source": {"uri": "."}}, "spec.source", "remove it"),
    (AB, {}, {"gpu": {}}, "spec.gpu", "set it on the members"),
    (AB, {}, {"parameters": {"a": "b"}}, "spec.parameters", "only with format python"),
    ([{"model": "a", "inputs": {"x": "x"}}], {}, {}, "spec.steps[0].outputs", "required"),
    ([step("a", {}, "y")], {"a": {"inputs": [tensor("x", optional=True)]}}, {}, "spec.steps[0].inputs", "empty map"),
    ([step("a", "x", "y", version=-1)], {}, {}, "spec.steps[0].version", "write latest"),
    ([step("a", "x", "y"), step("b", "x", "y")], {}, {}, "spec.steps[1].outputs.y", 'steps[0] ("a") writes too'),
    ([step("a", "x", "tokens"), step("b", "tokns", "y")], {}, {}, "spec.steps[1].inputs.x", 'did you mean "tokens"?'),
    ([step("a", "x", "out")], {}, {}, "spec.outputs[0].name", "nothing writes"),
    ([step("a", "y", "t"), step("b", "t", "y")], {}, {}, "spec.steps[0]", "a cycle"),
    ([step("a", "x", "y"), step("b", "x", "t")], {}, {}, "spec.steps[1]", "a dead step"),
    (AB, {}, {"inputs": [tensor("x"), tensor("spare")]}, "spec.inputs[1].name", "no step reads"),
    (chain("a", "m"), {}, {}, "spec.steps[1].model", "a cycle: m -> m"),
    (AB, {"b": ensemble(chain("m"), shape=FOUR)["spec"] | {"source": None}}, {}, "spec.steps[1].model", "m -> b -> m"),
    (AB, {"b": {"format": "python", "calls": ["m"]}}, {}, "spec.steps[1].model", "m -> b -> m"),
    ([step("a", {"X": "x"}, "y")], {}, {}, "spec.steps[0].inputs.X", 'did you mean "x"?'),
    ([step("a", "x", {"tokens": "y"}), step("b", "y", "z")], {}, {"outputs": [tensor("z")]}, "spec.steps[0].outputs.tokens", 'did you mean {"y": "tokens"}?'),
    ([step("a", "x", {"z": "y"})], {}, {}, "spec.steps[0].outputs.z", 'outputs of "a": y'),
    (AB, {"b": TWO_INPUTS}, {}, "spec.steps[1].inputs", 'no "k"'),
    (AB, gives(FOUR, "INT64"), {}, "spec.steps[1].inputs.x", "datatypes equal"),
    (chain("a"), gives(["batch", 5]), {}, "spec.outputs[0]", "FP32 [batch,4] as the ensemble's output"),
    ([step("a", "x", "t"), step("b", {"x": "x", "k": "t"}, "y")], {**gives(["batch", 5]), "b": TWO_INPUTS}, {}, "spec.steps[1].inputs.k", "make this one [batch,4]"),
    (AB, {"b": {"batching": {"maxSize": 4}}}, {}, "spec.steps[1].model", "batching.split: true"),
    (chain("a"), {}, {"shape": [9, 4], "batching": None}, "spec.steps[0].model", "fed 9 rows"),
    (chain("a"), gives([3, 4], batching={"maxSize": 8, "merge": False}), {}, "spec.outputs[0]", "one row for each"),
    (chain("a"), {"a": {"inputs": [tensor("x", shape=["batch", "n"])], "maxLengths": {"n": 2}}}, {}, "spec.steps[0].inputs", "fed n = 4"),
]
# fmt: on


@pytest.mark.parametrize(
    ("steps", "members", "spec", "field", "words"), REFUSED, ids=[c[3] for c in REFUSED]
)
def test_one_mistake_is_one_problem_with_its_fix(steps, members, spec, field, words):
    found = verdict(steps, members, **spec).problems
    assert [each.field for each in found] == [field]
    assert words in str(found[0])


def test_a_mismatch_names_the_edge_both_ends_and_both_shapes():
    (problem,) = verdict(AB, gives(["batch", "seq", 3])).problems
    assert problem.found == 'that "t1" is FP32 [batch,seq,3] from output "y" of steps[0] ("a")'
    assert problem.expected == 'FP32 [batch,4] as input "x" of steps[1] ("b")'


@pytest.mark.parametrize(
    ("steps", "members", "words"),
    [
        (chain("a", "bb"), {}, '"bb", which is not there'),
        ([step("a", "x", "y", version=2)], gives(FOUR, "INT64"), '"a" is at version 1'),
        (AB, gives(["batch", -1]), "checked as it runs"),
        (AB, ANY_ROWS, "any number of rows"),
        (
            [step("a", "x", {"y": "y", "z": "t"})],
            {"a": {"outputs": [tensor("y"), tensor("z")]}},
            "nothing reads",
        ),
    ],
)
def test_what_may_yet_come_right_is_a_warning(steps, members, words):
    found = verdict(steps, members)
    assert found.model
    assert [words in str(each) for each in found.warnings] == [True]


@pytest.mark.parametrize(
    ("steps", "members", "spec"),
    [
        (AB[::-1], {}, {}),
        ([step("a", "x", "y", version="latest")], {"a": {"version": 7}}, {}),
        (AB, {**ANY_ROWS, "b": {"batching": {"maxSize": 2, "split": True}}}, {}),
        (AB, {"b": unbatched([-1, 4])}, {}),
        (AB, {"b": unbatched([4])}, {"adaptBatchAxis": True}),
        (AB, {"b": {"inputs": [tensor("x", modelShape=["batch", 2, 2])]}}, {}),
    ],
)
def test_a_right_graph_is_admitted_without_a_word(steps, members, spec):
    found = verdict(steps, members, **spec)
    assert found.problems + found.warnings == []


def test_a_missing_batch_axis_is_refused_unless_adapting_is_asked_for():
    assert "adaptBatchAxis: true" in verdict(AB, {"b": unbatched([4])}).problems[0].fix


def test_members_come_from_the_ensembles_own_namespace():
    elsewhere = manifest("a")
    elsewhere["metadata"]["namespace"] = "other"
    assert admission.check_together([ensemble(chain("a")), elsewhere])[0].warnings


def test_a_member_that_is_invalid_is_not_also_called_missing():
    assert verdict(AB, {"b": {"gpu": 1}}).warnings == []


def test_nesting_has_a_limit():
    nest = [ensemble(chain(f"e{n + 1}"), f"e{n}") for n in range(33)]
    outer, inner, *_ = admission.check_together(nest)
    assert "nested at most 32 deep" in str(outer.problems[0])
    assert inner.problems == []
