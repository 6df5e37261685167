import numpy as np
import pytest
from PIL import Image

from gradsurgery_integrations.scenes import load_scene
from tests.integrations.scenes.writers import make_shots, write_colmap_scene, write_transforms_scene

NAMES = ["left/a.jpg", "left/b.1.jpg", "right/a.jpg"]


def keep(index):
    """A different mask for each photo."""
    return np.tile(np.arange(32) >= 8 * (index + 1), (24, 1))


def save(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path)


@pytest.mark.parametrize("write", [write_colmap_scene, write_transforms_scene])
@pytest.mark.parametrize(
    "pattern",
    [
        "masks/{folder}/{stem}.jpg.png",
        "masks/{folder}/{stem}.mask.png",
        "masks/{folder}/{stem}.jpg.mask.png",
        "Masks/{folder}/{upper}.PNG",
        "mask/{folder}/{stem}.tif",
        "masks_2/{folder}/{stem}.png",
        "masks/images/{folder}/{stem}.png",
        "images_mask/{folder}/{stem}.png",
        "images/{folder}/{stem}.jpg.mask.png",
        "images/{folder}/{stem}_mask.png",
        "images/{folder}/mask_{stem}.png",
        "images/{folder}/.mask/{stem}.png",
        "images/{folder}/_mask/{stem}.png",
        "images/{folder}/dynamic_mask_{stem}.png",
    ],
)
def test_each_photo_gets_its_own_mask(tmp_path, write, pattern):
    write(tmp_path, make_shots(NAMES))
    for index, name in enumerate(NAMES):
        folder, stem = name[:-4].split("/")
        path = tmp_path / pattern.format(folder=folder, stem=stem, upper=stem.upper())
        save(path, keep(index) != ("dynamic" in pattern))
    scene = load_scene(tmp_path)
    assert scene.notes == ("Found masks for 3 of 3 photos.",)
    for index in range(3):
        np.testing.assert_array_equal(scene.photo(index).mask, keep(index))


def test_masks_that_fit_no_photo_or_several_are_named(tmp_path):
    write_colmap_scene(tmp_path, make_shots(NAMES))
    unused = ["images/left/c.mask.png", "masks/a.png", "masks/c.png", "sky_masks/left/a.png"]
    for name in (*unused, "masks/b.1.png", "masks_2/b.1.png"):
        save(tmp_path / name, keep(0))
    scene = load_scene(tmp_path)
    assert [scene.photo(index).mask is not None for index in range(3)] == [False, True, False]
    assert scene.notes[1] == f"4 mask files match no photo and are not used: {', '.join(unused)}."


def test_photos_of_a_mask_are_not_masks(tmp_path):
    scene = load_scene(write_colmap_scene(tmp_path, make_shots(["1.png", "mask_1.png"])))
    assert scene.notes == ()
    assert scene.photo(0).mask is None


@pytest.mark.parametrize(
    ("hidden", "kept"),
    [
        ((0, 0, 0, 255), (255, 255, 255, 255)),
        ((0, 0, 0, 250), (255, 255, 255, 254)),
        ((255, 255, 255, 0), (0, 0, 0, 255)),
        ((0, 0, 0), (255, 0, 0)),
    ],
)
def test_a_mask_is_its_alpha_only_where_that_hides_something(tmp_path, hidden, kept):
    write_colmap_scene(tmp_path, make_shots(["a.png"]))
    save(tmp_path / "masks/a.png", np.where(keep(0)[..., None], kept, hidden).astype(np.uint8))
    np.testing.assert_array_equal(load_scene(tmp_path).photo(0).mask, keep(0))
