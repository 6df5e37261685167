import pytest

from gradsurgery_integrations.city import write_city
from gradsurgery_integrations.scenes import load_scene


@pytest.fixture(scope="session")
def city(tmp_path_factory):
    folder = tmp_path_factory.mktemp("city")
    return load_scene(write_city(folder, width=48, height=32, aerial_views=24, street_views=16))
