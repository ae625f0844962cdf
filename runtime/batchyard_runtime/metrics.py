"""Prometheus metrics, under Triton's names.

The text is written here because prometheus-client adds `_total` to every counter's name, and
Triton's counters, which dashboards and autoscalers ask for by name, have none.
"""

from collections.abc import Callable, Iterator
from operator import attrgetter

from batchyard_runtime.catalog import Catalog
from batchyard_runtime.model import Model

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

Samples = Callable[[Model], dict[str, float]]
"""A model's values in one family, by the labels that they have beyond the model's own."""


def _value(path: str, divisor: int = 1) -> Samples:
    read = attrgetter(path)
    return lambda model: {"": read(model) // divisor if divisor > 1 else read(model)}


def _failures(model: Model) -> dict[str, float]:
    return {f'reason="{reason}",': n for reason, n in model.statistics.failures.items()}


def _provider(model: Model) -> dict[str, float]:
    return {f'provider="{model.instances.provider}",': 1} if model.loaded else {}


_DURATIONS = {
    "request": ("total", "from arrival to answer"),
    "queue": ("queue", "waiting"),
    "compute_input": ("requests.input", "joining and padding"),
    "compute_infer": ("requests.infer", "running the model"),
    "compute_output": ("requests.output", "checking and splitting"),
}
_COUNTERS: dict[str, tuple[str, Samples]] = {
    "nv_inference_request_success": ("Requests answered", _value("statistics.requests.count")),
    "nv_inference_request_failure": ("Requests that failed", _failures),
    "nv_inference_count": ("Rows computed", _value("statistics.rows")),
    "nv_inference_exec_count": ("Runs of the model", _value("statistics.executions")),
    **{
        f"nv_inference_{stage}_duration_us": (
            f"Microseconds {meaning}, summed over requests",
            _value(f"statistics.{counter}", 1000),
        )
        for stage, (counter, meaning) in _DURATIONS.items()
    },
}
_GAUGES: dict[str, tuple[str, Samples]] = {
    "nv_inference_pending_request_count": ("Requests waiting to run", _value("queue.callers")),
    "nv_model_load_duration_secs": ("Seconds taken to load and warm up", _value("load_seconds")),
    "batchyard_model_info": ("What computes the model's answers", _provider),
}


def render(catalog: Catalog) -> bytes:
    return "".join([*_lines(catalog), *catalog.custom_metrics.lines()]).encode()


def _lines(catalog: Catalog) -> Iterator[str]:
    for kind, families in ("counter", _COUNTERS), ("gauge", _GAUGES):
        for name, (meaning, samples) in families.items():
            yield f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n"
            for model in catalog.models:
                # Admission allows nothing in a model's name that a label would need escaped.
                for labels, value in samples(model).items():
                    series = f'model="{model.name}",{labels}version="{model.version}"'
                    yield f"{name}{{{series}}} {value}\n"
