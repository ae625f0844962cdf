"""The answer to an AdmissionReview."""

from http import HTTPStatus

from batchyard_api import KIND, admission
from batchyard_api.problems import report, show
from batchyard_operator.objects import Object, dig


def answer(review: Object) -> Object:
    request = review["request"]
    response: Object = {"uid": request["uid"], "allowed": True}
    if _sets_spec(request):
        manifest = request["object"]
        if problems := admission.check(manifest, in_cluster=True).problems:
            subject = f"{KIND} {show(dig(manifest, 'metadata', 'name'))}"
            # With the reason Invalid, kubectl would print its own summary instead of the message.
            response["allowed"] = False
            response["status"] = {
                "code": HTTPStatus.BAD_REQUEST.value,
                "reason": "BadRequest",
                "message": report(subject, problems),
            }
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}


def _sets_spec(request: Object) -> bool:
    """An object that today's rules would refuse must still take labels, and lose finalizers."""
    if request["operation"] == "UPDATE":
        return bool(dig(request, "object", "spec") != dig(request, "oldObject", "spec"))
    return bool(request["operation"] != "DELETE")
