"""The operator's calls to the Kubernetes API, in plain JSON."""

import json
from collections.abc import AsyncIterator, Collection
from http import HTTPStatus
from typing import Protocol

from batchyard_operator.objects import MANAGER, Kind, Object, Ref, dig

_PAGE = 250


class ApiError(OSError):
    def __init__(self, status: int, message: str, causes: Collection[str] = ()) -> None:
        super().__init__(message)
        self.status, self.causes = status, causes

    @property
    def is_refusal(self) -> bool:
        """Whether the same request would be turned down again."""
        return self.status in (400, 403, 413, 422)


class Send(Protocol):
    async def __call__(
        self, method: str, path: str, query: dict[str, str], body: Object | None, content_type: str
    ) -> tuple[int, bytes]: ...


class Cluster:
    def __init__(self, send: Send) -> None:
        self._send = send

    async def get(self, namespace: str | None, ref: Ref) -> Object | None:
        try:
            return await self._call("GET", _path(namespace, *ref))
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def pages(self, kind: Kind, selector: str) -> AsyncIterator[Object]:
        """A list across all namespaces. Its pages are of one resourceVersion."""
        query = {"labelSelector": selector, "limit": str(_PAGE)}
        while True:
            page = await self._call("GET", _path(None, kind), query=query)
            yield page
            if not page["metadata"].get("continue"):
                return
            query = query | {"continue": page["metadata"]["continue"]}

    async def create(self, namespace: str, kind: Kind, body: Object) -> Object:
        return await self._call("POST", _path(namespace, kind), body)

    async def apply(self, namespace: str, ref: Ref, body: Object, *, force: bool) -> Object:
        query = {"force": json.dumps(force)}
        return await self._call("PATCH", _path(namespace, *ref), body, query, "apply-patch+yaml")

    async def merge(self, namespace: str, ref: Ref, body: Object, subresource: str = "") -> Object:
        path = _path(namespace, *ref, subresource)
        return await self._call("PATCH", path, body, form="merge-patch+json")

    async def replace(self, namespace: str | None, ref: Ref, body: Object) -> Object:
        return await self._call("PUT", _path(namespace, *ref), body)

    async def delete(self, namespace: str, ref: Ref, uid: str) -> None:
        options = {"propagationPolicy": "Background", "preconditions": {"uid": uid}}
        try:
            await self._call("DELETE", _path(namespace, *ref), options)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    async def _call(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        query: dict[str, str] | None = None,
        form: str = "json",
    ) -> Object:
        manager = {"fieldManager": MANAGER} if method in ("POST", "PUT", "PATCH") else {}
        query = (query or {}) | manager
        status, data = await self._send(method, path, query, body, f"application/{form}")
        if status >= HTTPStatus.MULTIPLE_CHOICES:
            raise _error(status, data)
        reply: Object = json.loads(data)
        return reply


def _error(status: int, data: bytes) -> ApiError:
    try:
        reply = json.loads(data)
        causes = [each.get("reason") for each in dig(reply, "details", "causes") or []]
        return ApiError(status, reply["message"], causes)
    except (ValueError, KeyError, TypeError):
        # A proxy in front of the API server answers in its own way.
        return ApiError(status, f"HTTP {status}: {data[:200].decode(errors='replace').strip()}")


def _path(namespace: str | None, kind: Kind, name: str = "", subresource: str = "") -> str:
    root = "apis" if "/" in kind.api_version else "api"
    scope = f"namespaces/{namespace}" if namespace else ""
    parts = (root, kind.api_version, scope, kind.plural, name, subresource)
    return "/" + "/".join(filter(None, parts))
