"""The operator's copy of the models and of their objects, kept by watches, lists and writes.

The three can arrive in any order, so the higher resourceVersion always wins.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from batchyard_operator import drift
from batchyard_operator.objects import (
    CONFIG_MAP,
    MODEL,
    MODEL_LABEL,
    POD,
    Kind,
    ModelKey,
    Object,
    Ref,
    controller,
    dig,
    version_of,
)
from batchyard_operator.observed import Observed


@dataclass(frozen=True)
class _Entry:
    version: int
    model: ModelKey | None
    """None for an object that is gone, so that older news of it is not believed."""


class Store:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, Ref], _Entry] = {}
        self._listed_at: dict[Kind, int] = {}
        self._by_model: dict[ModelKey, dict[Ref, Object]] = {}

    def models(self) -> list[ModelKey]:
        return [key for key, refs in self._by_model.items() if Ref(MODEL, key.name) in refs]

    def observe(self, key: ModelKey) -> Observed | None:
        objects = dict(self._by_model.get(key, {}))
        model = objects.pop(Ref(MODEL, key.name), None)
        pods = [objects.pop(ref) for ref in list(objects) if ref.kind == POD]
        return Observed(model, objects, pods) if model else None

    def put(self, kind: Kind, item: Object, *, gone: bool = False) -> set[ModelKey]:
        """Take in news of an object, and return the models that it concerns."""
        metadata = item["metadata"]
        ref, version = Ref(kind, metadata["name"]), version_of(item)
        place, model = (metadata["namespace"], ref), _model_of(kind, item)
        if known := self._entries.get(place):
            if version < known.version or (version == known.version and not gone):
                return set()
        elif model is None or version <= self._listed_at.get(kind, 0):
            return set()
        concerned = {model, self._forget(place)}
        self._entries[place] = _Entry(version, None if gone else model)
        if model and not gone:
            self._by_model.setdefault(model, {})[ref] = slim(kind, item)
        return {key for key in concerned if key}

    def replace(self, kind: Kind, items: Iterable[Object], version: int) -> None:
        """Take in a whole list. A watch that was cut off never tells of what went meanwhile."""
        # Versions go back only when the cluster was restored from a backup.
        rewound = version < self._listed_at.pop(kind, 0)
        for place, entry in list(self._entries.items()):
            if place[1].kind == kind and (entry.version <= version or rewound):
                self._forget(place)
        for item in items:
            self.put(kind, item)
        self._listed_at[kind] = version

    def _forget(self, place: tuple[str, Ref]) -> ModelKey | None:
        entry = self._entries.pop(place, None)
        if entry is None or entry.model is None:
            return None
        del self._by_model[entry.model][place[1]]
        if not self._by_model[entry.model]:
            del self._by_model[entry.model]
        return entry.model


def _model_of(kind: Kind, item: Object) -> ModelKey | None:
    metadata = item["metadata"]
    if kind == MODEL:
        return ModelKey(metadata["namespace"], metadata["name"])
    label = dig(metadata, "labels", MODEL_LABEL)
    return ModelKey(metadata["namespace"], controller(item).get("name", label)) if label else None


def slim(kind: Kind, item: Object) -> Object:
    """`item` without the bulk that no plan reads, such as the model files in a ConfigMap."""
    metadata = item["metadata"] | {"managedFields": [] if kind == MODEL else drift.editors(item)}
    metadata.pop("annotations", None)
    bulk = {CONFIG_MAP: ("data", "binaryData"), POD: ("spec",)}.get(kind, ())
    kept = {key: value for key, value in item.items() if key not in bulk}
    return kept | kind.header() | {"metadata": metadata}
