"""The answer to an AdmissionReview."""

from http import HTTPStatus

from batchyard_api import KIND, admission
from batchyard_api.edges import Neighbours
from batchyard_api.problems import report, show
from batchyard_operator.objects import Object, dig


def needs(review: Object) -> list[str]:
    """The models that the one under review names."""
    request = review["request"]
    return admission.names_in(request["object"]) if _sets_spec(request) else []


def answer(review: Object, neighbours: Neighbours) -> Object:
    request = review["request"]
    response: Object = {"uid": request["uid"], "allowed": True}
    if _sets_spec(request):
        manifest = request["object"]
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


def _sets_spec(request: Object) -> bool:
    """An object that today's rules would refuse must still take labels, and lose finalizers."""
    if request["operation"] == "UPDATE":
        return bool(dig(request, "object", "spec") != dig(request, "oldObject", "spec"))
    return bool(request["operation"] != "DELETE")
