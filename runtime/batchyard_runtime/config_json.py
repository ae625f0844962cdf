"""A ModelConfig as Triton shows it to callers and to Python code: with its defaults, as JSON."""

from copy import deepcopy
from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelInstanceGroup

_FILES = {"onnxruntime": "model.onnx", "python": "model.py"}


def shown(config: Any, name: str, gpus: int) -> dict[str, Any]:
    """`gpus` is how many the model runs on."""
    config = deepcopy(config)
    config.name = name
    if config.backend == "onnxruntime":
        config.platform = "onnxruntime_onnx"
    config.default_model_filename = config.default_model_filename or _FILES.get(config.backend, "")
    if not config.HasField("version_policy"):
        config.version_policy.latest.num_versions = 1
    if config.HasField("dynamic_batching") and config.max_batch_size:
        preferred = config.dynamic_batching.preferred_batch_size
        preferred.extend([] if preferred else [config.max_batch_size])
    if config.HasField("ensemble_scheduling"):
        config.model_transaction_policy.SetInParent()
        return _as_data(config)
    for field in "input_pinned_memory", "output_pinned_memory":
        if not config.optimization.HasField(field):
            getattr(config.optimization, field).enable = True
    if not config.instance_group:
        config.instance_group.add(name=name)
    for index, group in enumerate(config.instance_group):
        group.name, group.count = group.name or f"{name}_{index}", max(group.count, 1)
        if group.kind != ModelInstanceGroup.KIND_MODEL:
            group.kind = ModelInstanceGroup.KIND_GPU if gpus else ModelInstanceGroup.KIND_CPU
            group.gpus[:] = list(group.gpus or range(gpus)) if gpus else []
    return _as_data(config)


def is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _as_data(config: Any) -> dict[str, Any]:
    """Every plain field, with numbers as numbers."""

    def value(of: Any, item: Any) -> Any:
        if of.enum_type and item in of.enum_type.values_by_number:
            return of.enum_type.values_by_number[item].name
        return _as_data(item) if of.message_type else item

    data: dict[str, Any] = {}
    for each in config.DESCRIPTOR.fields:
        held = getattr(config, each.name)
        if is_map(each):
            inner = each.message_type.fields_by_name["value"]
            data[each.name] = {str(key): value(inner, held[key]) for key in sorted(held)}
        elif each.is_repeated:
            data[each.name] = [value(each, item) for item in held]
        elif not each.has_presence or config.HasField(each.name):
            data[each.name] = value(each, held)
    return data
