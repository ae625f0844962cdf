"""Finds a model's files: on this machine, on a mounted volume, or by downloading them."""

import hashlib
import os
import posixpath
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from batchyard_api import locations
from batchyard_api.locations import LOCAL, MODEL_FILE, Location
from batchyard_api.problems import FieldPath, Problem, listing, printable, show
from batchyard_api.resource import Source
from batchyard_runtime import downloads
from batchyard_runtime.downloads import FetchError
from batchyard_runtime.errors import LoadError
from batchyard_runtime.settings import Storage

_SOURCE = ("spec", "source")


class Folder:
    """A model's file and what lies beside it. Each method raises a LoadError."""

    def __init__(self, source: Source, base: Path, storage: Storage) -> None:
        """`base` is the manifest's folder."""
        self._source, self._base, self._storage = source, base, storage
        self.location = locations.parse(source.uri)
        self._extras: dict[str, Path] = {}

    def model(self) -> Path:
        """Fetch the model file, and those that `source.files` lays beside it."""
        if self._is_folder(self.location):
            self.location = replace(
                self.location, path=posixpath.join(self.location.path, MODEL_FILE)
            )
        expected = f"an ONNX file, or a folder that holds {MODEL_FILE}"
        path = self._fetch(self.location, (*_SOURCE, "uri"), expected, self._source.sha256)
        for index, file in enumerate(self._source.files):
            at, field = locations.parse(file.uri), (*_SOURCE, "files", index, "uri")
            self._extras[posixpath.normpath(file.path)] = self._fetch(
                at, field, "a file", file.sha256
            )
        return path

    def beside(self, name: str, field: FieldPath, expected: str) -> Path:
        name = posixpath.normpath(name)
        if name in self._extras:
            return self._extras[name]
        step = quote(name) if self.location.scheme == "https" else name
        path = posixpath.join(posixpath.dirname(self.location.path), step)
        return self._fetch(replace(self.location, path=path), field, expected, None)

    def _is_folder(self, location: Location) -> bool:
        if location.scheme == "https":
            return not posixpath.basename(location.path)
        if location.scheme == "hf":
            return not location.path.endswith(".onnx")
        root = self._root(location)
        return root is not None and os.path.isdir(root / location.path)  # noqa: PTH112 (never raises)

    def _root(self, location: Location) -> Path | None:
        return (
            self._base
            if location.scheme == LOCAL
            else self._storage.mounts.get(location.volume or "")
        )

    def _fetch(self, at: Location, field: FieldPath, expected: str, sha256: str | None) -> Path:
        try:
            path = self._obtain(at, sha256)
            actual = sha256 and _digest(path)
        except (FetchError, OSError) as error:
            why, fix = error.args if isinstance(error, FetchError) else _os_fault(error)
            found = f"that {show(str(at))} {printable(why)}"
            raise LoadError(Problem(field, found, expected, fix)) from None
        if actual != sha256:
            found = f"that {show(str(at))} has the SHA-256 {actual}"
            fix = "restore the file; or, if it was meant to change, write its new digest"
            raise LoadError(Problem((*field[:-1], "sha256"), found, str(sha256), fix))
        return path

    def _obtain(self, at: Location, sha256: str | None) -> Path:
        if at.scheme == "hf":
            return downloads.from_hub(at, self._storage.cache and self._storage.cache / "hub")
        if at.scheme == "https":
            target = _cache(self._storage, "https", f"{at}?{at.query}")
            if not (sha256 and target.is_file() and _digest(target) == sha256):
                downloads.from_web(at, target)
            return target
        root = self._root(at)
        if root is None:
            raise FetchError(
                "is on a cluster", f"pass --mount {at.volume}=FOLDER with a copy of it"
            )
        path = root / at.path
        if not path.is_file():
            nearest = next(folder for folder in path.absolute().parents if folder.is_dir())
            names = sorted(each.name for each in nearest.iterdir() if each.name[0] != ".")
            why = "is not a file" if path.exists() else "does not exist"
            fix = f"put it there, or correct the path; the nearest folder holds {listing(names)}"
            raise FetchError(why, fix)
        path.open("rb").close()
        return path


def side_by_side(model: Path, weights: dict[str, Path], storage: Storage) -> Path:
    """The model in one real folder with its weights: ONNX Runtime follows no link out of it."""
    home = model.resolve().parent
    if all(path.resolve() == home / name for name, path in weights.items()):
        return model.resolve()
    files = {".model.onnx": model, **weights}
    folder = _cache(storage, "models", repr({name: path.resolve() for name, path in files.items()}))
    for name, path in files.items():
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            part = Path(scratch, "part")
            try:
                part.hardlink_to(path.resolve())
            except OSError:  # on another filesystem
                shutil.copyfile(path, part)
            part.replace(target)
    return folder / ".model.onnx"


def _cache(storage: Storage, kind: str, key: str) -> Path:
    users = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    root = storage.cache or users.expanduser() / "batchyard"
    return root / kind / hashlib.sha256(key.encode()).hexdigest()[:32]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _os_fault(error: OSError) -> tuple[str, str]:
    fix = "check the permissions (pods do not run as root) and the free space"
    return f"cannot be read or stored ({error})", fix
