"""Upgrading, removing and reinstalling the chart, with a model serving throughout."""

import pytest

from e2e.kube import CRD, Failed, eventually
from e2e.models import ask, manifest, repeating

OWN = "deployments,services,secrets,clusterroles,validatingwebhookconfigurations"
LABEL = "app.kubernetes.io/name=batchyard"


@pytest.fixture(scope="module")
def undisturbed(shared, helm):
    """A check that the model `adder` still answers, from the same run of the same pod."""
    shared.apply(manifest("adder"))
    shared.wait_ready("adder")
    pods = shared.pod_runs("adder")

    def check() -> None:
        assert shared.pod_runs("adder") == pods
        assert ask(shared.address("adder"), "adder") == 1

    yield check
    helm.install()


@pytest.fixture(scope="module")
def upgraded(shared, helm, undisturbed):
    def versions() -> dict:
        items = shared.get("im,deployments,services,configmaps,controllerrevisions")["items"]
        return {each["metadata"]["uid"]: each["metadata"]["resourceVersion"] for each in items}

    def keep_applying(stop) -> None:
        while not stop.wait(0.2):
            shared.apply(manifest("probe"), flags=("--dry-run=server",))

    before = versions()
    with repeating(keep_applying):
        helm.install("models.computeOnCPU=false", "models.drainSeconds=12", "logLevel=debug")
    return before, versions()


def test_an_upgrade_writes_nothing_and_only_new_revisions_get_its_values(
    shared, upgraded, undisturbed
):
    before, after = upgraded
    assert after == before
    undisturbed()

    shared.apply(manifest("later", replicas=0))
    revision = shared.wait_ready("later")["targetRevision"]
    assert "--drain-seconds=12" in shared("get", f"deployment/later-{revision}", "-o", "yaml")


def test_a_gpu_model_does_not_fall_back_to_the_cpu(kubectl, upgraded, gpus):
    """The image has no CUDA."""
    kubectl.apply(manifest("adder", gpu={"count": 1}))
    assert "CUDA" in kubectl.wait_reason("adder", "LoadFailed")
    assert kubectl.get("im", "adder")["status"]["readyReplicas"] == 0


def test_neither_half_can_read_other_secrets(system, helm):
    def may(role: str, verb: str, resource: str) -> bool:
        account = f"system:serviceaccount:{system.namespace}:batchyard-{role}"
        try:
            return system("auth", "can-i", verb, resource, "--as", account).strip() == "yes"
        except Failed:
            return False

    assert may("webhook", "get", "secret/batchyard-webhook")
    assert not may("reconciler", "get", "secret/batchyard-webhook")
    for role in ("webhook", "reconciler"):
        assert not may(role, "list", "secrets")
        assert not may(role, "get", "secret/other")
        assert not may(role, "create", "secret/other")


def test_without_the_webhook_specs_are_refused_and_all_else_passes(shared, system, undisturbed):
    selector = "app.kubernetes.io/component=webhook"
    system("scale", "deployment/batchyard-webhook", "--replicas=0")
    eventually(lambda: not system.get("pods", "-l", selector)["items"])
    with pytest.raises(Failed, match="failed calling webhook"):
        shared.apply(manifest("unchecked"))
    shared("label", "im/adder", "team=search")
    undisturbed()


def test_uninstall_leaves_models_serving_and_helm_template_takes_over(
    shared, system, helm, undisturbed
):
    helm.uninstall()
    assert not system("get", OWN, "-l", LABEL, "-o", "name")
    assert system.get("crd", CRD)
    undisturbed()
    # With no webhook in the way, what it would refuse can be stored.
    shared.apply(manifest("invalid", gpu=1))

    rendered = helm("template", *helm.chart())
    system("apply", "-f", "-", stdin=rendered)
    try:
        for role in ("webhook", "reconciler"):
            system("rollout", "status", f"deployment/batchyard-{role}", "--timeout=120s")
        # A second rendering must leave the certificate and its bundle as they are.
        system("apply", "-f", "-", stdin=helm("template", *helm.chart()))
        with pytest.raises(Failed, match="denied the request"):
            shared.apply(manifest("refused", gpu=1))

        assert "write gpu: {count: 1}" in shared.wait_reason("invalid", "InvalidSpec")
        shared("label", "im/invalid", "team=search")
        shared("delete", "im/invalid", "--cascade=foreground", "--timeout=60s")
        undisturbed()
    finally:
        kinds = f"{OWN},clusterrolebindings,roles,rolebindings,serviceaccounts,poddisruptionbudgets"
        system("delete", kinds, "-l", LABEL, "--cascade=foreground")
