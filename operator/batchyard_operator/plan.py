"""The next writes for a model, from what is observed alone.

Steps run in order and stop at the first failure. After any number of them:

1. The model's Service has left a revision that has served only for one with as many available
   pods (at least one, at most `replicas`), or because `replicas` is 0.
2. A revision that has served is whole for as long as the Service selects it, and at most one
   other revision has a Deployment.
3. No object that the model does not own has been written, other than to adopt an orphan.
4. The pod template of a revision that has served, or has a ready pod, has not changed, other than
   back to what it started with.
5. The serving revision has not grown while another is on its way to replace it.

When everything is as it should be, there are no steps.
"""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from batchyard_api.problems import count, printable
from batchyard_api.resource import InferenceModel
from batchyard_operator import drift, names, pods, render, sizing
from batchyard_operator.objects import DEPLOYMENT, RECORD, Object, Ref
from batchyard_operator.observed import Observed, Target
from batchyard_operator.settings import Settings


class Verb(enum.Enum):
    ADOPT = "adopt"
    CREATE = "create"
    APPLY = "update"
    RELABEL = "label"
    RESTORE = "restore"
    DELETE = "delete"


class Event(NamedTuple):
    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class Step:
    verb: Verb
    ref: Ref
    body: Object
    event: Event | None = None


def needs(observed: Observed, target: Target | None) -> list[Ref]:
    """Every name that a plan may create. The plan must be shown whatever has these names."""
    revisions = filter(None, dict.fromkeys([observed.serving, target.revision if target else None]))
    refs = [ref for revision in revisions for ref in render.refs(observed, revision, target)]
    return [observed.service, *refs] if refs else []


def steps(
    observed: Observed, target: Target | None, settings: Settings, awaited: InferenceModel | None
) -> list[Step]:
    """Without a target (the spec is invalid, or its ConfigMap is gone), what serves carries on.

    `awaited` is the model if only its ConfigMap keeps it from being a target.
    """
    planned = list(_adopt(observed))
    if target and _is_outdated(observed, target, settings):
        planned += _start_again(observed, target.revision)
        gone = {step.ref for step in planned if step.verb is Verb.DELETE}
        left = {ref: item for ref, item in observed.objects.items() if ref not in gone}
        observed = replace(observed, objects=left)
    front = _front(observed, target)
    behind = target.revision if target and target.revision != front else None
    unwanted = observed.revisions - {front, behind}
    outgoing = {revision for revision in unwanted if revision == observed.serving}
    # What has been superseded goes first, since the next revision may need its GPUs.
    planned += _remove(observed, unwanted - outgoing)
    if front:
        replicas = sizing.replicas(observed, front, target, awaited)
        planned += _keep_up(observed, front, target, settings, replicas)
        planned += _route(observed, front)
    planned += _remove(observed, outgoing)
    if behind:
        planned += _keep_up(observed, behind, target, settings, observed.replicas)
    return planned


def _adopt(observed: Observed) -> Iterator[Step]:
    for ref in filter(observed.is_orphan, observed.objects):
        metadata, owner = observed.objects[ref]["metadata"], render.owner(observed)
        others = [
            each for each in metadata.get("ownerReferences", []) if each["uid"] != owner["uid"]
        ]
        # With the version, the write fails if someone else has adopted the object meanwhile.
        patch = {
            "ownerReferences": [*others, owner],
            "resourceVersion": metadata["resourceVersion"],
        }
        event = Event("Adopted", f"Adopted {ref}, which had no owner.")
        yield Step(Verb.ADOPT, ref, {"metadata": patch}, event)


def _is_outdated(observed: Observed, target: Target, settings: Settings) -> bool:
    """Whether the target has yet to work, and would get other pods if it started now."""
    revision = target.revision
    started = render.pod_template(observed, revision)
    if not started or revision == observed.serving or observed.ready(revision):
        return False
    current = pods.template(target.model, revision, settings)
    # A template that was read back from a Deployment has defaults added, so more is not different.
    # Pull secrets are the one field that settings can take away altogether.
    secrets = [each["spec"].get("imagePullSecrets") for each in (started, current)]
    return not drift.holds(started, current) or secrets[0] != secrets[1]


def _start_again(observed: Observed, revision: str) -> Iterator[Step]:
    """The record is immutable, and a rolling update of the Deployment would need a spare GPU."""
    message = f"Revision {revision} has never served, so it starts again with the chart's values."
    for kind in (DEPLOYMENT, RECORD):
        if observed.own(ref := observed.ref(kind, revision)):
            event = Event("RevisionRestarted", message) if kind == DEPLOYMENT else None
            yield Step(Verb.DELETE, ref, {}, event)


def _front(observed: Observed, target: Target | None) -> str | None:
    """The revision that should take the traffic now."""
    serving = observed.serving
    if not target:
        return serving
    if not serving:
        return target.revision
    if _is_blocked(observed, target.revision, target):
        return serving
    needed = min(observed.replicas, max(1, observed.ready(serving)))
    return target.revision if observed.available(target.revision) >= needed else serving


def _is_blocked(observed: Observed, revision: str, target: Target | None) -> bool:
    refs = render.refs(observed, revision, target)
    if revision != observed.serving:
        # Pods that no caller could reach would only hold GPUs.
        refs.append(observed.service)
    return any(map(observed.is_foreign, refs))


def _keep_up(
    observed: Observed, revision: str, target: Target | None, settings: Settings, replicas: int
) -> Iterator[Step]:
    blocked = _is_blocked(observed, revision, target)
    started = observed.ref(DEPLOYMENT, revision) in observed.objects or revision == observed.serving
    objects = render.revision_objects(observed, revision, target, settings, replicas)
    for ref, wanted in objects.items():
        if live := observed.own(ref):
            event = None
            if ref.kind == DEPLOYMENT and live["spec"]["replicas"] != replicas:
                size = count(replicas, "pod")
                event = Event("Scaled", f"Scaled revision {revision} to {size}.")
            yield from _correct(ref, live, wanted, event)
        elif ref not in observed.objects and not blocked:
            event = _made_again(ref) if started else None
            if ref.kind == DEPLOYMENT and not started:
                event = Event("RevisionCreated", f"Created revision {revision}.")
            yield Step(Verb.CREATE, ref, wanted, event)


def _route(observed: Observed, revision: str) -> Iterator[Step]:
    ref, wanted = observed.service, render.model_service(observed, revision)
    if live := observed.own(ref):
        event = None
        if revision not in (observed.serving, observed.selected):
            event = Event("Switched", f"{ref} now sends requests to revision {revision}.")
        yield from _correct(ref, live, wanted, event)
    elif ref not in observed.objects:
        yield Step(Verb.CREATE, ref, wanted, _made_again(ref) if observed.serving else None)


def _correct(ref: Ref, live: Object, wanted: Object, event: Event | None) -> Iterator[Step]:
    """`event` says why the object should change, if that is for another cause than drift."""
    labels = {"metadata": {"labels": wanted["metadata"]["labels"]}}
    if editors := sorted({str(entry.get("manager")) for entry in drift.editors(live)}):
        message = f"Undid changes to {ref} by {printable(', '.join(editors))}."
        yield Step(Verb.RESTORE, ref, wanted, Event("Repaired", message, warning=True))
        return
    repaired = Event("Repaired", f"Undid changes to {ref}.", warning=True)
    if "spec" in wanted and not drift.holds(live["spec"], wanted["spec"]):
        yield Step(Verb.APPLY, ref, wanted, event or repaired)
    elif not drift.holds(live, labels):
        yield Step(Verb.RELABEL, ref, labels, repaired)


def _remove(observed: Observed, revisions: set[str]) -> Iterator[Step]:
    for ref in sorted(observed.objects, key=lambda ref: (ref.kind != DEPLOYMENT, str(ref))):
        revision = names.revision_in(ref.name, observed.name)
        if revision in revisions and ref != observed.service and observed.own(ref):
            event = Event("RevisionRemoved", f"Removed revision {revision}; its pods drain first.")
            yield Step(Verb.DELETE, ref, {}, event if ref.kind == DEPLOYMENT else None)


def _made_again(ref: Ref) -> Event:
    return Event("Repaired", f"Created {ref} again, which had been deleted.", warning=True)
