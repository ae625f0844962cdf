"""A model's own metrics."""

import os
import signal

from prometheus_client.parser import text_string_to_metric_families

from tests.python.support import ask, each, refusal, write
from tests.support.servers import eventually

MEASURING = each(
    """
    self.rows.increment(len(x)); self.last.set(x[0]); self.sizes.observe(x[0])
    return reply(np.int64([self.rows.value(), os.getpid()]))
    """,
    r"""
    def initialize(self, args):
        family = pb.MetricFamily
        self.rows = family("my_rows_total", "Rows", family.COUNTER).Metric()
        self.last = family(name="my_last", description="a\nb", kind=family.GAUGE).Metric(labels={"by": args["model_name"] + '"}\n\\'})
        self.sizes = family("my_sizes", "Sizes", family.HISTOGRAM).Metric(labels={}, buckets=[1, 5])
    """,
)


def samples(served):
    families = text_string_to_metric_families(
        served.request("GET", "/metrics", port="metrics")[1].decode()
    )
    return {
        (s.name, *s.labels.values()): s.value
        for f in families
        for s in f.samples
        if s.name.startswith("my_")
    }


def test_metrics_are_shared_outlive_workers_and_go_with_their_model(serve_folders, tmp_path):
    served = serve_folders(write(tmp_path, MEASURING), write(tmp_path, MEASURING, "other"))
    rows, pid = ask(served, 1, 0)
    assert rows == 2
    (first,) = served.model.instances._instances
    os.kill(pid, signal.SIGKILL)
    eventually(first.ended.done)
    assert ask(served, 3, 0)[0] == 4
    assert ask(served, 9, 0, model="other")[0] == 6
    shared = {
        ("my_rows_total",): 6,
        ("my_last", 'other"}\n\\'): 9,
        ("my_sizes_bucket", "1"): 1,
        ("my_sizes_bucket", "5"): 2,
        ("my_sizes_bucket", "+Inf"): 3,
        ("my_sizes_sum",): 13,
        ("my_sizes_count",): 3,
    }
    assert samples(served) == shared | {("my_last", 'm"}\n\\'): 3}
    served.on_loop(served.model.close()).result()
    assert samples(served) == shared


def test_a_metric_that_would_spoil_the_page_is_refused(python):
    cases = {
        "F('a b', '', F.GAUGE)": "cannot be named",
        "F('nv_inference_count', '', F.COUNTER)": "cannot be named",
        "F('my_h', '', F.HISTOGRAM), F('my_h_sum', '', F.GAUGE)": "clashes with the histogram my_h",
        "F('my_g', '', F.GAUGE), F('my_g', '', F.COUNTER)": "clashes with the gauge my_g",
        "F('my_g', '', F.GAUGE).Metric({'a=': 'b'})": "cannot have a label named",
        "F('my_h', '', F.HISTOGRAM).Metric({}, [2, 1])": "rising order",
        "F('my_h', '', F.HISTOGRAM).Metric({})": "give buckets",
        "F('my_c', '', F.COUNTER).Metric().increment(-1)": "cannot grow by -1",
        "F('my_c', '', F.COUNTER).Metric().set(1)": "a counter has no set",
        "list(map(F('my_g', '', F.GAUGE).Metric, ({'n': n} for n in range(10_001))))": "fewer values",
    }
    served = python(each(f"eval({list(cases)}[x[0]], {{'F': pb.MetricFamily}})"))
    for index, words in enumerate(cases.values()):
        assert words in refusal(served, index)[1]
    assert samples(served)[("my_c_total",)] == 0
