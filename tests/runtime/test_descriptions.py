"""Health, metadata, config, statistics, the index and metrics, as Triton's clients read them."""

import numpy as np
import pytest
import tritonclient
from google.protobuf import json_format
from tritonclient.grpc import model_config_pb2

from tests.support import graphs, manifests
from tests.support.servers import Served, models_at

X = np.ones((3, 1), np.float32)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_health_and_metadata(serve, protocol):
    as_json = {"as_json": True} if protocol == "grpc" else {}
    served = serve(graphs.identity(["batch", "seq", 2]), modelName="My_model", version=3)
    with served.client(protocol) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("My_model", "3")
        assert not client.is_model_ready("My_model", "1")
        assert not client.is_model_ready("m")
        assert "statistics" in client.get_server_metadata(**as_json)["extensions"]
        metadata = client.get_model_metadata("My_model", **as_json)
        index = client.get_model_repository_index(**as_json)
    assert (metadata["versions"], metadata["platform"]) == (["3"], "onnxruntime_onnx")
    assert list(map(int, metadata["inputs"][0]["shape"])) == [-1, -1, 2]
    entries = index["models"] if as_json else index
    assert entries == [{"name": "My_model", "version": "3", "state": "READY"}]


def test_config_is_tritons_and_the_same_over_both(serve):
    served = serve(
        graphs.identity(["batch", "n"], "BYTES"), batching={"maxSize": 5, "maxDelay": "2ms"}
    )
    config = served.get("/v2/models/m/config")
    assert config["max_batch_size"] == 5
    assert config["dynamic_batching"]["preferred_batch_size"] == [5]
    assert config["dynamic_batching"]["max_queue_delay_microseconds"] == 2000
    assert (config["input"][0]["data_type"], config["input"][0]["dims"]) == ("TYPE_STRING", [-1])
    parsed = json_format.ParseDict(config, model_config_pb2.ModelConfig())
    assert served.client("grpc").get_model_config("m").config == parsed


def test_a_model_without_batching_has_max_batch_size_0(serve):
    config = serve(graphs.identity([-1, 4])).get("/v2/models/m/config")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (0, [-1, 4])
    assert "dynamic_batching" not in config


def test_statistics_and_metrics_count_requests_rows_and_runs(serve):
    served = serve(graphs.times(2))
    assert served.statistics()["execution_count"] == 0, "warm-up is not traffic"
    served.infer(X, "http")
    served.infer(X, "grpc")
    served.send([1, 2])
    counted = served.statistics()
    times = counted["inference_stats"]
    assert (counted["inference_count"], counted["execution_count"]) == (6, 2)
    assert (times["success"]["count"], times["queue"]["count"], times["fail"]["count"]) == (2, 2, 1)
    assert times["success"]["ns"] > times["queue"]["ns"] + times["compute_infer"]["ns"] > 0
    assert [
        (each["batch_size"], each["compute_infer"]["count"]) for each in counted["batch_stats"]
    ] == [(3, 2)]
    assert served.client("grpc").get_inference_statistics().model_stats[0].inference_count == 6
    assert served.get("/v2/models/stats") == {"model_stats": [counted]}
    assert served.metric("nv_inference_request_success", model="m", version="1") == 2
    assert served.metric("nv_inference_request_failure", reason="OTHER") == 1
    assert (served.metric("nv_inference_count"), served.metric("nv_inference_exec_count")) == (6, 2)
    assert served.metric("nv_inference_request_duration_us") == times["success"]["ns"] // 1000


def test_the_highest_version_answers_unless_one_is_named(tmp_path):
    paths = [
        manifests.write(tmp_path / f"v{n}", graphs.times(n), f"v{n}", modelName="m", version=n)
        for n in (10, 2)
    ]
    served = Served(models_at(*paths))
    try:
        assert served.get("/v2/models/m")["versions"] == ["2", "10"]
        for protocol in "http", "grpc":
            assert served.infer(X, protocol)[0] == 10
            assert served.infer(X, protocol, model_version="2")[0] == 2
    finally:
        served.stop()


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_best_classes_with_their_labels(serve, tmp_path, protocol):
    (tmp_path / "model0").mkdir()
    (tmp_path / "model0/labels.txt").write_bytes("\ufeffcat\r\ndög\r\n\r\n".encode())
    served = serve(graphs.identity(), outputs=[manifests.tensor("y", labels="labels.txt")])
    wanted = getattr(tritonclient, protocol).InferRequestedOutput("y", class_count=2)
    best = served.infer(np.float32([[0.5, 2, 0, 0], [0, 0, 1, 3]]), protocol, outputs=[wanted])
    assert best.tolist() == [
        ["2.000000:1:dög".encode(), b"0.500000:0:cat"],
        [b"3.000000:3", b"1.000000:2"],
    ]
