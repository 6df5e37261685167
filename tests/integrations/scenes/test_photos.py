import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from gradsurgery_integrations.scenes import load_scene
from gradsurgery_integrations.scenes.raw.lens import Lens, sampling_grid
from tests.integrations.scenes.checks import assert_photos_match_views, photo_error
from tests.integrations.scenes.writers import (
    make_camera,
    make_shots,
    write_colmap_scene,
    write_images,
    write_model,
    write_transforms_scene,
)

RAMP = np.tile(np.arange(0, 256, 8, dtype=np.uint8), (24, 1))


def one_view(folder, name="a.png", camera=None):
    write_colmap_scene(folder, make_shots([name], near=0, camera=camera), points=0)
    return folder / "images" / name


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize(
    ("model", "distortion"),
    [
        ("SIMPLE_RADIAL", (-0.3,)),
        ("RADIAL", (0.3, 0.1)),
        ("OPENCV", (0.2, -0.1, 0.03, -0.02)),
        ("FOV", (1.2,)),
        ("OPENCV_FISHEYE", (0, 0, 0, 0)),
        ("SIMPLE_RADIAL_FISHEYE", (-0.1,)),
        ("THIN_PRISM_FISHEYE", (0.05, 0, 0.01, 0, 0, 0, 0.02, 0)),
    ],
)
@pytest.mark.parametrize("downscale", [1, 2])
def test_distortion_is_removed(tmp_path, model, distortion, downscale):
    path = one_view(tmp_path / "lens", camera=make_camera(96, 72, model, distortion))
    assert_photos_match_views(load_scene(tmp_path / "lens", downscale=downscale))
    shutil.copy(path, one_view(tmp_path / "ignored", camera=make_camera(96, 72)))
    assert photo_error(load_scene(tmp_path / "ignored"), 0) > 0.05


def test_pixels_that_the_lens_never_saw_are_masked(tmp_path):
    one_view(tmp_path, camera=make_camera(64, 48, "SIMPLE_RADIAL", (0.5,)))
    mask = load_scene(tmp_path).photo(0).mask
    assert not mask[0, 0]
    assert mask[6:-6, 6:-6].all()


@pytest.mark.parametrize(
    ("downscale", "size"), [(1.5, (134, 101)), (2, (100, 76)), (3, (67, 50)), (5, (40, 30))]
)
@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_downscaled_photo_stays_aligned_at_odd_sizes(tmp_path, name, downscale, size):
    one_view(tmp_path, name, make_camera(201, 151))
    scene = load_scene(tmp_path, downscale=downscale)
    assert (scene.views[0].width, scene.views[0].height) == size
    assert_photos_match_views(scene, tolerance=0.025 if "jpg" in name else 0.01)


def test_large_jpeg_is_decoded_at_a_reduced_size_with_little_loss(tmp_path):
    write_model(tmp_path, make_shots(["a.jpg"], camera=make_camera(4001, 400)), points=0)
    noise = np.random.default_rng(0).integers(0, 256, (80, 800), np.uint8)
    Image.fromarray(noise).convert("RGB").resize((4001, 400)).save(tmp_path / "a.jpg", quality=95)
    exact = Image.open(tmp_path / "a.jpg").resize((1600, 160), Image.Resampling.BICUBIC)
    error = load_scene(tmp_path, max_width=1600).photo(0).rgb.numpy() * 255 - np.asarray(exact)
    assert error.std() < 4


def test_images_smaller_than_the_calibration(tmp_path):
    one_view(tmp_path, camera=make_camera(128, 96))
    write_images(tmp_path / "images", make_shots(["a.png"], near=0))
    scene = load_scene(tmp_path)
    assert scene.views[0].width == 32
    assert_photos_match_views(scene)


@pytest.mark.parametrize(
    ("calibration", "photo"),
    [
        ((518, 294, [518 * 1.1, 294 * 1.1 * 16 / 9, 259, 147]), (1280, 720)),  # stretched
        ((512, 336, [512 * 1.1, 512 * 1.1, 256, 168]), (900, 600)),  # cropped
    ],
)
def test_calibration_at_a_networks_working_size(tmp_path, calibration, photo):
    camera = make_camera(*calibration[:2])
    camera.params = calibration[2]
    write_model(tmp_path, make_shots(["a.png"], camera=camera))
    Image.new("RGB", photo).save(tmp_path / "a.png")
    expected = make_camera(*photo).calibration_matrix()
    np.testing.assert_allclose(load_scene(tmp_path).views[0].intrinsics, expected)
    Image.new("RGB", (photo[0], photo[1] + 60)).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match="not cropped or rotated"):
        load_scene(tmp_path)


def test_only_photos_above_max_width_are_shrunk(tmp_path):
    shots = make_shots(["a.png", "b.png"], camera=make_camera(50, 60))
    shots[1].camera = make_camera(201, 151)
    scene = load_scene(write_colmap_scene(tmp_path, shots), max_width=64)
    assert [(view.width, view.height) for view in scene.views] == [(50, 60), (64, 48)]
    assert "from up to 201 to 64 pixels" in scene.notes[0]
    assert_photos_match_views(scene)


@pytest.mark.parametrize("write", [write_colmap_scene, write_transforms_scene])
def test_reduced_copies_stand_in_for_the_images(tmp_path, write):
    write(tmp_path, make_shots(["s/a.jpg"], near=0, camera=make_camera(256, 192)))
    shutil.rmtree(tmp_path / "images")
    write_images(tmp_path / "images_4", make_shots(["s/a.png"], near=0, camera=make_camera(64, 48)))
    for downscale, width in ((4, 64), (8, 32)):
        scene = load_scene(tmp_path, downscale=downscale)
        assert scene.views[0].width == width
        assert_photos_match_views(scene)
    with pytest.raises(FileNotFoundError, match="a copy for a downscale of 4"):
        load_scene(tmp_path)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16"])
def test_every_pixel_format_gives_the_same_colours(tmp_path, mode):
    path = one_view(tmp_path, "a.tif" if mode == "CMYK" else "a.png")
    is_wide = mode == "I;16"
    image = Image.fromarray(RAMP.astype(np.uint16) * 257 if is_wide else RAMP)
    (image if is_wide else image.convert(mode)).save(path)
    photo = load_scene(tmp_path).photo(0)
    assert photo.rgb.dtype == torch.float32
    np.testing.assert_allclose(photo.rgb, np.dstack([RAMP / 255] * 3), atol=1e-6)
    assert photo.alpha is None
    assert photo.mask is None


@pytest.mark.parametrize("distortion", [0, -0.2])
@pytest.mark.parametrize("is_palette", [False, True])
def test_transparent_colour_does_not_bleed(tmp_path, distortion, is_palette):
    path = one_view(tmp_path, camera=make_camera(32, 24, "SIMPLE_RADIAL", (distortion,)))
    image = Image.fromarray((RAMP > 80).astype(np.uint8))
    image.putpalette([0, 255, 0, 255, 0, 0])
    image.info["transparency"] = 0
    (image if is_palette else image.convert("RGBA")).save(path)
    photo = load_scene(tmp_path, downscale=2).photo(0)
    assert (photo.alpha[:, :3] == 0).all()
    assert (photo.alpha[:, 8:] == 1).all()
    assert (photo.rgb[photo.alpha > 0] == torch.tensor([1.0, 0, 0])).all()


@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_exif_orientation_is_ignored_as_colmap_ignores_it(tmp_path, orientation):
    path = one_view(tmp_path)
    Image.open(path).save(path, exif=exif(orientation))
    assert_photos_match_views(load_scene(tmp_path))


def test_exif_orientation_applies_when_only_the_turned_image_fits(tmp_path):
    path = one_view(tmp_path)
    sideways = Image.open(path).transpose(Image.Transpose.ROTATE_90)
    sideways.save(path, exif=exif(6))
    assert_photos_match_views(load_scene(tmp_path))
    sideways.save(path)
    with pytest.raises(ValueError, match=r"a\.png: the image is 24x32 but its camera is 32x24"):
        load_scene(tmp_path)


@pytest.mark.parametrize(
    ("name", "white"), [("s/a.jpg.png", 255), ("s/a.png", 1), ("s/a.jpg", 255)]
)
def test_masks_are_found_and_reduced(tmp_path, name, white):
    one_view(tmp_path, "s/a.jpg")
    (tmp_path / "masks/s").mkdir(parents=True)
    Image.fromarray((RAMP > 80) * np.uint8(white)).save(tmp_path / "masks" / name)
    np.testing.assert_array_equal(load_scene(tmp_path).photo(0).mask, RAMP > 80)
    # A reduced pixel that is partly masked is left out.
    np.testing.assert_array_equal(
        load_scene(tmp_path, downscale=2).photo(0).mask, RAMP[::2, ::2] > 80
    )


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.9])
def test_damaged_image_is_named(tmp_path, name, kept):
    path = one_view(tmp_path, name)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"{name}: cannot be read as an image"):
        load_scene(tmp_path).photo(0)


@pytest.mark.parametrize(
    "fields",
    [
        {"camera_model": "EQUIRECTANGULAR"},
        {"camera_type": "spherical"},
        {"latlong": True},
        {"equirectangular": 1},
    ],
)
def test_panorama_has_a_pose_but_no_photo(tmp_path, fields):
    write_transforms_scene(tmp_path, **fields)
    assert len(load_scene(tmp_path, with_images=False).poses) == 12
    with pytest.raises(ValueError, match="panorama"):
        load_scene(tmp_path)


@pytest.mark.parametrize("downscale", [0, 0.5, float("nan")])
def test_downscale_below_one(tmp_path, downscale):
    with pytest.raises(ValueError, match="downscale must be at least 1"):
        load_scene(tmp_path, downscale=downscale)


def test_interpolated_warp_of_a_large_photo_is_within_a_fiftieth_of_a_pixel():
    camera = make_camera(900, 600, "OPENCV", (-0.3, 0.1, 0.003, -0.002))
    grid = sampling_grid(Lens(900, 600, 990, 990, 450, 300, "OPENCV", tuple(camera.params[4:])))
    x, y = np.random.default_rng(0).integers(0, (900, 600), (1000, 2)).T
    exact = camera.img_from_cam(np.column_stack([x - 449.5, y - 299.5, np.full(1000, 990.0)]))
    np.testing.assert_allclose((grid.numpy()[y, x] + 1) * (450, 300), exact, atol=0.02)
