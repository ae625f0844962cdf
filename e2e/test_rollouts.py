"""Changes to a model while it has callers."""

from e2e.kube import eventually
from e2e.models import CLIENTS, adder, ask, config_map, load, manifest, v1


def test_a_spec_change_under_load_fails_no_request(kubectl):
    """The old pods get SIGTERM with callers connected, and drain within the grace period."""
    kubectl.apply(manifest("adder", replicas=2))
    old = kubectl.wait_ready("adder")["servingRevision"]
    with load(kubectl.address("adder"), "adder") as answers:
        eventually(lambda: all(answers[protocol, 1] > 20 for protocol in CLIENTS))
        kubectl.apply(manifest("adder", "configmap://add-2", replicas=2))
        status = kubectl.wait_ready("adder")
        # Ready is about the new spec: from here on, no answer comes from the old one.
        then = answers.copy()
        assert status["servingRevision"] == status["targetRevision"] != old
        assert status["readyReplicas"] == 2
        eventually(lambda: not any(old in name for name in kubectl.children("adder")))
        eventually(lambda: all(answers[each, 2] > then[each, 2] + 20 for each in CLIENTS))
    assert {amount for _, amount in answers} == {1, 2}
    assert {amount for _, amount in answers - then} == {2}
    assert {"Switched", "RevisionRemoved"} <= set(kubectl.events("adder"))


def test_a_corrupt_revision_never_serves_and_reverting_recovers(kubectl):
    """The change is made by editing the ConfigMap that the model is made from."""
    kubectl.apply(manifest("adder"))
    good = kubectl.wait_ready("adder")["servingRevision"]
    pods = kubectl.pod_runs("adder")
    with load(kubectl.address("adder"), "adder") as answers:
        kubectl.apply(config_map("add-1", b"not a model"))
        message = kubectl.wait_reason("adder", "LoadFailed")
        assert "model.onnx" in message
        assert f"Revision {good} keeps serving" in message

        kubectl("delete", "configmap", "add-1")
        assert f"Revision {good} keeps serving" in kubectl.wait_reason("adder", "SourceMissing")

        kubectl.apply(config_map("add-1", adder(1)))
        assert kubectl.wait_ready("adder")["servingRevision"] == good
        eventually(lambda: kubectl.pod_runs("adder") == pods)
    assert set(answers) == {("http", 1), ("grpc", 1)}


def test_a_rollout_that_waits_for_a_gpu_says_so_and_goes_on_when_it_gets_one(kubectl, gpus):
    def allow(count: int) -> None:
        kubectl.apply(
            v1("ResourceQuota", "gpus", spec={"hard": {"requests.nvidia.com/gpu": count}})
        )

    allow(1)
    kubectl.apply(manifest("adder", gpu={"count": 1}))
    old = kubectl.wait_ready("adder")["servingRevision"]
    kubectl.apply(manifest("adder", "configmap://add-2", gpu={"count": 1}))
    message = kubectl.wait_reason("adder", "WaitingForGPU")
    assert "exceeded quota: gpus" in message
    assert f"Revision {old} keeps serving" in message
    assert ask(kubectl.address("adder"), "adder") == 1

    allow(2)
    eventually(lambda: ask(kubectl.address("adder"), "adder") == 2)
