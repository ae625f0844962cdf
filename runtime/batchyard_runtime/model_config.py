"""A spec in the terms of Triton's ModelConfig, as callers and Python models read it in JSON."""

import re
from typing import Any

from google.protobuf import json_format
from tritonclient.grpc import model_config_pb2

from batchyard_api import quantities, shapes
from batchyard_api.batching import Batching, Queue
from batchyard_api.resource import ENSEMBLE, ONNX, PYTHON, Spec
from batchyard_api.steps import LATEST
from batchyard_api.tensors import Tensor
from batchyard_runtime import config_json
from batchyard_runtime.model import Model

Config = dict[str, Any]

PLATFORMS = {ONNX: "onnxruntime_onnx", PYTHON: "", ENSEMBLE: "ensemble"}
_BACKENDS = {ONNX: "onnxruntime", PYTHON: "python", ENSEMBLE: ""}


def dims(shape: shapes.Shape) -> list[shapes.Axis]:
    return [shapes.ANY if shapes.is_free(axis) else axis for axis in shape]


def data_type(datatype: str) -> str:
    return f"TYPE_{'STRING' if datatype == 'BYTES' else datatype}"


def of(model: Model) -> Config:
    config = model.triton_config
    if config is None:
        config = json_format.ParseDict(_from_spec(model), model_config_pb2.ModelConfig())
    return config_json.shown(config, model.name, model.gpus)


def _from_spec(model: Model) -> Config:
    spec = model.spec
    # In Triton's terms a model batches only if every tensor has the axis, which `dims` leaves out.
    batches = bool(spec.batching) and all(
        t.shape and shapes.is_free(t.shape[0]) for t in spec.outputs
    )
    config: Config = {
        "platform": PLATFORMS[spec.format],
        "backend": _BACKENDS[spec.format],
        "version_policy": {"specific": {"versions": [spec.version]}},
        "max_batch_size": spec.batching.max_size if spec.batching and batches else 0,
        "input": [
            _tensor(each, batches)
            | {"format": f"FORMAT_{each.image_layout or 'NONE'}"}
            | {"allow_ragged_batch": each.ragged, "optional": each.optional}
            for each in spec.inputs
        ],
        "output": [_tensor(t, batches) | {"label_filename": t.labels or ""} for t in spec.outputs],
        **_ragged(spec),
        "default_model_filename": _file_name(spec),
        "parameters": {key: {"string_value": value} for key, value in spec.parameters.items()},
        "model_transaction_policy": {"decoupled": False},
    }
    if spec.steps:
        steps = [
            {
                "model_name": member.name,
                "model_version": -1 if step.version == LATEST else step.version,
                "input_map": step.inputs,
                "output_map": step.outputs,
            }
            for step, member in zip(spec.steps, model.members, strict=True)
        ]
        return config | {"ensemble_scheduling": {"step": steps}}
    count = spec.instance_count // (model.gpus or 1)
    config["instance_group"] = [{"name": model.name, "count": count}]
    if spec.batching and spec.batching.merge:
        config["dynamic_batching"] = _dynamic_batching(spec.batching, spec.queue)
    return config


def _file_name(spec: Spec) -> str:
    """From the version's folder, if the entry has one."""
    entry = (spec.source and spec.source.entry) or ""
    first, _, rest = entry.partition("/")
    return rest if first.isdecimal() else entry.rpartition("/")[2]


def _tensor(tensor: Tensor, batches: bool) -> Config:
    config: Config = {"name": tensor.name, "data_type": data_type(tensor.datatype)}
    if tensor.model_shape is not None:
        config["reshape"] = {"shape": dims(tensor.model_shape[batches:])}
    return config | {"dims": dims(tensor.shape[batches:])}


def _ragged(spec: Spec) -> Config:
    inputs = [
        {
            "kind": "BATCH" + re.sub("(?=[A-Z])", "_", each.kind).upper(),
            "target_name": [each.name],
            "data_type": f"TYPE_{each.datatype}",
            "source_input": [each.of],
        }
        for each in (spec.batching.derived_inputs if spec.batching else [])
    ]
    outputs = [
        {
            "kind": "BATCH_SCATTER_WITH_INPUT_SHAPE",
            "target_name": [t.name],
            "source_input": [t.split_like],
        }
        for t in spec.outputs
        if t.split_like
    ]
    return {"batch_input": inputs, "batch_output": outputs}


def _dynamic_batching(batching: Batching, queue: Queue) -> Config:
    def policy(timeout: str | None, action: str | None, most: int | None) -> Config:
        return {
            "timeout_action": "DELAY" if (action or queue.on_timeout) == "Demote" else "REJECT",
            "default_timeout_microseconds": round(
                quantities.seconds(timeout or queue.timeout) * 1e6
            ),
            "allow_timeout_override": True,
            "max_queue_size": most or queue.max_requests,
        }

    levels = queue.priority_levels if queue.priority_levels > 1 else 0
    return {
        "preferred_batch_size": batching.preferred_sizes,
        "max_queue_delay_microseconds": round(batching.delay_seconds * 1e6),
        "preserve_ordering": batching.preserve_order,
        "priority_levels": levels,
        "default_priority_level": queue.default_priority or levels,
        "default_queue_policy": policy(None, None, None),
        "priority_queue_policy": {
            str(each.priority): policy(each.timeout, each.on_timeout, each.max_requests)
            for each in queue.levels
        },
    }
