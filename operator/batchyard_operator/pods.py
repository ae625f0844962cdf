"""The pod template of a revision."""

from batchyard_api import GRPC_PORT, HTTP_PORT, METRICS_PORT
from batchyard_api.pod import Pod
from batchyard_api.resource import InferenceModel, Spec
from batchyard_operator import names
from batchyard_operator.objects import Object
from batchyard_operator.settings import Settings

CONTAINER = "model"
CONFIG_FILE = "model.json"
PORTS = {"http": HTTP_PORT, "grpc": GRPC_PORT, "metrics": METRICS_PORT}

_CONFIG_DIR = "/etc/batchyard"
_CACHE_DIR = "/var/cache/batchyard"
_TERMINATION_LOG = "/dev/termination-log"
_SECONDS_TO_EXIT = 5


def template(model: InferenceModel, revision: str, settings: Settings) -> Object:
    name, spec, pod = model.metadata.name, model.spec, model.spec.pod
    cuda = bool(spec.gpu) and not settings.compute_on_cpu
    sources = _source_volumes(model, revision)
    volumes: dict[str, Object] = {
        _CONFIG_DIR: {"name": "config", "configMap": {"name": names.of_revision(name, revision)}},
        _CACHE_DIR: {"name": "cache", "emptyDir": {}},
        "/tmp": {"name": "tmp", "emptyDir": {}},
        **{_folder(volume): volume for volume in sources.values()},
    }
    secret = spec.source and spec.source.secret_name
    container = {
        "name": CONTAINER,
        "image": pod.image or (settings.cuda_image if cuda else settings.cpu_image),
        "imagePullPolicy": None if pod.image else settings.image_pull_policy,
        "command": ["batchyard", "serve", f"{_CONFIG_DIR}/{CONFIG_FILE}"],
        "args": [
            "--host=0.0.0.0",
            f"--device={'cuda' if cuda else 'cpu'}",
            f"--cache-dir={_CACHE_DIR}",
            f"--termination-log={_TERMINATION_LOG}",
            f"--drain-seconds={settings.drain_seconds}",
            f"--max-connection-age={settings.max_connection_age_seconds}",
            f"--exit-timeout-secs={settings.exit_timeout_seconds}",
            *(f"--mount={uri}={_folder(volume)}" for uri, volume in sources.items()),
        ],
        "env": _variables(pod, cuda=cuda),
        "envFrom": [{"secretRef": {"name": secret}}] if secret else None,
        "ports": [{"name": port, "containerPort": number} for port, number in PORTS.items()],
        "resources": _resources(spec),
        "volumeMounts": [
            {"name": volume["name"], "mountPath": path}
            | ({} if "emptyDir" in volume else {"readOnly": True})
            for path, volume in volumes.items()
        ],
        # Liveness is not checked until the model has loaded, and a load has no deadline.
        "startupProbe": _probe("ready", period=1, timeout=5, failures=2**31 - 1),
        "readinessProbe": _probe("ready", period=2, timeout=5, failures=3),
        "livenessProbe": _probe("live", period=10, timeout=10, failures=6),
        "terminationMessagePath": _TERMINATION_LOG,
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    pull_secrets = [*settings.image_pull_secrets, *(each.name for each in pod.image_pull_secrets)]
    grace = settings.drain_seconds + settings.exit_timeout_seconds + _SECONDS_TO_EXIT
    labels = {"app.kubernetes.io/name": name, **pod.labels, **names.labels(name, revision)}
    return {
        "metadata": _filled({"labels": labels, "annotations": pod.annotations}),
        "spec": _filled(
            {
                "containers": [_filled(container)],
                "volumes": list(volumes.values()),
                "automountServiceAccountToken": False,
                "enableServiceLinks": False,
                "securityContext": {
                    "runAsNonRoot": True,
                    "seccompProfile": {"type": "RuntimeDefault"},
                },
                "terminationGracePeriodSeconds": grace,
                "imagePullSecrets": [{"name": each} for each in dict.fromkeys(pull_secrets)],
                "nodeSelector": pod.node_selector,
                "tolerations": _tolerations(spec),
                "priorityClassName": pod.priority_class_name,
                "runtimeClassName": pod.runtime_class_name,
                "serviceAccountName": pod.service_account_name,
            }
        ),
    }


def source_config_maps(model: InferenceModel) -> list[str]:
    """The ConfigMaps that `source` names, each once, in the order that numbers their copies."""
    locations = model.spec.locations
    return sorted({location.root for location in locations if location.scheme == "configmap"})


def gpu_resource(template: Object) -> str | None:
    """The device plugin's resource that the pods hold, if any."""
    limits = template["spec"]["containers"][0].get("resources", {}).get("limits", {})
    return next((name for name in limits if "/" in name), None)


def leaves_gpu_idle(template: Object) -> bool:
    arguments = template["spec"]["containers"][0].get("args", [])
    return gpu_resource(template) is not None and "--device=cpu" in arguments


def _source_volumes(model: InferenceModel, revision: str) -> dict[str, Object]:
    copied = source_config_maps(model)
    volumes: dict[str, Object] = {}
    for location in model.spec.locations:
        if not location.volume or location.volume in volumes:
            continue
        volume: Object = {"name": f"source-{len(volumes)}"}
        if location.scheme == "pvc":
            volume["persistentVolumeClaim"] = {"claimName": location.root, "readOnly": True}
        else:
            copy = names.of_copy(model.metadata.name, revision, copied.index(location.root))
            volume["configMap"] = {"name": copy}
        volumes[location.volume] = volume
    return volumes


def _folder(volume: Object) -> str:
    return f"/mnt/{volume['name']}"


def _variables(pod: Pod, *, cuda: bool) -> list[Object]:
    variables: dict[str, Object] = {"HOME": {"name": "HOME", "value": "/tmp"}}
    for each in pod.env:
        variables[each.name] = _filled(each.model_dump(exclude_defaults=True))
    # Without this, an NVIDIA image that asks for no GPU sees all of the node's.
    hidden = [] if cuda else [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    return [*variables.values(), *hidden]


def _resources(spec: Spec) -> Object:
    gpus = {spec.gpu.resource: str(spec.gpu.count)} if spec.gpu else {}
    amounts = spec.resources.model_dump(exclude_none=True)
    return _filled({side: amounts[side] | gpus for side in ("requests", "limits")})


def _tolerations(spec: Spec) -> list[Object]:
    tolerations = [_filled(each.model_dump()) for each in spec.pod.tolerations]
    if spec.gpu:
        # GPU nodes are commonly tainted with the resource's name, to keep other pods off them.
        tolerations.append({"key": spec.gpu.resource, "operator": "Exists", "effect": "NoSchedule"})
    return tolerations


def _probe(health: str, *, period: int, timeout: int, failures: int) -> Object:
    return {
        "httpGet": {"path": f"/v2/health/{health}", "port": "http"},
        "periodSeconds": period,
        "timeoutSeconds": timeout,
        "failureThreshold": failures,
    }


def _filled(fields: Object) -> Object:
    """Without empty fields: the API server drops them, which would then look like drift."""
    return {key: value for key, value in fields.items() if value not in (None, "", [], {})}
