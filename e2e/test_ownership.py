"""The model's objects stay as they should be, and nobody else's are touched."""

import json
import time

import pytest

from e2e.kube import eventually
from e2e.models import adder, ask, config_map, manifest, v1

CONTAINER = "/spec/template/spec/containers/0"
# The object (with the revision's suffix, or without), and a JSON patch to it.
EDITS = {
    "changed image": ("deployment/idle-{}", "replace", f"{CONTAINER}/image", "other:1"),
    "added variable": ("deployment/idle-{}", "add", f"{CONTAINER}/env/-", {"name": "EXTRA"}),
    "added field": ("deployment/idle-{}", "add", "/spec/template/spec/hostname", "other"),
    "removed probe": ("deployment/idle-{}", "remove", f"{CONTAINER}/readinessProbe", None),
    "paused": ("deployment/idle-{}", "add", "/spec/paused", True),
    "removed labels": ("deployment/idle-{}", "remove", "/metadata/labels", None),
    "changed selector": ("service/idle", "replace", "/spec/selector", {"app": "other"}),
    "changed type": ("service/idle", "replace", "/spec/type", "NodePort"),
    "added port": ("service/idle-{}", "add", "/spec/ports/-", {"name": "extra", "port": 9}),
    "unlabelled config": ("configmap/idle-{}", "remove", "/metadata/labels", None),
    "unlabelled record": ("controllerrevision/idle-{}", "remove", "/metadata/labels", None),
}
DELETED = [
    "service/idle",
    "service/idle-{}",
    "deployment/idle-{}",
    "configmap/idle-{}",
    "configmap/idle-{}-source-0",
    "controllerrevision/idle-{}",
]


@pytest.fixture(scope="module")
def revision(shared) -> str:
    """Of a model without pods, in spellings that the API server changes or drops."""
    pod = {
        "labels": {"empty": ""},
        "env": [
            {"name": "EMPTY", "value": ""},
            {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        ],
        "tolerations": [{"key": "a", "value": ""}, {"operator": "Exists"}],
        "imagePullSecrets": [{"name": "twice"}, {"name": "twice"}],
    }
    resources = {"requests": {"cpu": "0.0001", "memory": "1024Mi"}, "limits": {"cpu": 0.5}}
    shared.apply(manifest("idle", replicas=0, pod=pod, resources=resources, gpu={"count": 1}))
    return shared.wait_ready("idle")["targetRevision"]


def essence(kubectl, name: str) -> dict:
    item = kubectl.get(name)
    spec = {key: value for key, value in item.get("spec", {}).items() if "clusterIP" not in key}
    content = {key: item.get(key) for key in ("data", "binaryData")}
    if item["kind"] == "ControllerRevision":
        # Its template is taken back from the Deployment, where the API server has added defaults.
        del content["data"]["template"]
    return {"labels": item["metadata"].get("labels"), "spec": spec, **content}


def test_nothing_is_repaired_that_did_not_drift(shared, revision):
    shared("rollout", "restart", f"deployment/idle-{revision}")
    shared("annotate", "service/idle", "example.com/note=mine")
    time.sleep(2)
    assert "Repaired" not in shared.events("idle")
    assert "restartedAt" in shared("get", f"deployment/idle-{revision}", "-o", "yaml")


@pytest.mark.parametrize(("name", "op", "path", "value"), EDITS.values(), ids=EDITS)
def test_an_edit_is_undone(shared, revision, name, op, path, value):
    name = name.format(revision)
    before, repairs = essence(shared, name), shared.events("idle").count("Repaired")
    shared.patch(name, [{"op": op, "path": path, "value": value}])
    eventually(lambda: essence(shared, name) == before, 20)
    eventually(lambda: shared.events("idle").count("Repaired") == repairs + 1, 20)


def test_scaling_the_deployment_is_undone(shared, revision):
    shared("scale", f"deployment/idle-{revision}", "--replicas=3")
    eventually(lambda: shared.get(f"deployment/idle-{revision}")["spec"]["replicas"] == 0, 20)


@pytest.mark.parametrize("name", DELETED)
def test_a_deleted_object_comes_back(shared, revision, name):
    name = name.format(revision)
    before = essence(shared, name)
    before["spec"].get("template", {}).get("metadata", {}).pop("annotations", None)
    shared("delete", name)
    eventually(lambda: essence(shared, name) == before, 20)


def test_a_namesake_is_left_alone_until_it_goes_and_deletion_cleans_up(kubectl):
    kubectl.apply(v1("Service", "adder", spec={"ports": [{"port": 80}]}))
    theirs = kubectl.get("service", "adder")
    kubectl.apply(manifest("adder"))
    assert "Service adder" in kubectl.wait_reason("adder", "NameTaken")
    assert kubectl.get("service", "adder") == theirs
    assert not kubectl.children("adder")

    kubectl("delete", "service", "adder")
    kubectl.wait_ready("adder")
    assert ask(kubectl.address("adder"), "adder") == 1

    assert "finalizers" not in kubectl.get("im", "adder")["metadata"]
    kubectl("delete", "im", "adder")
    eventually(lambda: not kubectl.children("adder"))
    assert kubectl.get("configmap", "add-1")


def test_foreground_deletion_is_not_fought(kubectl):
    kubectl.apply(manifest("adder", replicas=0))
    kubectl.wait_ready("adder")
    kubectl("delete", "im", "adder", "--cascade=foreground", "--timeout=60s")
    assert not kubectl.children("adder")


def test_a_model_with_any_characters_serves_and_is_adopted_after_being_orphaned(kubectl):
    text = "a \U0001f680 \x7f \x85 \x9f \u2028 \u2029 \ufeff \uffff <&> b"
    pod = {"annotations": {"Example.com/Note": text}, "env": [{"name": "NOTE", "value": text}]}
    model = manifest("adder", "configmap://noted", pod=pod)
    source = config_map("noted", adder(1)) | {"data": {"note.txt": text}}
    for each in (source, model):
        kubectl("create", "-f", "-", stdin=json.dumps(each))
    revision = kubectl.wait_ready("adder")["servingRevision"]
    assert kubectl.get(f"configmap/adder-{revision}-source-0")["data"] == source["data"]
    assert kubectl.pods("adder")[0]["metadata"]["annotations"]["Example.com/Note"] == text

    pods = kubectl.pod_runs("adder")
    kubectl("delete", "im", "adder", "--cascade=orphan")
    kubectl("create", "-f", "-", stdin=json.dumps(model))
    kubectl.wait_ready("adder")
    assert kubectl.pod_runs("adder") == pods
    assert "Repaired" not in kubectl.events("adder")
    kubectl("delete", "im", "adder")
    eventually(lambda: all(name.startswith("pod/") for name in kubectl.children("adder")))
