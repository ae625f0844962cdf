import pytest

from tests.ensembles.support import Ensembles


@pytest.fixture
def serve_all(tmp_path):
    started = []

    def start(*ensembles, **members):
        started.append(Ensembles(tmp_path, ensembles, members))
        return started[-1]

    yield start
    for served in started:
        served.stop()
