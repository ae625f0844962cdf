"""Where a model's files come from."""

import hashlib
import logging

import huggingface_hub
import pytest

from batchyard_runtime.errors import LoadError
from batchyard_runtime.settings import Storage
from tests.runtime.test_onnx_files import doubles, matmul, with_weights_beside
from tests.support.manifests import write
from tests.support.servers import load
from tests.support.web import reply


@pytest.fixture
def at(tmp_path):
    """Puts a model with external weights in site/net, and writes manifests elsewhere."""
    with_weights_beside(tmp_path / "site/net")

    def manifest(uri, **source):
        path = write(tmp_path / "elsewhere", matmul(), source={"uri": uri, **source})
        (path.parent / "model.onnx").unlink()
        return path

    return manifest


@pytest.mark.parametrize(
    "uri", ["../site/net", "pvc://c/net/model.onnx", "pvc://c/net/", "configmap://c"]
)
def test_a_file_or_its_folder_on_disk_or_on_a_volume(at, tmp_path, uri):
    mounts = {"pvc://c": tmp_path / "site", "configmap://c": tmp_path / "site/net"}
    assert doubles(load(at(uri), storage=Storage(mounts=mounts)))


def test_a_volume_that_is_not_mounted(at):
    with pytest.raises(LoadError, match="--mount pvc://c=FOLDER"):
        load(at("pvc://c/net"))


@pytest.mark.parametrize("path", ["net/model.onnx", "net/"])
def test_f20_weights_come_along_in_a_download(at, web, path):
    assert doubles(load(at(f"{web.url}/{path}?token=a")))
    assert web.asked == ["/net/model.onnx?token=a", "/net/weights.bin?token=a"]


def test_files_are_laid_beside_the_model(at, web, tmp_path):
    (tmp_path / "site/net/weights.bin").rename(tmp_path / "site/other.bin")
    files = [{"path": "weights.bin", "uri": f"{web.url}/other.bin"}]
    assert doubles(load(at("../site/net", files=files)))


def test_sha256_is_checked_and_spares_a_second_download(at, web, tmp_path):
    digest = hashlib.sha256((tmp_path / "site/net/model.onnx").read_bytes()).hexdigest()
    for _ in range(2):
        load(at(f"{web.url}/net/", sha256=digest))
    assert web.asked.count("/net/model.onnx") == 1
    for uri in "../site/net", f"{web.url}/net/":
        with pytest.raises(LoadError, match=f"source.sha256: .*has the SHA-256 {digest}"):
            load(at(uri, sha256="a" * 64))


def test_redirects_are_followed_and_hiccups_retried(at, web):
    web.scripted = [reply(503), reply(302, Location="/net/model.onnx")]
    assert doubles(load(at(f"{web.url}/net/latest")))


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (reply(404), "HTTP status 404"),
        (reply(200, Content_Length=999), "IncompleteRead"),
        (reply(302, Location="http://127.0.0.1:1/?signature=hunter2"), "not HTTPS"),
    ],
)
def test_a_failed_download_names_its_cause_and_not_its_signature(at, web, caplog, answer, words):
    caplog.set_level(logging.DEBUG)
    web.scripted = [answer]
    with pytest.raises(LoadError, match=words) as caught:
        load(at(f"{web.url}/net/model.onnx?signature=hunter2"))
    assert "hunter2" not in str(caught.value) + caplog.text


def test_a_server_that_is_not_trusted(at, web, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(LoadError, match="CERTIFICATE_VERIFY_FAILED"):
        load(at(f"{web.url}/net/"))


def test_the_hub_is_asked_for_the_revision_and_the_weights(at, tmp_path, monkeypatch):
    asked = []

    def download(repository, name, *, revision, cache_dir):
        asked.append((repository, revision, name))
        return tmp_path / "site" / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert doubles(load(at("hf://owner/repo@v2/net")))
    assert asked == [
        ("owner/repo", "v2", "net/model.onnx"),
        ("owner/repo", "v2", "net/weights.bin"),
    ]
