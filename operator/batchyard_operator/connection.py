"""The connection to the API server of the cluster that this pod runs in."""

import contextlib
from collections.abc import AsyncIterator

import aiohttp
from kubernetes.aio import client, config

from batchyard_api import __version__
from batchyard_operator.cluster import Cluster
from batchyard_operator.objects import MANAGER, Object

_TIMEOUT = aiohttp.ClientTimeout(total=30, connect=10)


@contextlib.asynccontextmanager
async def connect() -> AsyncIterator[Cluster]:
    configuration = client.Configuration()
    config.load_incluster_config(client_configuration=configuration)  # type: ignore[no-untyped-call]
    # kopf's watches ignore proxy variables, and both must reach the same server.
    configuration.client_session_kwargs = {"trust_env": False}

    async with client.ApiClient(configuration) as api:
        api.user_agent = f"{MANAGER}/{__version__}"

        # The generated methods would load, and convert to, a model class for every kind.
        async def send(
            method: str, path: str, query: dict[str, str], body: Object | None, content_type: str
        ) -> tuple[int, bytes]:
            request = await api.param_serialize(
                method,
                path,
                query_params=list(query.items()),
                header_params={"Accept": "application/json", "Content-Type": content_type},
                body=body,
                auth_settings=["BearerToken"],
            )
            try:
                response = await api.call_api(*request, _request_timeout=_TIMEOUT)
                return response.status, await response.read()
            except (aiohttp.ClientError, TimeoutError) as error:
                raise ConnectionError(f"{method} {path} failed: {error!r}") from error

        yield Cluster(send)
