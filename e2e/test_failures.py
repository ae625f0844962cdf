"""Whatever keeps a model from serving is in its status."""

import time

import pytest

from e2e.kube import eventually
from e2e.models import adder, config_map, manifest, v1

WIDER = [{"name": "x", "datatype": "FP32", "shape": ["batch", 3]}]
FROM_KEY = {"name": "A", "valueFrom": {"configMapKeyRef": {"name": "add-1", "key": "absent"}}}

# The manifest's differences, the reason, the condition that is true, and words of the message.
FAILURES = {
    "contradicted": ({"inputs": WIDER}, "LoadFailed", "Stalled", "spec.inputs[0].shape"),
    "no-file": ({"uri": "configmap://add-1/other.onnx"}, "LoadFailed", "Stalled", "other.onnx"),
    "no-memory": (
        {"resources": {"limits": {"memory": "24Mi"}}},
        "OutOfMemory",
        "Stalled",
        "spec.resources.limits.memory",
    ),
    # Not a name that can be parsed, so that no registry is asked for it.
    "no-image": ({"pod": {"image": "No/Such//Image"}}, "ImagePullFailed", "Stalled", "No/Such"),
    "no-account": ({"pod": {"serviceAccountName": "absent"}}, "PodsRefused", "Stalled", "absent"),
    "no-node": ({"pod": {"nodeSelector": {"a": "b"}}}, "Unschedulable", "Reconciling", "selector"),
    "no-gpu": ({"gpu": {"count": 64}}, "WaitingForGPU", "Reconciling", "Insufficient nvidia.com"),
    "no-claim": ({"uri": "pvc://absent/m.onnx"}, "SourceMissing", "Reconciling", "Claim absent"),
    "no-config-map": ({"uri": "configmap://late"}, "SourceMissing", "Reconciling", "Map late"),
    "no-key": ({"pod": {"env": [FROM_KEY]}}, "ConfigMissing", "Reconciling", "key absent"),
    "no-secret": (
        {"source": {"uri": "https://127.0.0.1/model.onnx", "secretName": "absent"}},
        "ConfigMissing",
        "Reconciling",
        'secret "absent" not found',
    ),
}


@pytest.fixture(scope="module")
def failing(shared):
    shared.apply(*(manifest(name, **case[0]) for name, case in FAILURES.items()))
    return shared


@pytest.mark.parametrize("name", FAILURES)
def test_status_names_the_cause(failing, name):
    _, reason, condition, words = FAILURES[name]
    assert words in failing.wait_reason(name, reason)
    status = failing.get("im", name)["status"]
    states = {each["type"]: each["status"] for each in status["conditions"]}
    assert states == {"Ready": "False", condition: "True"}
    assert "servingRevision" not in status
    eventually(lambda: reason in failing.events(name))


def test_status_holds_still_while_the_container_restarts(failing):
    failing.apply(manifest("steady", inputs=WIDER))
    failing.wait_reason("steady", "LoadFailed")
    version = failing.get("im", "steady")["metadata"]["resourceVersion"]
    eventually(lambda: max(failing.pod_runs("steady").values()) >= 2)
    time.sleep(3)
    assert failing.get("im", "steady")["metadata"]["resourceVersion"] == version


def test_a_model_starts_when_its_config_map_arrives(failing):
    failing.wait_reason("no-config-map", "SourceMissing")
    failing.apply(config_map("late", adder(1)))
    failing.wait_ready("no-config-map")


def test_a_refused_write_is_reported_and_tried_again(kubectl):
    kubectl.apply(v1("ResourceQuota", "few", spec={"hard": {"services": 0}}))
    eventually(lambda: kubectl.get("resourcequota", "few")["status"].get("used"))
    kubectl.apply(manifest("adder", replicas=0))
    assert "exceeded quota: few" in kubectl.wait_reason("adder", "WriteRefused")
    kubectl("delete", "resourcequota", "few")
    kubectl.wait_ready("adder")
