"""The model repository extension: the index, and loading and unloading on request."""

from collections.abc import Mapping
from typing import Any

from batchyard_api.problems import listing
from batchyard_runtime.catalog import Catalog, Control
from batchyard_runtime.errors import BadRequestError, UnavailableError


async def index(catalog: Catalog, *, only_ready: bool) -> list[dict[str, Any]]:
    entries = [
        {
            "name": model.name,
            "version": model.version,
            "state": "UNLOADING" if catalog.stopping else "READY" if model.loaded else "LOADING",
        }
        for model in catalog.models
    ]
    if only_ready:
        return [entry for entry in entries if entry["state"] == "READY"]
    for name, absences in catalog.absences.items():
        for each in absences:
            fields = {"version": each.version, "state": each.state, "reason": each.reason}
            entries.append({"name": name} | {key: text for key, text in fields.items() if text})
    known = {entry["name"] for entry in entries}
    on_disk = await catalog.control.names() if catalog.control else []
    entries += [{"name": name} for name in on_disk if name not in known]
    return sorted(entries, key=lambda entry: entry["name"])


async def load(catalog: Catalog, name: str, parameters: Mapping[str, object]) -> dict[str, Any]:
    control = _control(catalog)
    if others := parameters.keys() - {"config"}:
        raise BadRequestError(
            f"a load takes no parameter {listing(sorted(others))}, only config: put the model's "
            "files in the repository"
        )
    if not isinstance(config := parameters.get("config", ""), str):
        raise BadRequestError("the parameter config is not a string: send the JSON as text")
    await control.load(name, config or None)
    return {}


async def unload(catalog: Catalog, name: str, parameters: Mapping[str, object]) -> dict[str, Any]:
    control = _control(catalog)
    if not isinstance(members := parameters.get("unload_dependents", False), bool):
        raise BadRequestError("the parameter unload_dependents is not true or false")
    await control.unload(name, members=members)
    return {}


def _control(catalog: Catalog) -> Control:
    if catalog.stopping:
        raise UnavailableError("the server is stopping: send the request again")
    if not (catalog.control and catalog.control.explicit):
        raise UnavailableError(
            "this server loads and unloads no models on request: that takes --model-repository "
            "with --model-control-mode=explicit"
        )
    return catalog.control
