"""A revision: everything about a model that needs new pods when it changes."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from batchyard_api.resource import InferenceModel

_LENGTH = 8


def config(model: InferenceModel) -> dict[str, Any]:
    """The manifest that the revision's pods serve.

    Defaults are left out, so that spelling one out, or a release that adds a field, rolls nothing.
    """
    spec = model.spec.model_dump(mode="json", exclude_defaults=True, exclude={"replicas"})
    if spec.get("modelName") == model.metadata.name:
        del spec["modelName"]
    return {
        "apiVersion": model.api_version,
        "kind": model.kind,
        "metadata": {"name": model.metadata.name},
        "spec": spec,
    }


def name(model: InferenceModel, config_maps: Mapping[str, Mapping[str, bytes]]) -> str:
    """The revision's hash. `config_maps` holds the files of each ConfigMap that `source` names."""
    contents = {
        config_map: {key: hashlib.sha256(data).hexdigest() for key, data in files.items()}
        for config_map, files in config_maps.items()
    }
    text = json.dumps([config(model)["spec"], contents], sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:_LENGTH]
