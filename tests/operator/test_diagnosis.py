"""Pods' states, in the words of the kubelet and the scheduler, become reasons."""

from pathlib import Path

import pytest

from batchyard_operator.objects import DEPLOYMENT, MODEL
from batchyard_operator.reasons import Reason
from tests.operator.fakes import READY_POD

WORDS = 'spec.inputs[0].name\n  found:    "x"\n  fix:      did you mean "pixels"?'
FAILED = {"terminated": {"exitCode": 1, "reason": "Error", "message": WORDS + "\n"}}
RUNNING = {"running": {"startedAt": "2030-01-01T00:00:10Z"}}


def container(state: dict, last: dict | None = None, **fields) -> dict:
    return {"containerStatuses": [{"name": "model", "state": state, "lastState": last, **fields}]}


def waiting(reason: str, message: str = "", last: dict | None = None) -> dict:
    return container({"waiting": {"reason": reason, "message": message}}, last)


def unschedulable(message: str) -> dict:
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    return {"conditions": [condition | {"message": f"0/3 nodes are available: {message}"}]}


def loaded_but_unready(since: str) -> dict:
    ready = {"type": "Ready", "status": "False", "lastTransitionTime": since}
    return container(RUNNING, FAILED, started=True) | {"conditions": [ready]}


PODS = {
    "loading": (container(RUNNING), "Starting", "0 of 1 pod ready"),
    "loaded after a failure": (loaded_but_unready("2030-01-01T00:00:00Z"), "Starting", "0 of 1"),
    "stuck after loading": (loaded_but_unready("2030-01-01T00:05:00Z"), "Unresponsive", "probe"),
    "killed for memory": (
        waiting("CrashLoopBackOff", last={"terminated": {"exitCode": 137, "reason": "OOMKilled"}}),
        "OutOfMemory",
        "limits.memory",
    ),
    "crashed": (container({"terminated": {"exitCode": 139}}), "Crashed", "code 139. See"),
    "no such command": (
        container({"terminated": {"exitCode": 128, "message": '"batchyard": not found'}}),
        "Crashed",
        '"batchyard": not found',
    ),
    "no secret": (
        waiting("CreateContainerConfigError", 'secret "hub" not found'),
        "ConfigMissing",
        'secret "hub" not found',
    ),
    "root image": (
        waiting("CreateContainerConfigError", "container has runAsNonRoot and image will run"),
        "PodsRefused",
        "runAsNonRoot",
    ),
    "no gpu": (
        unschedulable("3 Insufficient nvidia.com/gpu. preemption: 0/3 nodes are available."),
        "WaitingForGPU",
        "3 Insufficient nvidia.com/gpu. Free one",
    ),
    "no cpu": (unschedulable("3 Insufficient cpu."), "Unschedulable", "Insufficient cpu"),
    "no claim": (
        unschedulable('persistentvolumeclaim "models" not found.'),
        "SourceMissing",
        "PersistentVolumeClaim models",
    ),
    "unbound claim": (
        unschedulable("pod has unbound immediate PersistentVolumeClaims. not found"),
        "SourceMissing",
        "kubectl describe pvc",
    ),
    "claim out of reach": (
        unschedulable("3 node(s) didn't match PersistentVolume's node affinity."),
        "Unschedulable",
        "the claim in spec.source",
    ),
    "evicted": (
        {"phase": "Failed", "reason": "Evicted", "message": "Pod ephemeral local storage usage"},
        "Evicted",
        "ephemeral local storage",
    ),
}
REFUSALS = {
    "exceeded quota: q, requested: requests.nvidia.com/gpu=1, used: ...": "WaitingForGPU",
    "exceeded quota: q, requested: pods=1, used: pods=9, limited: pods=9": "QuotaExceeded",
    "failed quota: q: must specify limits.memory for: model": "PodsRefused",
    'violates PodSecurity "restricted:latest": seccompProfile': "PodsRefused",
}


@pytest.mark.parametrize(("status", "reason", "words"), PODS.values(), ids=PODS)
def test_a_pods_state_is_explained(world, status, reason, words):
    world.apply(gpu={})
    world.settle(lambda _: status)
    assert world.ready["reason"] == reason
    assert words in world.ready["message"]


@pytest.mark.parametrize(("cause", "reason"), REFUSALS.items())
def test_a_pod_that_could_not_be_made_is_explained(world, cause, reason):
    world.apply(gpu={})
    world.reconcile()
    message = f'pods "net-x7k2p" is forbidden: {cause}'
    conditions = [{"type": "ReplicaFailure", "status": "True", "message": message}]
    world.api.patch(DEPLOYMENT, f"net-{world.selected}", {"status": {"conditions": conditions}})
    world.reconcile()
    assert world.ready["reason"] == reason
    assert cause.rstrip(".") in world.ready["message"]
    assert "x7k2p" not in world.ready["message"]


@pytest.mark.parametrize(
    ("cause", "fix"),
    [
        (
            "failed quota: q: must specify limits.memory for: model; cpu for: model",
            "Set spec.resources.limits.memory and spec.resources.requests.cpu.",
        ),
        ("exceeded quota: q, requested: requests.cpu=4, used: ...", "less in spec.resources"),
        ("maximum memory usage per Container is 1Gi, but limit is 2Gi", "spec.resources within"),
    ],
)
def test_a_refusal_over_cpu_or_memory_names_the_field_to_set(world, cause, fix):
    world.apply()
    world.reconcile()
    conditions = [{"type": "ReplicaFailure", "status": "True", "message": cause}]
    world.api.patch(DEPLOYMENT, f"net-{world.selected}", {"status": {"conditions": conditions}})
    world.reconcile()
    assert fix in world.ready["message"]


PULL = "failed to pull and unpack image: not found"
CYCLES = {
    WORDS: [
        container(FAILED),
        waiting("CrashLoopBackOff", "back-off 10s", FAILED),
        container(RUNNING, FAILED, started=False),
    ],
    PULL: [
        waiting("ErrImagePull", PULL),
        waiting("ImagePullBackOff", f'Back-off pulling image "a:1": ErrImagePull: {PULL}'),
    ],
}


@pytest.mark.parametrize(("words", "cycle"), CYCLES.items(), ids=["load", "pull"])
def test_status_holds_still_through_back_off_and_clears_on_success(world, words, cycle):
    world.apply()
    world.settle(lambda _: cycle[0])
    assert words in world.ready["message"]
    assert world.status["conditions"][1]["type"] == "Stalled"
    world.api.writes.clear()
    for state in cycle * 2:
        world.settle(lambda _, state=state: state)
    assert not [write for write in world.api.writes if write[1] == MODEL]
    assert world.event_reasons == ["RevisionCreated", world.ready["reason"]]
    world.settle(lambda _: READY_POD)
    assert world.ready["status"] == "True"


def test_the_gravest_cause_is_the_one_reported(world):
    world.apply(replicas=2)
    world.settle(lambda pod: unschedulable("no") if pod.endswith("-0") else container(FAILED))
    assert world.ready["reason"] == "LoadFailed"


def test_a_pods_words_cannot_steer_a_terminal(world):
    world.apply()
    world.settle(lambda _: container({"terminated": {"exitCode": 1, "message": "a\x1b[2Jb"}}))
    assert r"a\x1b[2Jb" in world.ready["message"]


@pytest.mark.parametrize("reason", Reason)
def test_every_reason_is_documented_with_its_condition(reason):
    page = (Path(__file__).parents[2] / "docs" / "cluster.md").read_text()
    assert f"| `{reason.word}` | {reason.condition} |" in page
