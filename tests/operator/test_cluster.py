"""What goes over the wire to the API server."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest
import yaml

from batchyard_operator import watches
from batchyard_operator.cluster import Cluster
from batchyard_operator.objects import CONFIG_MAP, DEPLOYMENT, Ref
from tests.operator.fakes import chunks


class Script:
    """Gives each request the next reply, in pieces of five bytes, until there is none left."""

    def __init__(self, *replies: list[dict]) -> None:
        self.replies, self.requests = list(replies), []

    @contextlib.asynccontextmanager
    async def send(self, method, path, query, body, headers):
        self.requests.append(SimpleNamespace(query=query, body=body, accept=headers["Accept"]))
        if not self.replies:
            raise EOFError
        data = "".join(json.dumps(line) + "\n" for line in self.replies.pop(0)).encode()
        yield 200, chunks(*(data[at : at + 5] for at in range(0, len(data), 5)))


def at(version: int) -> dict:
    return {"metadata": {"resourceVersion": str(version)}}


def test_an_apply_means_the_same_as_yaml():
    codes = [*range(0x100), 0x2028, 0x2029, 0xFEFF, 0xFFFE, 0xFFFF, 0x1F680, 0x10FFFF]
    body, script = {"data": [f"a {chr(code)} b" for code in codes]}, Script([{}])
    asyncio.run(Cluster(script.send).apply("team", Ref(CONFIG_MAP, "a"), body, force=False))
    assert yaml.safe_load(script.requests[0].body) == body


@pytest.mark.parametrize(("kind", "partial"), [(CONFIG_MAP, True), (DEPLOYMENT, False)])
def test_only_config_maps_are_listed_without_their_content(kind, partial):
    async def pages() -> list[dict]:
        return [page async for page in Cluster(script.send).pages(kind, "")]

    script = Script([at(1)])
    asyncio.run(pages())
    assert ("as=PartialObjectMetadataList;" in script.requests[0].accept) == partial


def test_the_watch_of_config_maps_resumes_and_asks_for_a_resync_after_a_gap(monkeypatch):
    monkeypatch.setattr(watches, "_PAUSE_SECONDS", 0)
    script = Script(
        [at(1)],
        [{"type": "ADDED", "object": at(2)}, {"type": "BOOKMARK", "object": at(3)}],
        [
            {"type": "DELETED", "object": at(4)},
            {"type": "ERROR", "object": {"code": 410, "message": "too old"}},
        ],
        [at(9)],
    )
    seen = []
    reconciler = SimpleNamespace(notice=lambda _, item, gone: seen.append((item, gone)))
    relisted = SimpleNamespace(set=lambda: seen.append("resync"))
    with pytest.raises(EOFError):
        asyncio.run(watches.follow_config_maps(Cluster(script.send), reconciler, relisted))
    assert seen == ["resync", (at(2), False), (at(4), True), "resync"]
    versions = [each.query.get("resourceVersion") for each in script.requests]
    assert versions == [None, "1", "3", None, "9"]
    assert all("as=PartialObjectMetadata" in each.accept for each in script.requests)
