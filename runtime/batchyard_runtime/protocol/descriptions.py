"""What the server says about itself and its models, as plain data for both HTTP and gRPC."""

from typing import Any

from batchyard_api import __version__, quantities, shapes
from batchyard_api.resource import Tensor
from batchyard_runtime.catalog import Catalog
from batchyard_runtime.model import Model
from batchyard_runtime.scheduling.statistics import Compute

Description = dict[str, Any]

_PLATFORM = "onnxruntime_onnx"
_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
    "schedule_policy",
    "statistics",
]


def server() -> Description:
    return {"name": "batchyard", "version": __version__, "extensions": _EXTENSIONS}


def metadata(catalog: Catalog, name: str, version: str) -> Description:
    model = catalog.find(name, version)

    def describe(tensor: Tensor) -> Description:
        return {"name": tensor.name, "datatype": tensor.datatype, "shape": _dims(tensor.shape)}

    return {
        "name": model.name,
        "versions": [each.version for each in ([model] if version else catalog.versions(name))],
        "platform": _PLATFORM,
        "inputs": [describe(tensor) for tensor in model.spec.inputs],
        "outputs": [describe(tensor) for tensor in model.spec.outputs],
    }


def config(catalog: Catalog, name: str, version: str) -> Description:
    """The spec in the terms of Triton's ModelConfig."""
    model = catalog.serving(name, version)
    spec, backend = model.spec, model.runner.backend
    # In Triton's terms a model batches only if every tensor has the axis, which `dims` leaves out.
    batches = all(shapes.has_batch(tensor.shape) for tensor in (*spec.inputs, *spec.outputs))

    def describe(tensor: Tensor) -> Description:
        datatype = "STRING" if tensor.datatype == "BYTES" else tensor.datatype
        fields = {"name": tensor.name, "data_type": f"TYPE_{datatype}", "is_shape_tensor": False}
        if tensor.model_shape is not None:
            fields["reshape"] = {"shape": _dims(tensor.model_shape[batches:])}
        return {**fields, "dims": _dims(tensor.shape[batches:])}

    plain_input = {"format": "FORMAT_NONE", "allow_ragged_batch": False}
    description = {
        "name": model.name,
        "platform": _PLATFORM,
        "backend": "onnxruntime",
        "version_policy": {
            "specific": {"versions": [m.spec.version for m in catalog.versions(name)]}
        },
        "max_batch_size": spec.batching.max_size if spec.batching and batches else 0,
        "input": [{**describe(t), **plain_input, "optional": t.optional} for t in spec.inputs],
        "output": [{**describe(t), "label_filename": t.labels or ""} for t in spec.outputs],
        "batch_input": [],
        "batch_output": [],
        "instance_group": [
            {
                "name": model.name,
                "kind": "KIND_GPU" if backend.gpus else "KIND_CPU",
                "count": spec.instance_count // (backend.gpus or 1),
                "gpus": list(range(backend.gpus)),
            }
        ],
        "parameters": {"execution_provider": {"string_value": backend.provider}},
        "model_warmup": [],
    }
    if spec.batching and spec.batching.merge:
        levels = spec.queue.priority_levels if spec.queue.priority_levels > 1 else 0
        description["dynamic_batching"] = {
            "preferred_batch_size": [],
            "max_queue_delay_microseconds": round(spec.batching.delay_seconds * 1e6),
            "preserve_ordering": False,
            "priority_levels": levels,
            "default_priority_level": levels,
            "default_queue_policy": {
                "timeout_action": "REJECT",
                "default_timeout_microseconds": round(quantities.seconds(spec.queue.timeout) * 1e6),
                "allow_timeout_override": True,
                "max_queue_size": spec.queue.max_requests,
            },
        }
    return description


def statistics(catalog: Catalog, name: str, version: str) -> Description:
    models = catalog.models
    if name:
        found = catalog.find(name, version)
        models = [found] if version else catalog.versions(name)
    return {"model_stats": [_statistics(model) for model in models]}


def index(catalog: Catalog, *, only_ready: bool) -> list[Description]:
    def state(model: Model) -> str:
        return "UNLOADING" if catalog.stopping else "READY" if model.loaded else "LOADING"

    return [
        {"name": model.name, "version": model.version, "state": state(model)}
        for model in catalog.models
        if state(model) == "READY" or not only_ready
    ]


def _dims(shape: shapes.Shape) -> list[shapes.Axis]:
    return [shapes.ANY if shapes.is_free(axis) else axis for axis in shape]


def _statistics(model: Model) -> Description:
    counted = model.statistics
    answered = counted.requests.count
    return {
        "name": model.name,
        "version": model.version,
        "last_inference": int(counted.last_inference * 1000),
        "inference_count": counted.rows,
        "execution_count": counted.executions,
        "inference_stats": {
            "success": {"count": answered, "ns": counted.total},
            "fail": {"count": sum(counted.failures.values()), "ns": counted.failed_total},
            "queue": {"count": answered, "ns": counted.queue},
            **_compute(counted.requests),
            # There is no response cache, but perf_analyzer needs these.
            "cache_hit": {"count": 0, "ns": 0},
            "cache_miss": {"count": 0, "ns": 0},
        },
        "response_stats": {},
        "batch_stats": [
            {"batch_size": rows, **_compute(counted.batches[rows])}
            for rows in sorted(counted.batches)
        ],
        "memory_usage": [],
    }


def _compute(compute: Compute) -> Description:
    stages = ("input", "infer", "output")
    return {f"compute_{s}": {"count": compute.count, "ns": getattr(compute, s)} for s in stages}
