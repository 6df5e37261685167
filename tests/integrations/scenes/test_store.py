import threading

import pytest

from gradsurgery_integrations.scenes import load_scene, store
from gradsurgery_integrations.scenes.store import PhotoStore
from tests.integrations.scenes.writers import make_shots, write_colmap_scene

PHOTO_BYTES = 32 * 24 * 3


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return load_scene(write_colmap_scene(tmp_path_factory.mktemp("scene"), make_shots(far=15)))


@pytest.fixture
def decoded(monkeypatch):
    """The thread of each decoding."""
    threads, decode = [], store.decode

    def watched(source):
        threads.append(threading.current_thread())
        return decode(source)

    monkeypatch.setattr(store, "decode", watched)
    return threads


@pytest.mark.parametrize(("room", "kept"), [(20, 20), (19, 11), (11, 3), (4, 0), (0, 0)])
def test_cache_and_read_ahead_share_the_bound(scene, decoded, room, kept, device):
    photos = PhotoStore(scene.sources, room * PHOTO_BYTES, device)
    for index in range(20):
        photos[index].rgb.zero_()  # a caller cannot spoil the cache
    decoded.clear()
    again = [photos[index].rgb.cpu() for index in range(20)]
    assert len(decoded) == 20 - kept
    assert all(rgb.allclose(scene.photo(index).rgb) for index, rgb in enumerate(again))


@pytest.mark.parametrize(("room", "ahead"), [(0, 2), (5, 5), (11, 8)])
def test_photos_that_are_announced_are_decoded_once_and_elsewhere(scene, decoded, room, ahead):
    expected = [scene.photo(index).rgb for index in range(20)]
    photos = PhotoStore(scene.sources, room * PHOTO_BYTES)
    decoded.clear()
    photos.read_ahead(range(20))
    photos.read_ahead(range(20))
    assert all(photos[index].rgb.equal(expected[index]) for index in range(20))
    assert len(decoded) == 20
    assert decoded.count(threading.current_thread()) == 20 - ahead


def test_damage_found_in_the_background_is_raised_by_name(tmp_path):
    photos = PhotoStore(load_scene(write_colmap_scene(tmp_path)).sources, 1e9)
    path = tmp_path / "images/far_03.png"
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match=r"far_03\.png: cannot be read"):
        photos.preload(range(12))
