"""One model folder, from its files to an InferenceModel for each version."""

import os
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path

from batchyard_api import locations
from batchyard_api.manifests import UnreadableError
from batchyard_api.problems import Problem, listing, show
from batchyard_api.resource import ENSEMBLE, ONNX, PYTHON, InferenceModel
from batchyard_runtime import loading
from batchyard_runtime.errors import LoadError
from batchyard_runtime.findings import INVALID, Finding, InCode, Unsupported, exit_code
from batchyard_runtime.settings import ControlMode, Repositories, Storage
from batchyard_runtime.triton import (
    admitting,
    backends,
    completion,
    folders,
    limits,
    pbtxt,
    placement,
    rules,
    translation,
    wording,
)
from batchyard_runtime.triton.pbtxt import Config, Parsed
from batchyard_runtime.triton.translation import Fields, Files

_MOST_AT_ONCE = 100


class ModelFiles(Enum):
    NEEDED = auto()
    IF_PRESENT = auto()
    UNREAD = auto()


@dataclass(frozen=True)
class Options:
    repositories: Repositories
    model_files: ModelFiles = ModelFiles.NEEDED
    auto_takes_gpu: bool = False
    for_import: bool = False
    """Whether what only the files could tell is a fault, and not just left unchecked."""


@dataclass(frozen=True)
class Version:
    config: Config
    """Completed from this version's model file."""
    files: Files
    spec: Fields
    model: InferenceModel


@dataclass(eq=False)
class Translated:
    name: str
    folder: Path
    file: Path
    parsed: Parsed = field(default_factory=pbtxt.empty)
    findings: list[Finding] = field(default_factory=list)
    versions: dict[int, Version] = field(default_factory=dict)
    """A model that is not served may have some too, to check its ensembles against."""
    has_version_folders: bool = False
    fingerprint: int = 0

    @property
    def members(self) -> list[str]:
        steps = self.parsed.content.ensemble_scheduling.step
        return list(dict.fromkeys(step.model_name for step in steps))

    @property
    def served(self) -> bool:
        return not exit_code(self.findings)

    @property
    def invalid(self) -> bool:
        return exit_code(self.findings) == INVALID

    def add(self, problems: Iterable[Problem], line: int | None = None) -> None:
        # Versions share a config, and so most of their problems.
        known, errors = dict.fromkeys(self.findings), 0
        for problem in problems:
            file, at = self.file, line or self.parsed.line_of(problem.path)
            if isinstance(problem, InCode):
                file, at = self.folder / os.path.relpath(problem.file, self.folder), problem.line
            known[Finding(file, at, self.name, problem)] = None
            if (errors := errors + (not problem.warning)) >= _MOST_AT_ONCE:
                break
        self.findings = list(known)


def read(folder: Path, options: Options, override: str | None = None) -> Translated:
    """An ensemble is not yet checked against its members. `override` is a config in JSON."""
    model = Translated(folder.name, folder, folder / folders.CONFIG)
    try:
        if options.repositories.mode is not ControlMode.NONE:
            model.fingerprint = folders.fingerprint(folder)
        model.file = folders.config_file(folder, options.repositories.config_name)
        if override:
            model.parsed = pbtxt.read_json(override)
        elif model.file.is_file():
            with model.file.open("rb") as stream:
                model.parsed = pbtxt.read(stream.read(pbtxt.LARGEST_FILE + 1))
        _translate(model, options)
    except UnreadableError as error:
        model.add([error.problem], error.line)
    except OSError as error:
        found = f"that {show(str(error.filename))} cannot be read ({error.strerror})"
        model.add([Problem((), found, "a model's files", "check the name and the permissions")])
    return model


def _translate(model: Translated, options: Options) -> None:
    config, present = model.parsed.content, folders.versions(model.folder)
    model.has_version_folders = bool(present)
    chosen = folders.selected(config, present)
    sample = model.folder / str((chosen or present or [1])[-1])
    names = [each.name for each in sample.iterdir()] if present else []
    config.backend = backends.detect(config, model.name, names)
    unstated = not (
        config.backend
        or config.platform
        or config.WhichOneof("scheduling_choice") == "ensemble_scheduling"
    )
    if (
        unstated
        and not present
        and options.model_files is ModelFiles.UNREAD
        and config.ListFields()
    ):
        config.backend = PYTHON
        model.add([limits.notice(("backend",), "no backend", "taken to be python")])
    model.add(backends.check(config))
    model.add(placement.check(config))
    # Before any of the model's code runs, and again once that has completed the config.
    model.add(p for p in rules.check(config, model.name) if not _awaits_completion(p, model))
    for number in _versions(model, present, chosen, options) if not model.invalid else ():
        try:
            _version(model, number, options)
        except LoadError as error:
            model.add(wording.reworded(problem, config) for problem in error.problems)
    _add_repeats(model)


def _awaits_completion(problem: Problem, model: Translated) -> bool:
    open_ = not model.parsed.states("max_batch_size") and not model.parsed.content.output
    return open_ and problem.path[-1] == "preferred_batch_size"


def _add_repeats(model: Translated) -> None:
    """A repeated key in a step is the fault if the graph is broken, and else only a warning."""
    in_steps = [repeat for repeat in model.parsed.repeats if repeat[1].path[:2] == rules.STEPS]
    fatal = bool(in_steps) and model.invalid and not model.versions
    if fatal:
        symptoms = ("which nothing writes", "which nothing reads", "which no step reads", "a dead")
        model.findings = [
            each for each in model.findings if not any(s in each.problem.found for s in symptoms)
        ]
    for line, problem in model.parsed.repeats[:_MOST_AT_ONCE]:
        if problem.path[:2] == rules.STEPS:
            problem = replace(wording.naming_step(problem, model.parsed.content), warning=not fatal)
        model.add([problem], line)


def _versions(
    model: Translated, present: list[int], chosen: list[int], options: Options
) -> list[int]:
    config, path = model.parsed.content, ("version_policy",)
    listed = sorted({each for each in config.version_policy.specific.versions if each > 0})
    if not present:
        # Git keeps no empty folder, and an ensemble's has nothing to hold.
        excused = config.platform == ENSEMBLE or options.model_files is not ModelFiles.NEEDED
        if options.model_files is not ModelFiles.UNREAD:
            found = "no version folder" + f", so {listed or [1]} is assumed" * excused
            fix = f"make {show(str(model.folder / '1'))}, for the model file if there is one"
            model.add([Problem(path, found, "a folder named by a number", fix, warning=excused)])
        return listed or [1] if excused else []
    if missing := [each for each in listed if each not in present] or not chosen:
        found = f"no folder for {missing}" if listed else "a policy that selects no version"
        fix = "add the version, or change the policy"
        model.add([Problem(path, found, f"some of {present}", fix, warning=bool(chosen))])
    if 0 in chosen:
        model.add([limits.refusal(path, "version 0", "number the folders from 1")])
    return [each for each in chosen if each]


def _version(model: Translated, number: int, options: Options) -> None:
    config = deepcopy(model.parsed.content)
    format_, files, look = backends.format_of(config), Files(str(model.folder.absolute())), False
    if format_ in (ONNX, PYTHON):
        entry = f"{number}/{backends.file_name(config)}"
        if format_ == ONNX and (model.folder / entry).is_dir():
            entry += "/model.onnx"
        if not locations.stays_inside(entry):
            what = "a model file outside the version's folder"
            model.add([limits.refusal(("default_model_filename",), what, "move it, or link to it")])
            return
        files, present = replace(files, entry=entry), (model.folder / entry).is_file()
        look = _reads_files(options, present)
        if look:
            files = _complete(model, config, files, options)
    model.add(
        p for p in rules.check(config, model.name) if look or not _awaits_completion(p, model)
    )
    if model.invalid:
        return
    model.add(limits.check(config))
    if not (config.input and config.output):
        model.add(_no_tensors(config, options, looked=look) if model.served else ())
        return
    spec = translation.spec(config, number, files, auto_takes_gpu=options.auto_takes_gpu)
    admitted, problems = admitting.admit(model.name, spec)
    # What a model that is not served lacks besides is of no interest, unless it is a fault.
    if not model.served:
        problems = [each for each in problems if not isinstance(each, Unsupported)]
    model.add(wording.reworded(problem, config) for problem in problems)
    if admitted:
        model.versions[number] = Version(config, files, spec, admitted)
    if (
        admitted
        and model.served
        and (look or (format_ == ENSEMBLE and _reads_files(options, False)))
    ):
        try:
            loading.check_files(admitted.spec, model.folder, Storage())
        except LoadError as error:
            model.add([wording.reworded(problem, config) for problem in error.problems])


def _reads_files(options: Options, present: bool) -> bool:
    wish = options.model_files
    return wish is ModelFiles.NEEDED or (wish is ModelFiles.IF_PRESENT and present)


def _complete(model: Translated, config: Config, files: Files, options: Options) -> Files:
    """Raises a LoadError."""
    settings, path = options.repositories, model.folder / str(files.entry)
    stated = model.parsed.states("max_batch_size")
    if not path.is_file():
        held = sorted(each.name for each in path.parent.glob("[!.]*"))
        fix = f"put it there, or name the file in default_model_filename; there is {listing(held)}"
        found = f"that {show(files.entry)} does not exist"
        raise LoadError(Problem(("spec", "source"), found, "the model file", fix))
    if config.backend == PYTHON:
        if settings.auto_complete:
            zero = stated and not config.max_batch_size
            model.add(
                completion.from_code(
                    config,
                    path,
                    model.folder,
                    never_batch=zero,
                    auto_takes_gpu=options.auto_takes_gpu,
                )
            )
        return files

    from batchyard_runtime.backends.onnx import files as onnx_files

    signature = onnx_files.signature_of(path)
    if settings.auto_complete:
        size = 0 if stated else settings.default_max_batch_size
        model.add(completion.from_graph(config, signature, size))
    return replace(files, signature=signature)


def _no_tensors(config: Config, options: Options, *, looked: bool) -> list[Problem]:
    side = "output" if config.input else "input"
    if not options.repositories.auto_complete:
        fix = "list them, or let auto-complete run"
        return [Problem((side,), "nothing", f"each {side}, as auto-complete is off", fix)]
    if looked:
        return [limits.refusal((side,), f"a model with no {side}", "declare one")]
    found, expected = "nothing, and the model file was not read", f"the {side}s, from either"
    unread = options.model_files is ModelFiles.UNREAD
    fix = "leave out --config-only" if unread else "put the model file in its folder"
    return [Problem((side,), found, expected, fix, warning=not options.for_import)]
