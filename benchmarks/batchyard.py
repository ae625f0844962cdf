"""batchyard as a user first meets it: a batch size, and every other setting at its default."""

import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from benchmarks import server
from benchmarks.models import INPUT, MAX_BATCH, OUTPUT, Model

NAME = "batchyard"


@contextmanager
def manifest(model: Model) -> Iterator[Path]:
    document = {
        "apiVersion": "batchyard.dev/v1alpha1",
        "kind": "InferenceModel",
        "metadata": {"name": model.name},
        "spec": {
            "format": "onnx",
            "source": {"uri": "model.onnx"},
            "inputs": [{"name": INPUT, "datatype": "FP32", "shape": list(model.input_shape)}],
            "outputs": [{"name": OUTPUT, "datatype": "FP32", "shape": list(model.output_shape)}],
            "batching": {"maxSize": MAX_BATCH},
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(model.file)
        path = Path(folder, "model.yaml")
        path.write_text(yaml.safe_dump(document))
        yield path


@contextmanager
def serve(program: str, model: Model) -> Iterator[server.Server]:
    with (
        manifest(model) as path,
        server.running(NAME, [program, "serve", str(path)], signal.SIGINT) as started,
    ):
        yield started
