"""Triton model repositories, written in a few lines."""

import json
import textwrap

from typer.testing import CliRunner

from batchyard_cli.main import app
from tests.support.servers import Process

ONNX, PYTHON = 'backend: "onnxruntime"', 'backend: "python"'


def port(side, name, dims="[4]", datatype="FP32", more=""):
    return f'{side} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} {more} }}'


def ports(dims="[4]", datatype="FP32", more=""):
    """Input x and output y."""
    return (
        f"{port('input', 'x', dims, datatype, more)}\n{port('output', 'y', dims, datatype, more)}"
    )


def step(model, reads="x", writes="y", version=-1):
    return (
        f'step {{ model_name: "{model}" model_version: {version}\n'
        f'input_map {{ key: "x" value: "{reads}" }} output_map {{ key: "y" value: "{writes}" }} }}'
    )


def steps(*each):
    return "\n".join(['platform: "ensemble"', "ensemble_scheduling {", *each, "}"])


def chain(*models):
    """An ensemble's lines for x -> each model in turn -> y."""
    names = ["x", *(f"t{index}" for index in range(1, len(models))), "y"]
    return steps(*map(step, models, names, names[1:]))


def code(body, more=""):
    """A model.py whose `body` makes the array y from the array x."""
    return (
        "import json, pathlib, time\nimport numpy as np\nimport triton_python_backend_utils as pb\n"
        f"class TritonPythonModel:\n{textwrap.indent(textwrap.dedent(more), '    ')}\n"
        "    def execute(self, requests):\n"
        "        return [self.one(request) for request in requests]\n"
        "    def one(self, request):\n"
        "        x = pb.get_input_tensor_by_name(request, 'x').as_numpy()\n"
        f"{textwrap.indent(body, ' ' * 8)}\n"
        "        return pb.InferenceResponse([pb.Tensor('y', y)])\n"
    )


def add(root, name, *lines, model=None, version=1):
    """Write a model's folder. `model` is a Graph, or the text of a model.py."""
    home = root / name / str(version)
    home.mkdir(parents=True, exist_ok=True)
    if lines:
        (home.parent / "config.pbtxt").write_text("\n".join(lines), "utf-8")
    if isinstance(model, str):
        (home / "model.py").write_text(model)
    elif model:
        (home / "model.onnx").write_bytes(model.model.SerializeToString())
    return home.parent


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def validate(root, *flags):
    """The exit code, and the report."""
    done = run("validate", "--model-repository", root, "--output=json", *flags)
    return done.exit_code, json.loads(done.stdout)


def words(entry):
    return "{path}: found {found}; expected {expected}. Fix: {fix}".format(**entry)


class Repository(Process):
    """`batchyard serve --model-repository`, once it has loaded what it starts with."""

    def __init__(self, root, *flags, until="INFO ready"):
        super().__init__("--model-repository", root, *flags)
        self._until = until

    def __enter__(self):
        super().__enter__()
        try:
            self.read_until(self._until)
        except BaseException:
            self.__exit__()
            raise
        return self

    def index(self):
        return {entry["name"]: entry for entry in self.post(b"", path="/v2/repository/index")[1]}
