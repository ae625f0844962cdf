"""A model's status, from what is observed once the plan's writes are done."""

from collections.abc import Collection, Sequence
from datetime import datetime

from batchyard_api import HTTP_PORT
from batchyard_api.problems import Problem, count, report
from batchyard_api.status import READY, Status
from batchyard_operator import diagnosis, plan, pods, render
from batchyard_operator.objects import (
    DEPLOYMENT,
    MODEL_LABEL,
    Object,
    Ref,
    condition,
    controller,
    is_leaving,
    timestamp,
)
from batchyard_operator.observed import Observed, Target, has_ended, revision_of
from batchyard_operator.plan import Event
from batchyard_operator.reasons import Finding, Reason

# Kubernetes' limit for a condition's message is 32 kB; this leaves room for wide characters.
_LONGEST_MESSAGE = 8000

UNSUPPORTED = Finding(
    Reason.UNSUPPORTED,
    "This release checks ensembles and models with calls, but gives them no pods. Run the model "
    "and its members in one process with `batchyard serve`.",
)


def invalid(problems: Sequence[Problem]) -> Finding:
    return Finding(Reason.INVALID_SPEC, report("The spec", problems))


def judge(observed: Observed, target: Target, removed: Collection[Ref], now: datetime) -> Finding:
    """Ready means that `replicas` pods serve the spec, and that no other revision still answers.

    `removed` holds the Deployments that have only just been deleted.
    """
    for ref in filter(observed.is_foreign, plan.needs(observed, target)):
        item = observed.objects[ref]
        if is_leaving(item) or controller(item).get("name") == observed.name:
            return Finding(Reason.STARTING, f"Waiting for an earlier {ref} to be deleted.")
        return Finding(
            Reason.NAME_TAKEN,
            f"{ref} exists and does not belong to this model, so it is left alone. Delete it, or "
            "give the model another metadata.name and keep its spec.modelName.",
        )
    revision, replicas = target.revision, observed.replicas
    if observed.selected != revision or observed.available(revision) < replicas:
        return diagnosis.of_revision(observed, revision)
    if not replicas:
        return Finding(Reason.SCALED_TO_ZERO, "spec.replicas is 0, so no pod answers requests.")
    others = [pod for pod in observed.pods if revision_of(pod) != revision]
    if any(_is_draining(observed, pod, removed, now) for pod in others):
        return Finding(Reason.DRAINING, "Pods of an earlier revision are finishing their requests.")
    message = f"Revision {revision} serves from {count(replicas, 'pod')}."
    template = render.pod_template(observed, revision)
    if template and pods.leaves_gpu_idle(template):
        return Finding(
            Reason.SERVING_ON_CPU,
            f"{message} Each holds its GPUs but computes on the CPU, because the chart's "
            "models.computeOnCPU was on when the revision started.",
        )
    return Finding(Reason.SERVING, message)


def _is_draining(observed: Observed, pod: Object, removed: Collection[Ref], now: datetime) -> bool:
    if has_ended(pod) or not diagnosis.container_status(pod).get("started"):
        return False
    if is_leaving(pod):
        # This is the end of the grace period; a pod on a lost node lingers past it.
        return timestamp(now) < str(pod["metadata"]["deletionTimestamp"])
    # A pod that only has the model's labels is not going to stop.
    deployment = observed.ref(DEPLOYMENT, revision_of(pod) or "")
    return deployment in removed or observed.own(deployment) is not None


def compose(observed: Observed, target: Target | None, finding: Finding, now: datetime) -> Object:
    metadata, serving = observed.model["metadata"], observed.serving
    reason = finding.reason
    message = finding.message[:_LONGEST_MESSAGE]
    if reason.condition != READY:
        message += ("\n\n" if "\n" in message else " ") + _progress(observed, target, reason)

    conditions = []
    # kstatus reads the absence of Reconciling and Stalled as false.
    for kind in dict.fromkeys([READY, reason.condition]):
        state, before = str(kind == reason.condition), condition(observed.model, kind)
        since = before["lastTransitionTime"] if before.get("status") == state else timestamp(now)
        conditions.append(
            {
                "type": kind,
                "status": state,
                "reason": reason.word,
                "message": message.strip(),
                "lastTransitionTime": since,
                "observedGeneration": metadata["generation"],
            }
        )
    address = f"http://{observed.name}.{metadata['namespace']}.svc:{HTTP_PORT}"
    status = {
        "observedGeneration": metadata["generation"],
        "url": address if observed.selected else None,
        "replicas": sum(
            not has_ended(pod) for each in observed.revisions for pod in observed.pods_of(each)
        ),
        "readyReplicas": observed.available(observed.selected) if observed.selected else 0,
        "selector": f"{MODEL_LABEL}={observed.name}",
        "servingRevision": serving,
        "targetRevision": target.revision if target else None,
        "conditions": conditions,
    }
    return Status.model_validate(status).model_dump(exclude_none=True)


def _progress(observed: Observed, target: Target | None, reason: Reason) -> str:
    """Where the model stands meanwhile, as sentences to follow the cause."""
    sentences, serving = [], observed.serving
    if target and observed.exists(target.revision):
        ready = f"{observed.available(target.revision)} of {count(observed.replicas, 'pod')}"
        sentences.append(f"Revision {target.revision} has {ready} ready.")
    if serving and not (target and target.revision == serving):
        if observed.selected == serving and observed.ready(serving):
            sentences.append(f"Revision {serving} keeps serving.")
        old = render.pod_template(observed, serving)
        if reason is Reason.WAITING_FOR_GPU and old and pods.gpu_resource(old):
            sentences.append(
                "To hand over the GPUs of the old revision, with a gap in service, scale the "
                "model to 0 and back."
            )
    return " ".join(sentences)


def event(model: Object, status: Object) -> Event | None:
    """What to announce when `status` replaces the model's."""
    before, after = condition(model, READY), condition({"status": status}, READY)
    quiet = (Reason.STARTING.word, Reason.DRAINING.word)
    if after["reason"] in quiet or (
        before.get("reason") == after["reason"]
        and before.get("observedGeneration") == after["observedGeneration"]
    ):
        return None
    return Event(after["reason"], after["message"], warning=after["status"] != "True")
