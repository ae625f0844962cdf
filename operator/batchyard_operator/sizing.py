"""How many pods the serving revision gets while the spec has moved on from it."""

import json

from batchyard_api import revision as revisions
from batchyard_api.resource import InferenceModel
from batchyard_api.status import STALLED
from batchyard_operator import drift, render
from batchyard_operator.objects import DEPLOYMENT, condition, dig
from batchyard_operator.observed import Observed, Target


def replicas(
    observed: Observed, revision: str, target: Target | None, awaited: InferenceModel | None
) -> int:
    """A revision that is about to be replaced does not grow: it would take its successor's GPUs."""
    live = observed.own(observed.ref(DEPLOYMENT, revision))
    if live and _is_outgoing(observed, revision, target, awaited) and not drift.was_scaled(live):
        return min(observed.replicas, int(live["spec"]["replicas"]))
    return observed.replicas


def _is_outgoing(
    observed: Observed, revision: str, target: Target | None, awaited: InferenceModel | None
) -> bool:
    if target:
        # Only status knows of every way to stall, such as a write that was refused.
        judged = dig(observed.model, "status", "targetRevision") == target.revision
        stalled = judged and condition(observed.model, STALLED).get("status") == "True"
        return revision != target.revision and not stalled
    if awaited and (config := render.recorded_config(observed, revision)):
        # A new spec may be applied just before its ConfigMap; an unchanged one has only lost it.
        return bool(json.loads(config) != revisions.config(awaited))
    return False
