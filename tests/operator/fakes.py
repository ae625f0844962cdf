"""An API server in memory, behind the operator's one seam for I/O, and a model living in it."""

import asyncio
import contextlib
import copy
import json
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime

from batchyard_operator import objects
from batchyard_operator.cluster import Cluster
from batchyard_operator.objects import (
    CONFIG_MAP,
    DEPLOYMENT,
    MODEL,
    POD,
    REVISION_LABEL,
    SERVICE,
    Kind,
    ModelKey,
    dig,
)
from batchyard_operator.reconciler import Reconciler
from batchyard_operator.settings import Settings

NOW = datetime(2030, 1, 1, tzinfo=UTC)
KEY = ModelKey("team", "net")
KINDS = {kind.plural: kind for kind in vars(objects).values() if isinstance(kind, Kind)}
SETTINGS = Settings(
    cpuImage="batchyard:1",
    cudaImage="batchyard:1-cuda",
    imagePullPolicy="IfNotPresent",
    imagePullSecrets=[],
    computeOnCpu=False,
    drainSeconds=15,
    maxConnectionAgeSeconds=10,
    exitTimeoutSeconds=30,
)
READY_POD = {
    "conditions": [{"type": "Ready", "status": "True"}],
    "containerStatuses": [{"name": "model", "started": True, "ready": True}],
}


def manifest(uri: str = "pvc://models/a.onnx", **spec) -> dict:
    tensor = {"name": "x", "datatype": "FP32", "shape": [2]}
    base = {"format": "onnx", "source": {"uri": uri}, "inputs": [tensor], "outputs": [tensor]}
    return MODEL.header() | {"metadata": {"name": KEY.name}, "spec": base | {"replicas": 1} | spec}


def merged(old, patch):
    """A JSON merge patch, which is also near enough to an apply of the operator's own fields."""
    if not isinstance(patch, dict):
        return copy.deepcopy(patch)
    old = old if isinstance(old, dict) else {}
    both = old | {key: merged(old.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in both.items() if value is not None}


async def chunks(*pieces: bytes):
    for piece in pieces:
        yield piece


class FakeApi:
    """One namespace. `intercept` sees each of the operator's writes, and may fail it."""

    def __init__(self) -> None:
        self.items: dict[tuple[Kind, str], dict] = {}
        self.news: deque[tuple[Kind, dict, bool]] = deque()
        self.writes: list[tuple[str, Kind, str]] = []
        self.events: list[dict] = []
        self.intercept: Callable[[str, Kind, str], int | None] = lambda *_: None
        self.causes: list[str] = []
        self.version = 0

    def all(self, kind: Kind) -> list[dict]:
        return [item for (each, _), item in self.items.items() if each == kind]

    def put(self, kind: Kind, item: dict) -> dict:
        item = copy.deepcopy(item)
        metadata = item["metadata"]
        old = self.items.get((kind, metadata["name"]))
        if item == old:
            return item
        self.version += 1
        changed = dig(old, "spec") != item.get("spec")
        metadata |= {
            "namespace": KEY.namespace,
            "uid": dig(old, "metadata", "uid") or f"uid-{self.version}",
            "creationTimestamp": dig(old, "metadata", "creationTimestamp") or f"{self.version:09}",
            "generation": (dig(old, "metadata", "generation") or 0) + changed,
            "resourceVersion": str(self.version),
        }
        self.items[kind, metadata["name"]] = item
        self.news.append((kind, copy.deepcopy(item), False))
        return item

    def patch(self, kind: Kind, name: str, patch: dict) -> dict:
        return self.put(kind, merged(self.items[kind, name], patch))

    def remove(self, kind: Kind, name: str) -> None:
        self.version += 1
        last = {"metadata": {"resourceVersion": str(self.version)}}
        self.news.append((kind, merged(self.items.pop((kind, name)), last), True))

    @contextlib.asynccontextmanager
    async def send(self, method, path, query, body, headers):
        await asyncio.sleep(0)
        body = json.loads(body) if isinstance(body, bytes) else body
        status, data = self._answer(method, path, query, body, headers["Content-Type"])
        yield status, chunks(data)

    def _answer(self, method, path, query, body, content_type) -> tuple[int, bytes]:
        parts = path.split("/")
        at = next(index for index, part in enumerate(parts) if part in KINDS)
        kind, name = KINDS[parts[at]], "".join(parts[at + 1 : at + 2])
        if method == "GET":
            reply = self.items.get((kind, name), 404) if name else self._page(kind, query)
        elif kind == objects.EVENT:
            self.events.append(reply := body)
        else:
            reply = self.intercept(method, kind, name) or self._write(
                method, kind, name, body, creates="apply" in content_type
            )
        if isinstance(reply, int):
            details = {"causes": [{"reason": each} for each in self.causes]}
            return reply, json.dumps({"message": f"HTTP {reply}", "details": details}).encode()
        return 200, json.dumps(reply).encode()

    def _page(self, kind: Kind, query: dict) -> dict:
        label, start = query["labelSelector"], int(query.get("continue", 0))
        items = [e for e in self.all(kind) if not label or dig(e, "metadata", "labels", label)]
        more = {"continue": str(start + 2)} if items[start + 2 :] else {}
        metadata = {"resourceVersion": str(self.version)} | more
        nothing = None if kind == CONFIG_MAP else []
        return {"metadata": metadata, "items": items[start : start + 2] or nothing}

    def _write(self, method, kind, name, body, *, creates: bool) -> dict | int:
        old = self.items.get((kind, name))
        if old is None and not creates:
            return 404
        given = body.get("preconditions") or body.get("metadata", {})
        for field in ("uid", "resourceVersion"):
            if field in given and given[field] != dig(old, "metadata", field):
                return 409
        self.writes.append((method, kind, name))
        if method == "DELETE":
            self.remove(kind, name)
            return {}
        return self.put(kind, body if method == "PUT" else merged(old, body))


class World:
    """The model `KEY`, a reconciler, and enough of Kubernetes to give Deployments pods."""

    def __init__(self) -> None:
        self.api, self.now = FakeApi(), NOW
        self.restart()

    def restart(self, settings: Settings = SETTINGS) -> None:
        self.reconciler = Reconciler(Cluster(self.api.send), settings, lambda: self.now)
        asyncio.run(self.reconciler.resync())

    def apply(self, *arguments, **spec) -> None:
        status = dig(self.api.items.get((MODEL, KEY.name)), "status") or {"observedGeneration": -1}
        self.api.put(MODEL, manifest(*arguments, **spec) | {"status": status})

    def source(self, content: str) -> None:
        self.api.put(CONFIG_MAP, {"metadata": {"name": "files"}, "data": {"model.onnx": content}})

    def deliver(self, most: int | None = None) -> None:
        for _ in range(len(self.api.news))[:most]:
            kind, item, gone = self.api.news.popleft()
            self.reconciler.notice(kind, item, gone=gone)

    def reconcile(self) -> float | None:
        self.deliver()
        return asyncio.run(self.reconciler.reconcile(KEY))

    def run_pods(self, status_of: Callable[[str], dict | None] = lambda _: READY_POD) -> None:
        """Match pods to Deployments. `status_of` is given a pod's name; None leaves it as it is."""
        deployments = list(filter(objects.controller, self.api.all(DEPLOYMENT)))
        wanted = {
            f"{each['metadata']['name']}-{each['metadata']['uid']}-{index}": each
            for each in deployments
            for index in range(each["spec"]["replicas"])
        }
        for pod in self.api.all(POD):
            if pod["metadata"]["name"] not in wanted:
                self.api.remove(POD, pod["metadata"]["name"])
        for name, deployment in wanted.items():
            labels = deployment["spec"]["template"]["metadata"]["labels"]
            pod = self.api.items.get((POD, name)) or {"metadata": {"name": name, "labels": labels}}
            self.api.put(POD, pod | {"status": status_of(name) or pod.get("status", {})})
        for deployment in deployments:
            available = self.ready_pods(deployment["metadata"]["labels"][REVISION_LABEL])
            patch = {"status": {"availableReplicas": available}}
            self.api.patch(DEPLOYMENT, deployment["metadata"]["name"], patch)

    def settle(self, status_of: Callable[[str], dict | None] = lambda _: READY_POD) -> None:
        for _ in range(3):
            self.reconcile()
            self.run_pods(status_of)
        self.reconcile()

    def ready_pods(self, revision: str | None) -> int:
        return sum(
            pod["status"] == READY_POD and pod["metadata"]["labels"][REVISION_LABEL] == revision
            for pod in self.api.all(POD)
        )

    @property
    def status(self) -> dict:
        return self.api.items[MODEL, KEY.name]["status"]

    @property
    def ready(self) -> dict:
        return objects.condition({"status": self.status}, "Ready")

    @property
    def selected(self) -> str | None:
        return dig(self.api.items.get((SERVICE, KEY.name)), "spec", "selector", REVISION_LABEL)

    @property
    def revisions(self) -> set[str]:
        return {each["metadata"]["labels"][REVISION_LABEL] for each in self.api.all(DEPLOYMENT)}

    @property
    def sizes(self) -> dict[str, int]:
        return {
            each["metadata"]["labels"][REVISION_LABEL]: each["spec"]["replicas"]
            for each in self.api.all(DEPLOYMENT)
        }

    @property
    def event_reasons(self) -> list[str]:
        return [each["reason"] for each in self.api.events]
