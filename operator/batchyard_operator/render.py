"""The objects that a model and each of its revisions should have."""

import json

from batchyard_api import revision as revisions
from batchyard_operator import drift, names, pods
from batchyard_operator.objects import (
    CONFIG_MAP,
    DEPLOYMENT,
    MODEL,
    RECORD,
    SERVICE,
    Object,
    Ref,
    dig,
)
from batchyard_operator.observed import Observed, Target
from batchyard_operator.settings import Settings

# Time for a ready pod's address to reach the nodes' Service rules.
_MIN_READY_SECONDS = 2


def refs(observed: Observed, revision: str, target: Target | None) -> list[Ref]:
    """The revision's objects, as far as they can be made, in the order to make them in."""
    sources = target.sources if target and target.revision == revision else {}
    copies = [names.of_copy(observed.name, revision, index) for index in range(len(sources))]
    return [
        observed.ref(RECORD, revision),
        observed.ref(CONFIG_MAP, revision),
        *(Ref(CONFIG_MAP, name) for name in copies),
        observed.ref(SERVICE, revision),
        observed.ref(DEPLOYMENT, revision),
    ]


def revision_objects(
    observed: Observed, revision: str, target: Target | None, settings: Settings, replicas: int
) -> dict[Ref, Object]:
    """The revision must either exist or be the target.

    Its pod template is rendered once and then read from its record, so that neither new chart
    values nor a new release of this code restarts it. The record is a ControllerRevision because
    that is immutable, and because the right to write ConfigMaps must not be enough to shape pods.
    """
    target = target if target and target.revision == revision else None
    config = recorded_config(observed, revision)
    template = pod_template(observed, revision)
    if target:
        config = config or json.dumps(revisions.config(target.model), indent=1)
        template = template or pods.template(target.model, revision, settings)

    selector = names.selector(observed.name, revision)
    bodies: dict[Ref, Object] = {
        observed.ref(RECORD, revision): {
            "revision": observed.model["metadata"]["generation"],
            "data": {"config": config, "template": template},
        },
        observed.ref(SERVICE, revision): {"spec": _service(selector) | {"clusterIP": "None"}},
        observed.ref(DEPLOYMENT, revision): {
            "spec": {
                "replicas": replicas,
                "selector": {"matchLabels": selector},
                "minReadySeconds": _MIN_READY_SECONDS,
                "revisionHistoryLimit": 1,
                "strategy": {
                    "type": "RollingUpdate",
                    "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0},
                },
                "template": template,
            }
        },
    }
    if config:
        files = {pods.CONFIG_FILE: config}
        bodies[observed.ref(CONFIG_MAP, revision)] = {"immutable": True, "data": files}
    if target:
        for index, name in enumerate(pods.source_config_maps(target.model)):
            source = target.sources[name]
            copy = Ref(CONFIG_MAP, names.of_copy(observed.name, revision, index))
            content: Object = {key: source[key] for key in ("data", "binaryData") if key in source}
            bodies[copy] = {"immutable": True, **content}
    return {
        ref: _owned(observed, ref, revision) | bodies[ref]
        for ref in refs(observed, revision, target)
        if ref in bodies
    }


def model_service(observed: Observed, revision: str) -> Object:
    spec = _service(names.selector(observed.name, revision))
    return _owned(observed, observed.service, None) | {"spec": spec}


def recorded_config(observed: Observed, revision: str) -> str | None:
    config: str | None = dig(observed.own(observed.ref(RECORD, revision)), "data", "config")
    return config


def pod_template(observed: Observed, revision: str) -> Object | None:
    """The template that an existing revision started with."""
    if record := observed.own(observed.ref(RECORD, revision)):
        template: Object = record["data"]["template"]
        return template
    if deployment := observed.own(observed.ref(DEPLOYMENT, revision)):
        return drift.without_restart(deployment["spec"]["template"])
    return None


def _service(selector: dict[str, str]) -> Object:
    # A mesh or gateway that balances requests needs to know which port speaks HTTP/2.
    protocols = {"http": "http", "grpc": "grpc", "metrics": "http"}
    ports = [
        {"name": name, "port": number, "targetPort": name, "appProtocol": protocols[name]}
        for name, number in pods.PORTS.items()
    ]
    return {"type": "ClusterIP", "selector": selector, "ports": ports}


def owner(observed: Observed) -> Object:
    model = {"name": observed.name, "uid": observed.model["metadata"]["uid"]}
    return MODEL.header() | model | {"controller": True, "blockOwnerDeletion": True}


def _owned(observed: Observed, ref: Ref, revision: str | None) -> Object:
    return ref.kind.header() | {
        "metadata": {
            "name": ref.name,
            "namespace": observed.model["metadata"]["namespace"],
            "labels": names.labels(observed.name, revision),
            "ownerReferences": [owner(observed)],
        }
    }
