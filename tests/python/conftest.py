import pytest

from tests.python.support import write
from tests.support.servers import Served, models_at


@pytest.fixture
def serve_folders(tmp_path, monkeypatch):
    """Starts a real server in this process, on the manifests in those folders."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    started = []

    def start(*folders, **settings):
        started.append(served := Served(models_at(*folders), load=False, **settings))
        served.on_loop(served.server.load()).result()
        return served

    yield start
    for served in started:
        served.stop()


@pytest.fixture
def python(tmp_path, serve_folders):
    """Serves one model, m, from tmp_path/m: python(class_body, **spec)."""
    return lambda body, **spec: serve_folders(write(tmp_path, body, **spec))
