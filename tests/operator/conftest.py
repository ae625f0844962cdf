import pytest

from tests.operator.fakes import World


@pytest.fixture
def world() -> World:
    return World()


@pytest.fixture
def serving(world) -> World:
    """A model that is ready, on two pods."""
    world.apply(replicas=2)
    world.settle()
    assert world.ready["reason"] == "Serving"
    world.api.writes.clear()
    world.api.events.clear()
    return world
