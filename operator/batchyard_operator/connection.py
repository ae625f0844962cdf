"""The connection to the API server of the cluster that this pod runs in."""

import contextlib
from collections.abc import AsyncIterator

import aiohttp
from kubernetes.aio import client, config

from batchyard_api import __version__
from batchyard_operator.cluster import WATCH_SECONDS, Cluster
from batchyard_operator.objects import MANAGER, Object

_TIMEOUT = aiohttp.ClientTimeout(total=30, connect=10)
# A watch that died behind a load balancer stays silent for good.
_WATCH_TIMEOUT = aiohttp.ClientTimeout(total=WATCH_SECONDS + 10, connect=10)


@contextlib.asynccontextmanager
async def connect() -> AsyncIterator[Cluster]:
    configuration = client.Configuration()
    config.load_incluster_config(client_configuration=configuration)  # type: ignore[no-untyped-call]
    # kopf's watches ignore proxy variables, and both must reach the same server.
    configuration.client_session_kwargs = {"trust_env": False}

    async with client.ApiClient(configuration) as api:
        api.user_agent = f"{MANAGER}/{__version__}"

        # The generated methods would load, and convert to, a model class for every kind.
        @contextlib.asynccontextmanager
        async def send(
            method: str,
            path: str,
            query: dict[str, str],
            body: Object | bytes | None,
            headers: dict[str, str],
        ) -> AsyncIterator[tuple[int, AsyncIterator[bytes]]]:
            request = await api.param_serialize(
                method,
                path,
                query_params=list(query.items()),
                header_params=headers,
                body=body,
                auth_settings=["BearerToken"],
            )
            timeout = _WATCH_TIMEOUT if "watch" in query else _TIMEOUT
            try:
                reply = await api.call_api(*request, _request_timeout=timeout)
                async with reply.response as response:
                    yield response.status, response.content.iter_any()
            except (aiohttp.ClientError, TimeoutError) as error:
                raise ConnectionError(f"{method} {path} failed: {error!r}") from error

        yield Cluster(send)
