"""The models of one server, by the names and versions that callers use."""

from collections.abc import Iterable

from batchyard_api.problems import did_you_mean, listing, show
from batchyard_api.steps import Member
from batchyard_runtime.errors import NotFoundError, UnavailableError
from batchyard_runtime.model import Model


class Catalog:
    def __init__(self, models: Iterable[Model]) -> None:
        self.draining = False
        """The server still answers, but tells whoever asks that it is not ready."""
        self.stopping = False
        self.replace(models)

    def replace(self, models: Iterable[Model]) -> None:
        self.models = sorted(models, key=lambda model: (model.name, model.spec.version))
        # With no version given, the highest wins.
        self._by_name = {(m.name, version): m for m in self.models for version in ("", m.version)}

    @property
    def ready(self) -> bool:
        return not self.draining and all(model.ready for model in self.models)

    def is_ready(self, name: str, version: str) -> bool:
        model = self._by_name.get((name, version))
        return model is not None and model.ready and not self.draining

    def member(self, user: Model, member: Member) -> Model | None:
        """The model that one of `user`'s steps or calls names."""
        wanted = user.metadata.namespace, member.model
        named = [m for m in self.models if (m.metadata.namespace, m.metadata.name) == wanted]
        fitting = [model for model in named if member.accepts(model.spec.version)]
        return max(fitting, key=lambda model: model.spec.version, default=None)

    def versions(self, name: str) -> list[Model]:
        return [model for model in self.models if model.name == name]

    def find(self, name: str, version: str) -> Model:
        if model := self._by_name.get((name, version)):
            return model
        if versions := [model.version for model in self.versions(name)]:
            found = f"model {show(name)} has no version {show(version)}"
            raise NotFoundError(f"{found}, only {', '.join(versions)}: use that, or leave it out")
        names = list(dict.fromkeys(model.name for model in self.models))
        fix = did_you_mean(name, names, "use one of those")
        raise NotFoundError(f"there is no model {show(name)} here, only {listing(names)}: {fix}")

    def serving(self, name: str, version: str) -> Model:
        """The model, if it can take a request now."""
        model = self._by_name.get((name, version)) or self.find(name, version)
        if self.stopping:
            raise UnavailableError("the server is stopping: send the request again")
        if not model.loaded:
            raise UnavailableError(f"model {show(name)} is still loading: try again shortly")
        return model
