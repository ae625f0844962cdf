"""The answer to an AdmissionReview."""

import asyncio
from collections.abc import Awaitable, Callable
from http import HTTPStatus

from batchyard_api import KIND, admission
from batchyard_api.problems import report, show
from batchyard_api.resource import Spec
from batchyard_operator.objects import Object, dig

Lookup = Callable[[str], Awaitable[Object | None]]
"""Reads the InferenceModel of that name in the namespace under review."""

_AT_ONCE = 16


async def answer(review: Object, lookup: Lookup) -> Object:
    request = review["request"]
    response: Object = {"uid": request["uid"], "allowed": True}
    if _sets_spec(request):
        manifest = request["object"]
        neighbours = await _neighbours(admission.names_in(manifest), lookup)
        verdict = admission.check(manifest, neighbours=neighbours, in_cluster=True)
        response["warnings"] = [str(warning) for warning in verdict.warnings]
        if verdict.problems:
            subject = f"{KIND} {show(dig(manifest, 'metadata', 'name'))}"
            # With the reason Invalid, kubectl would print its own summary instead of the message.
            response["allowed"] = False
            response["status"] = {
                "code": HTTPStatus.BAD_REQUEST.value,
                "reason": "BadRequest",
                "message": report(subject, verdict.problems),
            }
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}


async def _neighbours(names: list[str], lookup: Lookup) -> dict[str, Spec]:
    """The named models and all that they name in turn, since a cycle may pass through any."""
    found, seen = {}, set(names)
    while names:
        asked, names = names[:_AT_ONCE], names[_AT_ONCE:]
        for stored in filter(None, await asyncio.gather(*map(lookup, asked))):
            if model := admission.check(stored).model:
                found[model.metadata.name] = model.spec
                further = {member.model for _, member in model.spec.members} - seen
                names += further
                seen |= further
    return found


def _sets_spec(request: Object) -> bool:
    """An object that today's rules would refuse must still take labels, and lose finalizers."""
    if request["operation"] == "UPDATE":
        return bool(dig(request, "object", "spec") != dig(request, "oldObject", "spec"))
    return bool(request["operation"] != "DELETE")
