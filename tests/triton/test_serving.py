"""A repository served as it is, and as imported manifests."""

import numpy as np
import pytest

from tests.support import graphs
from tests.support.manifests import tensor
from tests.support.servers import Process
from tests.support.triton import ONNX, PYTHON, Repository, add, chain, code, port, ports, run
from tests.triton import zoo


def test_imported_manifests_answer_as_the_repository_does(tmp_path):
    zoo.build(root := tmp_path / "models")
    (tmp_path / "all.yaml").write_text(run("import", root, "--source-prefix=models").stdout)
    assert run("validate", tmp_path / "all.yaml").exit_code == 0
    with Repository(root) as direct, Process(tmp_path / "all.yaml") as imported:
        imported.read_until("INFO ready")
        assert zoo.answers(direct) == zoo.EXPECTED
        assert zoo.answers(imported) == zoo.EXPECTED
        for name in direct.index():
            assert direct.get(f"/v2/models/{name}") == imported.get(f"/v2/models/{name}")


def test_f01_a_scalar_input_however_it_is_declared(tmp_path):
    x, k, y = tensor("x", shape=[3]), tensor("k", shape=[]), tensor("y", shape=[3])
    graph = graphs.graph([graphs.node("Mul", "x k", "y")], [x, k], [y])
    forms = {
        "undeclared": [],
        "one": [ports("[3]"), port("input", "k", "[1]")],
        "reshaped": [ports("[3]"), port("input", "k", "[1]", more="reshape { shape: [] }")],
    }
    for name, lines in forms.items():
        add(tmp_path, name, ONNX, "max_batch_size: 0", *lines, model=graph)
    with Repository(tmp_path) as served:
        for name in forms:
            result = served.result("http", {"x": np.float32([1, 2, 3]), "k": np.float32([2])}, name)
            assert result.as_numpy("y").tolist() == [2, 4, 6]
    (tmp_path / "all.yaml").write_text(run("import", tmp_path).stdout)
    assert run("validate", tmp_path / "all.yaml").stdout == "valid: one, reshaped, undeclared\n"


def test_an_ensemble_and_its_member_may_carry_the_same_reshape(tmp_path):
    same = "max_batch_size: 8", ports("1", more="reshape {}")
    add(tmp_path, "m", ONNX, *same, model=graphs.times(2, ["batch"]))
    add(tmp_path, "all", *same, chain("m"))
    with Repository(tmp_path) as served:
        assert served.infer(np.float32([[1], [2]]), model="all").tolist() == [[2], [4]]


def test_extra_rows_are_an_error_only_where_requests_are_merged(tmp_path):
    for name, line in ("alone", ""), ("merged", "dynamic_batching {}"):
        add(
            tmp_path,
            name,
            PYTHON,
            "max_batch_size: 8",
            ports(),
            line,
            model=code("y = x.repeat(3, 0)"),
        )
    with Repository(tmp_path) as served:
        assert served.infer(zoo.ROWS, model="alone").shape == (6, 4)
        assert zoo.outcome(lambda: served.infer(zoo.ROWS, model="merged")) == "INTERNAL"


@pytest.mark.parametrize(
    ("kind", "said"),
    [("KIND_AUTO", "auto chose the CPU"), ("KIND_GPU", "config.pbtxt:4: instance_group: found")],
)
def test_without_a_gpu_only_kind_auto_takes_the_cpu(tmp_path, monkeypatch, kind, said):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    add(
        tmp_path,
        "m",
        ONNX,
        ports(),
        f"instance_group {{ kind: {kind} }}",
        model=graphs.identity([4]),
    )
    with Repository(tmp_path, "--exit-on-error=false", until=said) as served:
        served.read_until("INFO ready" if kind == "KIND_AUTO" else "INFO started")
    with Repository(tmp_path, "--device=cpu") as served:
        assert served.infer(zoo.ROWS[0]).tolist() == [1, 2, 3, 4]


def test_a_model_whose_rows_depend_on_each_other_is_refused_in_the_configs_terms(tmp_path):
    lines = ONNX, "max_batch_size: 8", ports(), "dynamic_batching {}"
    add(tmp_path, "m", *lines, model=graphs.unary("Softmax", axis=0))
    with Repository(tmp_path, "--exit-on-error=false", until="INFO started") as served:
        reason = served.index()["m"]["reason"]
    assert "config.pbtxt:5: dynamic_batching: found" in reason
    assert reason.endswith("or remove dynamic_batching, or set max_batch_size: 0")
