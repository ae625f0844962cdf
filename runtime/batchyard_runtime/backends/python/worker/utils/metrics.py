"""A model's own metrics. Their values live in the server, so that instances share them."""

from collections.abc import Iterable, Mapping

from batchyard_runtime.backends.python.worker.link import TritonModelException, server


class Metric:
    def __init__(self, kind: str, series: int) -> None:
        self._kind, self._series = kind, series

    def increment(self, value: float) -> None:
        self._needs("increment", MetricFamily.COUNTER, MetricFamily.GAUGE)
        if self._kind == MetricFamily.COUNTER and not value >= 0:
            raise TritonModelException(f"a counter cannot grow by {value}: use a gauge")
        server.send("measured", self._series, "increment", float(value))

    def set(self, value: float) -> None:
        self._needs("set", MetricFamily.GAUGE)
        server.send("measured", self._series, "set", float(value))

    def observe(self, value: float) -> None:
        self._needs("observe", MetricFamily.HISTOGRAM)
        server.send("measured", self._series, "observe", float(value))

    def value(self) -> float:
        self._needs("value", MetricFamily.COUNTER, MetricFamily.GAUGE)
        return float(server.ask("value", self._series))

    def _needs(self, method: str, *kinds: str) -> None:
        if self._kind not in kinds:
            raise TritonModelException(f"a {self._kind} has no {method}: use a {kinds[-1]}")


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = "counter", "gauge", "histogram"

    def __init__(self, name: str, description: str, kind: str) -> None:
        self._name, self._kind = str(name), str(kind)
        server.ask("family", self._name, str(description), self._kind)

    def Metric(
        self, labels: Mapping[str, object] | None = None, buckets: Iterable[float] | None = None
    ) -> "_Metric":
        texts = {str(name): str(value) for name, value in (labels or {}).items()}
        bounds = None if buckets is None else list(map(float, buckets))
        return Metric(self._kind, server.ask("series", self._name, texts, bounds))


_Metric = Metric
