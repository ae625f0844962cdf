"""Where a model's files are: the meaning of a `uri`."""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from batchyard_api.fields import OBJECT_NAME, Refusal
from batchyard_api.problems import did_you_mean, show

LOCAL = "local"
SCHEMES = {
    "https": "https://host/path/model.onnx",
    "hf": "hf://owner/repository[@revision]/path/model.onnx",
    "pvc": "pvc://claim/path",
    "configmap": "configmap://name[/key]",
}
_NOT_SERVED = ("s3", "gs", "az", "oci")
_FORMS = f"{', '.join(SCHEMES.values())}, or a local path"
_HUB_PATH = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([^/]+))?(?:/(.*))?", re.ASCII)
_CONFIGMAP_KEY = re.compile(r"[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Location:
    scheme: str
    root: str = ""
    """The host, Hub repository, claim or ConfigMap."""
    path: str = ""
    revision: str | None = None
    query: str = ""

    @property
    def volume(self) -> str | None:
        """What has to be mounted to read this location, such as `pvc://models`."""
        return f"{self.scheme}://{self.root}" if self.scheme in ("pvc", "configmap") else None

    def __str__(self) -> str:
        """The URI without its query, which may hold a signature."""
        if self.scheme == LOCAL:
            return self.path
        revision = f"@{self.revision}" if self.revision else ""
        return f"{self.scheme}://{self.root}{revision}/{self.path}".removesuffix("/")


def parse(uri: str) -> Location:
    found = show(re.sub(r"(?<=://)[^/]*@|\?.*", "", uri))
    if not uri or uri != uri.strip() or not uri.isprintable():
        raise Refusal(_FORMS, "write the URI on one line, with no space around it", found)
    scheme, separator, rest = uri.partition("://")
    if not separator:
        if (start := re.match(r"(\w+):", uri)) and start[1] in SCHEMES:
            raise Refusal(SCHEMES[start[1]], f"start it with {start[1]}://", found)
        return Location(LOCAL, path=uri)
    if scheme not in SCHEMES:
        raise Refusal(_FORMS, _other_scheme(scheme), found)
    try:
        return _https(uri) if scheme == "https" else _named(scheme, rest)
    except ValueError as error:
        raise Refusal(SCHEMES[scheme], str(error), found) from None


def stays_inside(path: str) -> bool:
    """Whether `path` names a file below the folder that it is relative to."""
    parts = path.split("/")
    return (
        path.isprintable() and bool(parts[0]) and ".." not in parts and parts[-1] not in ("", ".")
    )


def _other_scheme(scheme: str) -> str:
    if scheme in _NOT_SERVED:
        return f"{scheme}:// is not supported; use an https:// URL or copy the model to a volume"
    if scheme == "http":
        return "use https://, so that nobody can swap the model on its way"
    if scheme == "file":
        return "write the path without file://"
    return did_you_mean(scheme, SCHEMES, "use one of those forms")


def _https(uri: str) -> Location:
    try:
        url = urlsplit(uri)
        reachable = url.hostname and url.port != 0
    except ValueError:
        reachable = False
    if not reachable:
        raise ValueError("name a host, and a port from 1 to 65535 if any")
    if url.username is not None:
        raise ValueError("remove the user and password: whoever can read the model would see them")
    return Location("https", url.netloc, url.path.removeprefix("/"), query=url.query)


def _named(scheme: str, rest: str) -> Location:
    if ".." in rest.split("/"):
        raise ValueError('remove ".." from the path')
    if scheme == "hf":
        match = _HUB_PATH.fullmatch(rest)
        if not match:
            raise ValueError("name both the owner and the repository")
        repository, revision, path = match.groups("")
        if pasted := re.fullmatch(r"(?:blob|resolve|tree)/main/(.*)", path):
            raise ValueError(f"did you mean {show(f'hf://{repository}/{pasted[1]}')}?")
        return Location(scheme, repository, path.strip("/"), revision or None)
    name, _, path = rest.partition("/")
    if not OBJECT_NAME.fullmatch(name):
        raise ValueError("start with the object's name: lower-case letters, digits, - and .")
    if scheme == "configmap" and not _CONFIGMAP_KEY.fullmatch(path):
        raise ValueError("a ConfigMap has no folders; name one of its keys, or none")
    return Location(scheme, name, path.strip("/"))
