import pytest

from tests.integrations.repos.toy_scene import make_scene


@pytest.fixture(scope="session")
def scene():
    return make_scene()
