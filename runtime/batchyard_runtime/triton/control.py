"""Keeps a catalog in step with model repositories: at the start, on request, or by polling.

A change is all or nothing. The new models, and new copies of the ensembles that use them, load
beside the old ones and take over in one step; the old ones then finish what they have taken.
"""

import asyncio
import logging
from collections.abc import Coroutine, Iterable, Mapping
from dataclasses import replace
from typing import Any

from batchyard_api.problems import did_you_mean, show
from batchyard_runtime import loading
from batchyard_runtime.background import in_thread
from batchyard_runtime.catalog import Absence, Catalog
from batchyard_runtime.errors import (
    BadRequestError,
    LoadError,
    NotFoundError,
    ServingError,
    StartError,
    UnavailableError,
    unexpected,
)
from batchyard_runtime.findings import exit_code
from batchyard_runtime.model import Model
from batchyard_runtime.settings import ControlMode, Device, Repositories, Settings
from batchyard_runtime.triton import ensembles, folders, placement, repository, wording
from batchyard_runtime.triton.models import Options, Translated

log = logging.getLogger(__name__)

_UNAVAILABLE = "UNAVAILABLE"


class _NotLoadedError(Exception):
    def __init__(self, model: Translated) -> None:
        super().__init__(f"model {show(model.name)} failed to load: {_reason(model)}")
        self.model = model


class Controller:
    def __init__(self, catalog: Catalog, settings: Settings, repositories: Repositories) -> None:
        self.explicit = repositories.mode is ControlMode.EXPLICIT
        self._catalog, self._repositories = catalog, repositories
        self._settings = replace(settings, open_calls=True)
        self._options = Options(repositories, auto_takes_gpu=settings.device is not Device.CPU)
        self._loaded: dict[str, Translated] = {}
        """Members before the ensembles that use them."""
        self._asked_for: set[str] = set()
        """Loaded for their own sake, and not just as members."""
        self._overrides: dict[str, str] = {}
        self._changing = asyncio.Lock()
        self._changes: set[asyncio.Task[Any]] = set()
        self._retiring: asyncio.Task[None] | None = None
        catalog.control, catalog.starting = self, True

    async def names(self) -> list[str]:
        return list(await in_thread(lambda: folders.models(self._repositories.folders)))

    async def start(self) -> None:
        """Raises a StartError."""
        async with self._changing:
            try:
                known = await self.names()
                names = self._first_names(known)
                found = await in_thread(lambda: repository.read(self._options, names))
            except OSError as error:
                raise StartError(f"cannot read the model repository: {error}") from None
            findings = [each for model in found.values() for each in model.findings]
            if (code := exit_code(findings)) and self._repositories.exit_on_error:
                texts = [each.as_text() for each in findings if each.kind != "warning"]
                hint = "Nothing is served. To serve the other models, pass --exit-on-error=false"
                raise StartError("\n\n".join([*texts, hint]), code)
            for model in found.values():
                self._note(model, "LOADING")
            for model in found.values():
                try:
                    await self._install([model])
                except _NotLoadedError as error:
                    if self._repositories.exit_on_error:
                        raise StartError(str(error)) from None
                    log.error("%s", error)
                    self._note(model, _UNAVAILABLE, _reason(model))
            self._asked_for.update(self._loaded.keys() & names)
        self._catalog.starting = False
        if self._repositories.mode is ControlMode.POLL:
            self._detach(self._poll(found))

    def _first_names(self, known: list[str]) -> list[str]:
        wanted = self._repositories.load_models
        if not self.explicit or "*" in wanted:
            if not known:
                log.warning("the repository has no models: each needs a folder of its own")
            return known
        for name in set(wanted).difference(known):
            if self._repositories.exit_on_error:
                raise StartError(f"--load-model: {_unknown(name, known)}")
            log.error("--load-model: %s", _unknown(name, known))
            self._catalog.absences[name] = [Absence("", _UNAVAILABLE, "it is in no repository")]
        return list(wanted)

    async def load(self, name: str, config: str | None) -> None:
        await asyncio.shield(self._detach(self._load(name, config)))

    async def unload(self, name: str, *, members: bool) -> None:
        await asyncio.shield(self._detach(self._unload(name, members)))

    async def stop(self) -> None:
        """Give up what is being loaded, and let what was replaced finish."""
        for task in self._changes:
            task.cancel()
        await asyncio.gather(*self._changes, return_exceptions=True)
        if self._retiring:
            await self._retiring

    def _detach(self, change: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """A change goes on if its caller hangs up."""

        async def run() -> None:
            try:
                await change
            except asyncio.CancelledError:
                raise UnavailableError("the server is stopping: send the request again") from None

        def ended(task: asyncio.Task[None]) -> None:
            self._changes.discard(task)
            # Its caller may be gone.
            error = None if task.cancelled() else task.exception()
            if error and not isinstance(error, ServingError):
                log.error("a change of models failed unexpectedly", exc_info=error)

        self._changes.add(task := asyncio.create_task(run()))
        task.add_done_callback(ended)
        return task

    async def _load(self, name: str, config: str | None, *, awaited: bool = False) -> None:
        async with self._changing:
            overrides = {n: text for n, text in {**self._overrides, name: config}.items() if text}
            fresh = await in_thread(lambda: self._plan(name, overrides))
            if name not in fresh:
                raise NotFoundError(_unknown(name, await self.names()))
            new = [model for model in fresh.values() if model.name not in self._loaded]
            for model in new:
                self._note(model, "LOADING", awaited=awaited)
            try:
                await self._install(list(fresh.values()))
            except _NotLoadedError as error:
                message = str(error)
                if error.model.name != name:
                    message = f"nothing was changed for model {show(name)}, because {message}"
                log.error("%s", message)
                for model in new:
                    self._note(model, _UNAVAILABLE, _reason(model) or message, awaited=awaited)
                raise BadRequestError(message) from None
            self._overrides = overrides
            self._asked_for.add(name)

    def _plan(self, name: str, overrides: Mapping[str, str]) -> dict[str, Translated]:
        """What must load with `name`: members that are new or changed, and all that use those."""
        renewed = {name}

        def kept(other: str) -> Translated | None:
            model = self._loaded.get(other)
            return model if model and other not in renewed and not _has_changed(model) else None

        while True:
            renewed |= self._users(renewed)
            found = repository.read(self._options, renewed, kept=kept, overrides=overrides)
            fresh = {n: model for n, model in found.items() if model is not self._loaded.get(n)}
            if self._users(fresh) <= renewed:
                return fresh
            renewed |= fresh.keys()

    def _users(self, names: Iterable[str]) -> set[str]:
        """The loaded ensembles that use any of `names`, however deep."""
        used, users = set(names), set[str]()
        for name, model in self._loaded.items():
            if not used.isdisjoint(model.members):
                used.add(name)
                users.add(name)
        return users

    async def _install(self, fresh: list[Translated]) -> None:
        """`fresh` has members first."""
        names = {each.name for each in fresh}
        for each in fresh:
            if each.served:
                each.add(ensembles.check_loaded(each.parsed.content, {*names, *self._loaded}))
            for finding in each.findings if each.served else ():
                log.warning("%s: %s", each.name, finding)
        if unserved := next((each for each in fresh if not each.served), None):
            raise _NotLoadedError(unserved)
        staying = [model for model in self._catalog.models if model.name not in names]
        made: list[Model] = []
        try:
            for each in fresh:
                for version in each.versions.values():
                    made.append(Model(version.model, each.folder, version.config))
                    await self._start(made[-1], each, Catalog([*staying, *made]))
        except BaseException:
            await asyncio.gather(*(model.close() for model in made))
            raise
        # An ensemble whose folder is gone cannot be made anew, so it leaves with its old members.
        leaving = self._leaving(names | self._users(names))
        self._catalog.replace([*(model for model in staying if model not in leaving), *made])
        for model in leaving:
            self._loaded.pop(model.name, None)
        for each in fresh:
            self._loaded[each.name] = each
            self._catalog.absences.pop(each.name, None)
        self._retire(leaving)

    async def _start(self, model: Model, source: Translated, members: Catalog) -> None:
        config, settings = source.versions[model.spec.version].config, self._settings
        if settings.device is None and placement.is_auto(config):
            settings = replace(settings, device=Device.AUTO)
        try:
            await loading.load(model, self._catalog, settings, members=members)
        except LoadError as error:
            problems = (wording.reworded(p, config, source.parsed.content) for p in error.problems)
            source.add(replace(each, warning=False) for each in problems)
            raise _NotLoadedError(source) from None
        except Exception as error:
            source.add([unexpected(model.name, error)])
            raise _NotLoadedError(source) from None

    async def _unload(self, name: str, members: bool) -> None:
        async with self._changing:
            going = {name} | self._users([name])
            for other in reversed(self._loaded) if members else ():
                users = {n for n, model in self._loaded.items() if other in model.members}
                if users and users <= going and other not in self._asked_for:
                    going.add(other)
            leaving = self._leaving(going)
            self._catalog.replace(m for m in self._catalog.models if m.name not in going)
            self._asked_for -= going
            notes = {}
            for each in going:
                self._overrides.pop(each, None)
                if model := self._loaded.pop(each, None):
                    notes[each] = self._note(model, "UNLOADING", awaited=False)
                elif each in self._catalog.absences:
                    notes[each] = self._catalog.absences[each]
            retiring = self._retire(leaving)
        await asyncio.shield(retiring)
        for each, note in notes.items():
            note[:] = [Absence(old.version, _UNAVAILABLE, "unloaded", False) for old in note]
            log.info("%s: unloaded", each)

    def _leaving(self, names: set[str]) -> list[Model]:
        """Ensembles before their members."""
        order = [name for name in reversed(self._loaded) if name in names]
        return [model for name in order for model in self._catalog.versions(name)]

    def _retire(self, leaving: list[Model]) -> asyncio.Task[None]:
        async def retire(earlier: asyncio.Task[None] | None) -> None:
            clock = asyncio.get_running_loop().time
            deadline = clock() + self._settings.exit_timeout
            # An ensemble that was replaced earlier may have a step left for one of these.
            if earlier:
                await earlier
            while clock() < deadline and not all(model.idle for model in leaving):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            await asyncio.gather(*(model.close() for model in leaving))

        self._retiring = asyncio.create_task(retire(self._retiring))
        return self._retiring

    def _note(
        self, model: Translated, state: str, reason: str = "", *, awaited: bool = True
    ) -> list[Absence]:
        versions = list(map(str, model.versions)) or [""]
        notes = [Absence(version, state, reason, awaited) for version in versions]
        self._catalog.absences[model.name] = notes
        return notes

    async def _poll(self, first: Mapping[str, Translated]) -> None:
        tried = {name: model.fingerprint for name, model in first.items()}

        def look() -> dict[str, int]:
            on_disk = folders.models(self._repositories.folders)
            return {name: folders.fingerprint(places[0]) for name, places in on_disk.items()}

        while True:
            await asyncio.sleep(self._repositories.poll_seconds)
            try:
                now = await in_thread(look)
            except OSError as error:
                log.error("cannot read the model repository: %s", error)
                continue
            for name in tried.keys() - now.keys():
                await self._unload(name, False)
                self._catalog.absences.pop(name, None)
            changed = [name for name in now if now[name] != tried.get(name)]
            # What did not load may have lacked only a member.
            for name in dict.fromkeys([*changed, *(self._catalog.absences if changed else ())]):
                if name in self._loaded and self._loaded[name].fingerprint == now.get(name):
                    continue
                try:
                    await self._load(name, None, awaited=True)
                except (ServingError, OSError) as error:
                    log.debug("%s is tried again when its files change: %s", name, error)
            tried = now


def _has_changed(model: Translated) -> bool:
    return model.folder.is_dir() and folders.fingerprint(model.folder) != model.fingerprint


def _reason(model: Translated) -> str:
    return "\n".join(str(each) for each in model.findings if each.kind != "warning")


def _unknown(name: str, known: list[str]) -> str:
    fix = did_you_mean(name, known, "add its folder")
    return f"there is no model {show(name)} in the repository: {fix}"
