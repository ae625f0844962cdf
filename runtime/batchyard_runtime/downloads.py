"""Downloads from the Hugging Face Hub and over HTTPS. Each client loads only if it is needed."""

import glob
import logging
import posixpath
import re
import shutil
import tempfile
import urllib.parse
import urllib.request
from pathlib import Path

from batchyard_api.locations import Location

log = logging.getLogger(__name__)

_RETRIES = 3
_CHECK_NETWORK = "check that this machine or pod can reach it"


class FetchError(Exception):
    """Its arguments are what is wrong with the file, and the fix."""


def from_hub(at: Location, cache: Path | None, *, folder: bool = False) -> Path:
    import huggingface_hub
    from huggingface_hub import errors

    log.info("fetching %s", at)
    token = "if it is private or gated, set HF_TOKEN (in a pod, through source.secretName)"
    try:
        if folder:
            below = posixpath.join(glob.escape(at.path), "*")
            snapshot = huggingface_hub.snapshot_download(
                at.root, revision=at.revision, cache_dir=cache, allow_patterns=below
            )
            return Path(snapshot, at.path)
        found = huggingface_hub.hf_hub_download(
            at.root, at.path, revision=at.revision, cache_dir=cache
        )
    except errors.RepositoryNotFoundError:
        raise FetchError("is not in a repository open to you", f"check the name; {token}") from None
    except errors.RevisionNotFoundError:
        raise FetchError("names an unknown revision", "use a branch, a tag or a commit") from None
    except errors.RemoteEntryNotFoundError:
        raise FetchError("does not exist", "check the path in the repository") from None
    except Exception as error:  # those of the Hub's client, its HTTP library and its Xet library
        reason = _unsigned(error.__cause__ or error)
        raise FetchError(f"cannot be fetched ({reason})", f"{_CHECK_NETWORK}; {token}") from None
    return Path(found)


def from_web(at: Location, target: Path) -> None:
    """`target` appears whole or not at all."""
    import urllib3

    log.info("fetching %s", at)
    # It logs each URL that it retries or is redirected to, signature included.
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    url = urllib.parse.urlunsplit(("https", at.root, f"/{at.path}", at.query, ""))
    proxy = (
        None if urllib.request.proxy_bypass(at.root) else urllib.request.getproxies().get("https")
    )
    retries = urllib3.Retry(
        _RETRIES,
        other=0,
        redirect=False,
        backoff_factor=0.5,
        status_forcelist=[429, 500, 502, 503, 504],
    )
    timeout = urllib3.Timeout(connect=15, read=60)
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        urllib3.ProxyManager(proxy) if proxy else urllib3.PoolManager() as pool,
        tempfile.TemporaryDirectory(dir=target.parent) as scratch,
    ):
        try:
            for _ in range(10):
                response = pool.request(
                    "GET",
                    url,
                    redirect=False,
                    retries=retries,
                    timeout=timeout,
                    preload_content=False,
                )
                if not (moved := response.get_redirect_location()):
                    break
                response.close()
                url = urllib.parse.urljoin(url, moved)
                if not url.startswith("https://"):
                    raise FetchError(
                        "redirects to a URL that is not HTTPS", "use one that does not"
                    )
            if response.status != 200:
                fix = "check the URL, and that it needs no login and has not expired"
                raise FetchError(f"is answered with HTTP status {response.status}", fix)
            with Path(scratch, "part").open("wb") as file:
                shutil.copyfileobj(response, file, 2**20)
        except urllib3.exceptions.HTTPError as error:
            reason = _unsigned(getattr(error, "reason", None) or error)
            raise FetchError(f"cannot be fetched ({reason})", _CHECK_NETWORK) from None
        Path(scratch, "part").replace(target)


def _unsigned(error: object) -> str:
    """An error's text, without the queries of any URLs in it."""
    return " ".join(re.sub(r"\?\S+", "", str(error)).split())[:500]
