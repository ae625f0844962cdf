"""The model file: against the spec, damaged, and with its weights elsewhere."""

import tracemalloc

import numpy as np
import onnx
import pytest

from batchyard_cli import validation
from batchyard_runtime.backends.onnx import files as onnx_files
from batchyard_runtime.errors import LoadError
from batchyard_runtime.settings import Storage
from batchyard_runtime.storage import Folder
from tests.support import graphs
from tests.support.graphs import graph, node
from tests.support.manifests import tensor, write
from tests.support.servers import load, models_at

LABEL, PROBS = tensor("label", "INT64", ["batch"]), tensor("probs")


def refusal(path):
    """What loading says, which is also what `validate` says."""
    with pytest.raises(LoadError) as caught:
        load(path)
    report = validation.validate([path], recursive=False, storage=Storage())
    assert [each.problem for each in report.errors] == caught.value.problems
    return str(caught.value)


@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_f02_a_fixed_first_axis_cannot_batch(tmp_path, side):
    shapes = {"inputs": ["N", 4], "outputs": ["N", 4], side: [1, 4]}
    model = graphs.unary("Identity", shapes["inputs"], out=shapes["outputs"])
    spec = {"inputs": [tensor("x")], "outputs": [tensor("y")], "batching": {"maxSize": 8}}
    assert refusal(write(tmp_path, model, **spec)) == (
        f'spec.{side}[0].shape: found [batch,4] for "{spec[side][0]["name"]}"; expected a shape that '
        "fits the model file's [1,4]. Fix: export the model again with a free first axis; or "
        "remove batching, and write each shape as the file has it"
    )


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"inputs": [tensor("X")]}, 'did you mean "x"?'),
        ({"outputs": [tensor("z")]}, "the model file's outputs: y"),
        ({"inputs": [tensor("x", "FP64")]}, "Fix: write FP32"),
        ({"inputs": [tensor("x", shape=["batch", 5])]}, "Fix: write [batch,4]"),
        ({"inputs": [tensor("x", shape=["batch", -1])]}, "with that axis free"),
        ({"outputs": [tensor("y", shape=["batch", 2, 2])]}, "set modelShape: [batch,4]"),
        ({"inputs": [tensor("x", optional=True), tensor("w")]}, "remove optional"),
        ({"inputs": [tensor("w")]}, 'add {name: "x", datatype: FP32, shape: [batch,4]}'),
        ({"outputs": [tensor("y", labels="gone.txt")]}, '"gone.txt" does not exist'),
        ({"source": {"uri": "modle.onnx"}}, 'nearest folder holds "model.onnx"'),
    ],
)
def test_a_spec_that_contradicts_the_file_is_told_how(tmp_path, spec, words):
    assert words in refusal(write(tmp_path, graphs.identity(), **spec))


@pytest.mark.parametrize("classes", [(0, 1, 2, 3), ("a", "b", "c", "d")])
@pytest.mark.parametrize("through_identity", [False, True])
def test_f03_a_zipmap_is_served_as_a_tensor(serve, classes, through_identity):
    model, x = graphs.classifier(classes, through_identity), np.log(np.float32([[1, 2, 3, 4]]))
    assert serve(model).result("http", {"x": x}).as_numpy("label").tolist() == [3]
    probs = serve(model, outputs=[LABEL, PROBS]).result("http", {"x": x}).as_numpy("probs")
    np.testing.assert_allclose(probs, [[0.1, 0.2, 0.3, 0.4]], rtol=1e-5)


def test_f03_any_other_output_that_is_no_tensor_is_refused_by_name(tmp_path):
    model = graphs.identity()
    model.model.graph.node.append(node("SequenceConstruct", "x", "items"))
    model.model.graph.output.append(onnx.helper.make_tensor_sequence_value_info("items", 1, None))
    load(write(tmp_path, model))
    said = refusal(write(tmp_path, model, outputs=[tensor("items")]))
    assert '"items", which in the model file is a sequence' in said


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"\xff" * 64, "damaged"),
        (graphs.identity().model.SerializeToString()[:40], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "web page"),
    ],
)
def test_a_file_that_is_no_model(tmp_path, content, words):
    path = write(tmp_path, graphs.identity())
    (tmp_path / "model.onnx").write_bytes(content)
    assert words in refusal(path)


def test_an_operator_that_onnx_runtime_lacks_is_named(tmp_path):
    with pytest.raises(LoadError, match="Frobnicate"):
        load(write(tmp_path, graphs.unary("Frobnicate")))


def matmul(size=64):
    x, y = (tensor(name, shape=["batch", size]) for name in "xy")
    return graph([node("MatMul", "x w", "y")], [x], [y], w=2 * np.eye(size, dtype=np.float32))


def with_weights_beside(folder, location="weights.bin", **spec):
    model = matmul()
    path = write(folder, model, **spec)
    (folder / location).parent.mkdir(exist_ok=True)
    onnx.save(model.model, folder / "model.onnx", save_as_external_data=True, location=location)
    return path


def doubles(runner):
    return runner.backend.run({"x": np.ones((1, 64), np.float32)}, ["y"], 0)[0].tolist() == [
        [2] * 64
    ]


@pytest.mark.parametrize("location", ["weights.bin", "data/weights.bin"])
def test_f20_external_weights_load_from_any_working_directory(tmp_path, monkeypatch, location):
    path = with_weights_beside(tmp_path / "model", location)
    monkeypatch.chdir("/")
    assert doubles(load(path))


def test_f20_also_when_they_are_links_as_in_a_cache(tmp_path):
    path = with_weights_beside(tmp_path / "model")
    for index, name in enumerate(["model.onnx", "weights.bin"]):
        (tmp_path / f"{index}").mkdir()
        (path.parent / name).symlink_to((path.parent / name).rename(tmp_path / f"{index}/blob"))
    assert doubles(load(path, storage=Storage(tmp_path / "cache")))


def test_f20_weights_that_are_cut_short_or_missing_are_named(tmp_path):
    path, weights = with_weights_beside(tmp_path), tmp_path / "weights.bin"
    weights.write_bytes(weights.read_bytes()[:8192])
    assert 'only 8192 bytes in "weights.bin"' in refusal(path)
    weights.unlink()
    assert '"weights.bin" does not exist' in refusal(path)


def test_f20_weights_may_not_be_outside_the_models_folder(tmp_path):
    path = with_weights_beside(tmp_path / "model", "abcweights.bin")
    file = path.parent / "model.onnx"
    file.write_bytes(file.read_bytes().replace(b"abcweights", b"../weights"))
    (path.parent / "abcweights.bin").rename(tmp_path / "weights.bin")
    assert "outside its folder" in refusal(path)


def test_f20_validation_does_not_read_weights_even_inside_the_file(tmp_path):
    model = matmul(2048)
    path = write(tmp_path, model)
    spec = models_at(path)[0].spec
    tracemalloc.start()
    outline = onnx_files.gather(spec, Folder(spec, tmp_path, Storage())).outline
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22
    model.model.graph.initializer[0].ClearField("raw_data")
    assert outline == model.model


def test_text_is_normalised_without_an_installed_locale(serve):
    lower = graphs.unary("StringNormalizer", ["n"], "BYTES", case_change_action="LOWER")
    assert serve(lower).send(["ÉCOLE"], datatype="BYTES")[1]["outputs"][0]["data"] == ["école"]
