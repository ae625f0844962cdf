"""Model repositories: each model translated, and each ensemble fitted to its members."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from batchyard_api.problems import Problem, did_you_mean, show
from batchyard_runtime.triton import admitting, ensembles, folders, limits, models, translation
from batchyard_runtime.triton.models import ModelFiles, Options, Translated, Version
from batchyard_runtime.triton.rules import STEPS


def read(
    options: Options,
    names: Iterable[str] | None = None,
    *,
    kept: Callable[[str], Translated | None] = lambda _: None,
    overrides: Mapping[str, str] | None = None,
) -> dict[str, Translated]:
    """The named models, or all, and their members; members first. Raises an OSError.

    A model for which `kept` has an earlier translation is not read again.
    """
    on_disk = folders.models(options.repositories.folders)
    found: dict[str, Translated] = {}
    fresh: dict[str, list[str]] = {}
    waiting = list(on_disk if names is None else names)[::-1]
    while waiting:
        if (name := waiting.pop()) in found:
            continue
        if earlier := kept(name):
            found[name] = earlier
        elif name in on_disk:
            found[name] = _read(on_disk[name], options, (overrides or {}).get(name))
            fresh[name] = found[name].members
            waiting += fresh[name]
    order = [name for name in _members_first(fresh, found) if name in found]
    for name in order:
        if name in fresh and found[name].members and not found[name].invalid:
            _fit(found[name], found, on_disk, options)
    return {name: found[name] for name in (*order, *found)}


def _read(places: list[Path], options: Options, override: str | None) -> Translated:
    model = models.read(places[0], options, override)
    if places[1:]:
        found = f"the same name at {show(str(places[1]))}"
        model.add([Problem(("name",), found, "each model in one repository", "rename one")])
    return model


def _members_first(members: dict[str, list[str]], found: Mapping[str, Translated]) -> list[str]:
    """Ensembles that use themselves are given that problem."""
    while True:
        try:
            return list(TopologicalSorter(members).static_order())
        except CycleError as error:
            loop = error.args[1][:0:-1]
        for place, name in enumerate(loop):
            way = [*loop[place:], *loop[:place], name]
            steps = found[name].parsed.content.ensemble_scheduling.step
            path = (*STEPS, [step.model_name for step in steps].index(way[1]), "model_name")
            cycle, expected = " -> ".join(map(show, way)), "models that do not use themselves"
            found[name].add([Problem(path, f"a cycle: {cycle}", expected, "remove one use")])
            members = members | {name: []}


def _fit(
    model: Translated, found: Mapping[str, Translated], known: Iterable[str], options: Options
) -> None:
    members = _members(model, found, known, options)
    if not members:
        return
    specs, configs = [each.model.spec for each in members], [each.config for each in members]
    for number, draft in model.versions.items():
        model.add(ensembles.check_sizes(draft.config, configs))
        model.add(ensembles.check_streams(draft.model.spec, configs))
        if model.invalid:
            return
        keeps_rows = ensembles.keeps_rows(draft.model.spec, specs)
        spec = translation.spec(draft.config, number, draft.files, keeps_rows=keeps_rows)
        fitted = admitting.admit(model.name, spec)[0]
        assert fitted, "only its batching has changed since it was admitted"
        adapts, problems = ensembles.check_edges(draft.config, fitted.spec, specs)
        model.add(problems)
        if adapts:
            spec["adaptBatchAxis"] = True
            fitted = admitting.admit(model.name, spec)[0] or fitted
        model.versions[number] = replace(draft, spec=spec, model=fitted)


def _members(
    model: Translated, found: Mapping[str, Translated], known: Iterable[str], options: Options
) -> list[Version] | None:
    """Each step's member, unless the tensors of one are unknown."""
    steps, members = model.parsed.content.ensemble_scheduling.step, []
    for index, step in enumerate(steps):
        name, path = step.model_name, (*STEPS, index, "model_name")
        if not (member := found.get(name)):
            fix = did_you_mean(name, known, "add its folder to the repository")
            model.add([Problem(path, f"{show(name)}, which is not there", "a model's name", fix)])
            continue
        if member.invalid:
            found_, fix = f"{show(name)}, which is invalid", "see that model's own problems"
            model.add([Problem(path, found_, "a model that loads", fix)])
            continue
        if not member.served:
            model.add([limits.refusal(path, f"the member {show(name)}", "see what that one uses")])
        if not member.versions:
            continue
        # With no files at hand, any version may turn out to be there.
        unread = options.model_files is ModelFiles.UNREAD and not options.for_import
        guessing = unread and not member.has_version_folders
        if guessing and step.model_version > 0 and step.model_version not in member.versions:
            members.append(member.versions[max(member.versions)])
            continue
        version = ensembles.version_for(step, path[:-1], list(member.versions))
        if isinstance(version, Problem):
            model.add([version])
        else:
            members.append(member.versions[version])
    return members if len(members) == len(steps) else None
