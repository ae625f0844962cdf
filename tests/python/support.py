"""Writes Python models from a few lines each."""

import json
import textwrap
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.manifests import manifest, tensor

NUMBER = {"inputs": [tensor("x", "INT64", ["batch"])], "outputs": [tensor("y", "INT64", ["batch"])]}
TEXT_OUT = {"outputs": [tensor("y", "BYTES", [-1])], "batching": {"maxSize": 8, "merge": False}}
_PRELUDE = """\
import asyncio, json, os, sys, threading, time
import numpy as np
import triton_python_backend_utils as pb

def x_of(request): return pb.get_input_tensor_by_name(request, "x").as_numpy()
def reply(y): return pb.InferenceResponse([pb.Tensor("y", y)])
def tell(value): return reply(np.array([json.dumps(value)], object))
def call(name, x, **more):
    return pb.InferenceRequest(
        model_name=name, inputs=[pb.Tensor("x", x)], requested_output_names=["y"], **more)
def mark(name, text=""):
    with open(os.path.join(pb.get_model_dir(), name), "a") as file: file.write(text)
def wait_for(name):
    while not os.path.exists(os.path.join(pb.get_model_dir(), name)): time.sleep(0.002)

class TritonPythonModel:
"""
FIRST_LINE = _PRELUDE.count("\n") + 1


def each(body, more=""):
    """A class body that runs `body` for each `request`, whose input is `x`."""
    return (
        "def execute(self, requests): return [self.one(r, x_of(r)) for r in requests]\n"
        f"def one(self, request, x):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
        + textwrap.dedent(more)
    )


ECHO = each("return reply(x)")


def write(folder, body, name="m", file="model.py", **spec):
    """Save a model whose class has `body`, with its manifest, and return their folder."""
    home = folder / name
    (home / file).parent.mkdir(parents=True, exist_ok=True)
    (home / file).write_text(_PRELUDE + textwrap.indent(textwrap.dedent(body), "    "))
    spec = {"format": "python", "source": {"uri": "."}, **NUMBER, **spec}
    (home / "model.yaml").write_text(json.dumps(manifest(name, **spec)))
    return home


def ask(served, *values, **options):
    return served.infer(np.int64(values), **options).tolist()


def told(served, value=0, **options):
    return json.loads(ask(served, value, **options)[0])


def refusal(served, *values, **options):
    """The gRPC status and the message that a request fails with."""
    with pytest.raises(InferenceServerException) as caught:
        ask(served, *values, **options)
    return caught.value.status().removeprefix("StatusCode."), caught.value.message()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def together(count):
    """Batching that waits for `count` requests of one row."""
    return {"maxSize": count, "maxDelay": "20s"}
