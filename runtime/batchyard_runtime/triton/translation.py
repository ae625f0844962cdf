"""From a valid, complete config to the spec of an InferenceModel, as a manifest would hold it."""

from dataclasses import dataclass
from typing import Any

from batchyard_api.batching import Queue
from batchyard_api.resource import ENSEMBLE, ONNX, PYTHON
from batchyard_api.shapes import ANY, BATCH, Axis
from batchyard_api.signature import Signature
from batchyard_api.steps import LATEST
from batchyard_runtime.triton import backends, pbtxt, placement, scheduler_rules, tensors
from batchyard_runtime.triton.pbtxt import Config

Fields = dict[str, Any]

_LONGEST_WAIT_US = 24 * 3600 * 10**6
_MOST_WAITING = 2**20
_MOST_LEVELS = 256
_NO_SIGNATURE = Signature({}, {})


@dataclass(frozen=True)
class Files:
    uri: str
    """The model's folder."""
    entry: str | None = None
    signature: Signature = _NO_SIGNATURE


def spec(
    config: Config,
    version: int,
    files: Files,
    *,
    auto_takes_gpu: bool = False,
    keeps_rows: bool = False,
) -> Fields:
    """Steps name their members as Triton does. Only an ensemble's members tell if it `keeps_rows`.

    A backend that is not served stands in as Python, so that the edges to it can be checked.
    """
    format_ = backends.format_of(config) or PYTHON
    merges = config.HasField("dynamic_batching")
    if format_ == ENSEMBLE:
        merges = keeps_rows and not config.ensemble_scheduling.max_inflight_requests
    # Triton never counts the rows that Python code returns for a request that ran alone.
    rows: Axis = BATCH if merges or keeps_rows or format_ == ONNX else ANY
    made: Fields = {
        "format": format_,
        "version": version if version != 1 else None,
        "source": {"uri": files.uri, "entry": files.entry},
        "inputs": [_input(config, each, files) for each in _distinct(config.input)],
        "outputs": [_output(config, each, files, rows) for each in _distinct(config.output)],
        "batching": _batching(config, merges) if config.max_batch_size else None,
        "queue": _queue(config.dynamic_batching),
    }
    if format_ == ENSEMBLE:
        made["instances"] = config.ensemble_scheduling.max_inflight_requests or None
        made["steps"] = [_step(step) for step in config.ensemble_scheduling.step]
        if not any(each.get("labels") for each in made["outputs"]):
            del made["source"]
    elif backends.format_of(config):
        made |= placement.fields(config, auto_takes_gpu=auto_takes_gpu)
        made["warmUp"] = [_warm_up(config, each) for each in warm_ups(config).values()]
        if format_ == PYTHON:
            made["parameters"] = _parameters(config)
            made["python"] = None if merges and config.max_batch_size else {"looseShapes": True}
    return _pruned(made)


def _parameters(config: Config) -> dict[str, str]:
    return {key: config.parameters[key].string_value for key in sorted(config.parameters)}


def warm_ups(config: Config) -> dict[int, Config]:
    """The samples that run, by their place in the config."""
    return {index: each for index, each in enumerate(config.model_warmup) if each.batch_size}


def _distinct(declared: list[Config]) -> list[Config]:
    return [declared[index] for index in tensors.distinct(declared).values()]


def _tensor(config: Config, tensor: Config, rows: Axis, in_file: Any) -> Fields:
    first = [rows] if config.max_batch_size else []
    shape, inner = [*first, *tensor.dims], [*first, *tensors.inner_dims(tensor)]
    # A config cannot declare a scalar, so it declares one value.
    if in_file and in_file.shape == [] and set(inner) <= {1}:
        inner = []
    made = {"name": tensor.name, "datatype": tensors.datatype(tensor), "shape": shape}
    return made | ({"modelShape": inner} if inner != shape else {})


def _input(config: Config, tensor: Config, files: Files) -> Fields:
    ragged = tensor.allow_ragged_batch and config.max_batch_size and config.platform != ENSEMBLE
    return _tensor(config, tensor, BATCH, files.signature.inputs.get(tensor.name)) | {
        "optional": tensor.optional or None,
        "ragged": bool(ragged) or None,
        "imageLayout": pbtxt.word(tensor, "format")[len("FORMAT_") :] if tensor.format else None,
    }


def _output(config: Config, tensor: Config, files: Files, rows: Axis) -> Fields:
    like = (each.source_input[0] for each in config.batch_output if tensor.name in each.target_name)
    scores = tensors.datatype(tensor) not in ("BYTES", "BOOL")
    return _tensor(config, tensor, rows, files.signature.outputs.get(tensor.name)) | {
        "labels": tensor.label_filename if tensor.label_filename and scores else None,
        "splitLike": next(like, None),
    }


def _batching(config: Config, merges: bool) -> Fields:
    given = config.dynamic_batching
    return {
        "maxSize": config.max_batch_size,
        "merge": None if merges else False,
        "maxDelay": _duration(given.max_queue_delay_microseconds),
        "preferredSizes": sorted(set(given.preferred_batch_size)),
        "preserveOrder": given.preserve_ordering or None,
        "derivedInputs": [
            {
                "name": name,
                "datatype": tensors.datatype(each),
                "kind": pbtxt.word(each, "kind").removeprefix("BATCH_").title().replace("_", ""),
                "of": each.source_input[0],
            }
            for each in config.batch_input
            for name in each.target_name
        ],
    }


def _queue(given: Config) -> Fields:
    usual, count = given.default_queue_policy, given.priority_levels
    if count == 1:
        usual = given.priority_queue_policy.get(1, usual)
    queue = _policy(usual)
    # A request must be able to wait out the delay, as it can in Triton.
    if not queue["timeout"] and given.max_queue_delay_microseconds >= 30 * 10**6:
        queue["timeout"] = _duration(_LONGEST_WAIT_US)
    if count <= 1:
        return queue
    # Triton's limit is for each level, and a level's own policy replaces the usual one whole.
    levels = {}
    if count <= _MOST_LEVELS and (most := queue.pop("maxRequests")):
        levels = {level: {"maxRequests": most} for level in range(1, count + 1)}
    for level, policy in given.priority_queue_policy.items():
        levels[level] = own = _policy(policy)
        for key, field in ("timeout", "timeout"), ("onTimeout", "on_timeout"):
            own[key] = own[key] or (queue[key] and getattr(Queue(), field))
    if (total := sum(each["maxRequests"] or 0 for each in levels.values())) > Queue().max_requests:
        queue["maxRequests"] = min(total, _MOST_WAITING)
    return queue | {
        "priorityLevels": count,
        "defaultPriority": given.default_priority_level,
        "levels": [{"priority": level, **levels[level]} for level in sorted(levels)],
    }


def _policy(policy: Config) -> Fields:
    return {
        "maxRequests": min(policy.max_queue_size, _MOST_WAITING) or None,
        "timeout": _duration(policy.default_timeout_microseconds),
        "onTimeout": "Demote" if scheduler_rules.demotes(policy) else None,
    }


def _duration(microseconds: int) -> str | None:
    microseconds = min(microseconds, _LONGEST_WAIT_US)
    units = (("h", 3600 * 10**6), ("s", 10**6), ("ms", 1000), ("us", 1))
    unit, size = next(each for each in units if not microseconds % each[1])
    return f"{microseconds // size}{unit}" if microseconds else None


def _warm_up(config: Config, sample: Config) -> Fields:
    first = [1] if config.max_batch_size else []
    requests = min(sample.batch_size, config.max_batch_size or 1)
    return {
        "inputs": [
            {
                "name": name,
                "shape": [*first, *given.dims],
                "random": given.random_data or None,
                "file": f"warmup/{given.input_data_file}" if given.input_data_file else None,
            }
            for name, given in sorted(sample.inputs.items())
        ],
        "requests": requests if requests > 1 else None,
        "count": sample.count if sample.count > 1 else None,
    }


def _step(step: Config) -> Fields:
    return {
        "model": step.model_name,
        "version": {-1: LATEST, 1: None}.get(step.model_version, step.model_version),
        "inputs": dict(sorted(step.input_map.items())),
        "outputs": dict(sorted(step.output_map.items())),
    }


def _pruned(fields: Fields) -> Fields:
    """Without what is unset or empty, apart from where that says something."""
    kept = {}
    for key, value in fields.items():
        if isinstance(value, dict) and key not in ("inputs", "outputs"):
            value = _pruned(value)
        elif isinstance(value, list):
            value = [_pruned(item) if isinstance(item, dict) else item for item in value]
        if value not in (None, [], {}) or key in ("modelShape", "inputs", "outputs"):
            kept[key] = value
    return kept
