"""What a valid config may ask for that is not done: refused by name, or skipped with a notice."""

from collections.abc import Iterator

from batchyard_api.problems import FieldPath, Problem, listing, show
from batchyard_api.resource import ENSEMBLE, ONNX, PYTHON
from batchyard_runtime.findings import Unsupported
from batchyard_runtime.triton import backends, placement, tensors
from batchyard_runtime.triton.pbtxt import Config

_ACCELERATORS = {
    "gpu_execution_accelerator": ("cuda", "tensorrt"),
    "cpu_execution_accelerator": ("openvino",),
}


def refusal(path: FieldPath, what: str, fix: str) -> Unsupported:
    return Unsupported(path, f"{what}, which batchyard does not serve", "a model without it", fix)


def notice(path: FieldPath, what: str, outcome: str = "skipped") -> Problem:
    found = f"{what} ({outcome})"
    return Problem(path, found, "the same answers", "none is needed", warning=True)


def check(config: Config) -> Iterator[Problem]:
    format_ = backends.format_of(config)
    if not format_:
        path = ("platform",) if config.platform else ("backend",)
        found = f"the backend {show(config.backend)}, which batchyard does not serve"
        fix = "export the model to ONNX, or run it from a model.py"
        yield Unsupported(path, found, "onnxruntime, python or an ensemble", fix)
    yield from _features(config)
    if format_:
        yield from _groups(config)
        yield from _hints(config, format_)
        yield from _optimization(config, format_)


def _features(config: Config) -> Iterator[Problem]:
    sequences, batching = config.HasField("sequence_batching"), config.dynamic_batching
    unbatched = not config.max_batch_size
    features: list[tuple[object, FieldPath, str, str]] = [
        (sequences, ("sequence_batching",), "sequence batching", "pass the state as tensors"),
        (
            config.model_transaction_policy.decoupled,
            ("model_transaction_policy", "decoupled"),
            "a decoupled model",
            "return one response for each request, and remove decoupled",
        ),
        (config.response_cache.enable, ("response_cache",), "the response cache", "remove it"),
        (
            config.runtime not in ("", f"libtriton_{config.backend}.so"),
            ("runtime",),
            "a backend library of the model's own",
            "remove it",
        ),
        (
            config.cc_model_filenames,
            ("cc_model_filenames",),
            "a file for each compute capability",
            "name one in default_model_filename",
        ),
        (
            config.model_operations.op_library_filename,
            ("model_operations",),
            "a library of custom operators",
            "export the model with standard ones",
        ),
        (
            config.model_repository_agents.agents,
            ("model_repository_agents",),
            "a repository agent",
            "do its work before the server starts",
        ),
        (
            config.backend == PYTHON and "EXECUTION_ENV_PATH" in config.parameters,
            ("parameters", "EXECUTION_ENV_PATH"),
            "a packed Python environment",
            "install its packages in site-packages/ beside model.py, and remove the parameter",
        ),
        (
            unbatched and (config.batch_input or config.batch_output),
            ("batch_input" if config.batch_input else "batch_output",),
            "a ragged batch with max_batch_size 0",
            "raise max_batch_size",
        ),
        (
            unbatched and batching.preserve_ordering and placement.instances(config) > 1,
            ("dynamic_batching", "preserve_ordering"),
            "ordering over several instances with max_batch_size 0",
            "remove it, or use one instance",
        ),
    ]
    yield from (refusal(path, what, fix) for used, path, what, fix in features if used)
    for index, step in enumerate(config.ensemble_scheduling.step):
        if step.model_namespace:
            path = ("ensemble_scheduling", "step", index, "model_namespace")
            yield refusal(path, "a model namespace", "remove it")


def _groups(config: Config) -> Iterator[Problem]:
    for index, group in enumerate(config.instance_group):
        path = ("instance_group", index)
        if group.passive:
            yield refusal((*path, "passive"), "a passive instance", "remove the group")
        if group.secondary_devices:
            yield refusal((*path, "secondary_devices"), "a secondary device", "remove it")
        if group.HasField("rate_limiter"):
            yield notice((*path, "rate_limiter"), "a setting for the rate limiter")
        if group.host_policy:
            yield notice((*path, "host_policy"), "a host policy")
    kinds, gpus = placement.kinds(config), placement.listed_gpus(config)
    if "KIND_CPU" in kinds and len(kinds) > 1:
        outcome = "served with all instances on the same kind of device"
        yield notice(("instance_group",), "a mix of CPU and GPU groups", outcome)
    if gpus != list(range(len(gpus))):
        outcome = "served by the first that CUDA_VISIBLE_DEVICES leaves"
        yield notice(("instance_group",), f"a choice of the GPUs {gpus}", outcome)


def _hints(config: Config, format_: str) -> Iterator[Problem]:
    if config.metric_tags:
        yield notice(("metric_tags",), "a set of extra labels for metrics")
    if config.model_metrics.metric_control:
        yield notice(("model_metrics",), "a choice of histogram buckets")
    used = placement.ONNX_PARAMETERS if format_ == ONNX else ()
    if format_ != PYTHON and (unused := sorted(set(config.parameters).difference(used))):
        yield notice(("parameters",), f"tuning or data for callers ({listing(unused)})", "not read")
    for side in "input", "output":
        places = tensors.distinct(declared := getattr(config, side))
        for index, tensor in enumerate(declared):
            if places[tensor.name] != index:
                yield notice((side, index), f"a second {side} named {show(tensor.name)}")
    if format_ == ENSEMBLE and any(tensor.allow_ragged_batch for tensor in config.input):
        yield notice(("input",), "allow_ragged_batch in an ensemble", "left to the members")


def _optimization(config: Config, format_: str) -> Iterator[Problem]:
    for field, _ in config.optimization.ListFields():
        if format_ != ONNX or field.name != "execution_accelerators":
            yield notice(("optimization", field.name), "a tuning hint")
    for kind, known in _ACCELERATORS.items() if format_ == ONNX else ():
        for index, each in enumerate(getattr(config.optimization.execution_accelerators, kind)):
            path = ("optimization", "execution_accelerators", kind, index)
            precision = each.parameters.get("precision_mode", "FP32")
            # Triton reads the GPU's list only for instances that are on one.
            may_be_idle = kind.startswith("gpu") and "KIND_GPU" not in placement.kinds(config)
            if may_be_idle and (each.name not in known or not placement.is_auto(config)):
                yield notice(path, f"the GPU accelerator {show(each.name)}")
            elif each.name not in known:
                yield Problem(path, show(each.name), " or ".join(known), "remove it")
            elif precision.upper() not in ("FP32", "FP16", "BF16"):
                what = f"the accelerator {each.name} at the precision {show(precision)}"
                yield refusal(path, what, "remove it, and convert the model file to that precision")
            elif each.name != "cuda":
                outcome = "skipped: the model computes at its file's own precision"
                yield notice(path, f"the accelerator {each.name}", outcome)
