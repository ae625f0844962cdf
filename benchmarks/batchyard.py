"""batchyard as a user first meets it: a batch size, and every other setting at its default."""

import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from benchmarks import server
from benchmarks.models import MAX_BATCH, OUTPUT, Model, Shape

NAME = "batchyard"


@contextmanager
def manifest(model: Model) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for each in model.with_members:
            Path(folder, each.name).mkdir()
            Path(folder, each.name, each.file_name).write_bytes(each.file)
        path = Path(folder, "models.yaml")
        path.write_text(yaml.safe_dump_all(map(_document, model.with_members)))
        yield path


def _document(model: Model) -> dict[str, object]:
    def tensor(name: str, shape: Shape) -> dict[str, object]:
        return {"name": name, "datatype": "FP32", "shape": list(shape)}

    steps = [
        {
            "model": step.model.name,
            "inputs": dict(zip(step.model.inputs, step.reads, strict=True)),
            "outputs": {OUTPUT: step.writes},
        }
        for step in model.steps
    ]
    return {
        "apiVersion": "batchyard.dev/v1alpha1",
        "kind": "InferenceModel",
        "metadata": {"name": model.name},
        "spec": {
            "format": model.format,
            **({"steps": steps} if steps else {"source": {"uri": model.name}}),
            "inputs": [tensor(name, model.input_shape) for name in model.inputs],
            "outputs": [tensor(OUTPUT, model.output_shape)],
            "batching": {"maxSize": MAX_BATCH},
        },
    }


@contextmanager
def serve(program: str, model: Model) -> Iterator[server.Server]:
    with (
        manifest(model) as path,
        server.running(NAME, [program, "serve", str(path)], signal.SIGINT) as started,
    ):
        yield started
