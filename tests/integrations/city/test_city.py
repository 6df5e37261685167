import numpy as np
import pycolmap
import pytest

from gradsurgery_integrations.cameras import split_cameras
from gradsurgery_integrations.city import LAYOUTS, raycast, write_city
from gradsurgery_integrations.city.camera_paths import place_cameras
from gradsurgery_integrations.city.ground import paint_ground
from gradsurgery_integrations.city.town import build_town
from gradsurgery_integrations.scenes import load_scene

SMALL = {"width": 40, "height": 28, "aerial_views": 4, "street_views": 2}


@pytest.fixture(scope="module")
def cities(tmp_path_factory):
    return {
        layout: write_city(tmp_path_factory.mktemp(layout), layout=layout, width=64, height=44)
        for layout in LAYOUTS
    }


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_city_is_a_hybrid_capture(cities, layout):
    scene = load_scene(cities[layout])
    assert [view.name[:6] for view in scene.views] == ["aerial"] * 200 + ["street"] * 58
    assert scene.test_indices == list(range(0, 258, 8))
    assert np.median(scene.depths[:200]) > 2 * np.median(scene.depths[200:])
    assert min(scene.photo(index).rgb.std() for index in range(258)) > 0.08


@pytest.mark.parametrize("layout", LAYOUTS)
def test_points_lie_on_what_their_views_show(cities, layout):
    scene, model = load_scene(cities[layout]), pycolmap.Reconstruction(cities[layout] / "sparse/0")
    assert 4000 < len(scene.points) < 8000
    model.update_point_3d_errors()
    assert 0.05 < model.compute_mean_reprojection_error() < 1
    assert min(point.track.length() for point in model.points3D.values()) >= 2
    errors = []
    for index in range(0, 258, 4):
        rgb = scene.photo(index).rgb.numpy()
        for seen in model.find_image_with_name(scene.views[index].name).points2D:
            x, y = seen.xy.astype(int)
            errors.append(rgb[y, x] - model.points3D[seen.point3D_id].color / 255)
    assert np.median(np.abs(errors)) < 0.04


@pytest.mark.parametrize(("layout", "low", "high"), [("block", 1, 1), ("anisotropic", 0.3, 0.7)])
def test_share_of_street_views_that_the_median_split_calls_near(cities, layout, low, high):
    labels = split_cameras(load_scene(cities[layout]).poses, "median").labels
    assert low <= np.mean(labels[200:] == 0) <= high


def test_seed_decides_the_city(tmp_path):
    first, again, other = (
        contents(write_city(tmp_path / name, seed=seed, **SMALL))
        for name, seed in (("a", 1), ("b", 1), ("c", 2))
    )
    assert first == again
    assert all(first[path] != other[path] for path in first if path.suffix == ".png")


def test_culling_changes_no_pixel(monkeypatch):
    plan, rng = LAYOUTS["block"], np.random.default_rng(0)
    town = build_town(plan, rng)
    world = (town.solids, paint_ground(plan, town), plan.horizon)
    cameras, count = place_cameras(plan, rng, 2, 6, 32, 24), len(town.solids)
    culled = list(map(raycast.RayCaster(*world).render, cameras))

    everything = (np.array([[[0, count]]]), np.arange(count))
    monkeypatch.setattr(raycast, "_shadow_cells", lambda *_: everything)
    whole_image = np.tile([0, 0, 32 * raycast.RAYS, 24 * raycast.RAYS], (count, 1))
    monkeypatch.setattr(raycast.RayCaster, "_outlines", lambda *_: whole_image)
    for found, expected in zip(culled, map(raycast.RayCaster(*world).render, cameras), strict=True):
        np.testing.assert_array_equal(found[0], expected[0])
        np.testing.assert_allclose(found[1], expected[1], rtol=1e-6)


@pytest.mark.parametrize(("aerial", "street"), [(3, 0), (0, 2), (1, 1)])
def test_fewest_views(tmp_path, aerial, street):
    write_city(tmp_path, width=8, height=6, aerial_views=aerial, street_views=street)
    assert len(load_scene(tmp_path).views) == aerial + street


def test_existing_files_are_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="new or empty folder"):
        write_city(tmp_path, **SMALL)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_interrupted_run_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("gradsurgery_integrations.city.writing.build_model", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_city(tmp_path, **SMALL)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "ring"}, "block, anisotropic"),
        ({"width": 0}, "at least 2x2"),
        ({"street_views": -1}, "at least 2 views"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        write_city(tmp_path, **options)


def photos(folder, **options):
    size = {"width": 240, "height": 168, "aerial_views": 3, "street_views": 3}
    scene = load_scene(write_city(folder, **size, **options))
    return np.stack([scene.photo(index).rgb.numpy() for index in range(6)])


def test_only_street_views_resolve_the_texture(tmp_path):
    change = photos(tmp_path / "bricks") - photos(tmp_path / "plain", texture=False)
    assert change[3:].std() > 0.005 > 10 * change[:3].std()
    assert abs(change.mean()) < 0.001


def test_second_camera_and_auto_exposure(tmp_path):
    clean, warm = photos(tmp_path / "clean"), photos(tmp_path / "warm", second_camera=True)
    assert (warm[:3] == clean[:3]).all()
    assert (warm[3:, ..., 2].mean(axis=(1, 2)) < 0.9 * clean[3:, ..., 2].mean(axis=(1, 2))).all()
    metered = photos(tmp_path / "metered", auto_exposure=True)
    before, after = (each[:, 42:126, 60:180].mean(axis=(1, 2, 3)) for each in (clean, metered))
    assert after.std() < 0.2 * before.std()


def test_points_grow_with_the_images(tmp_path, monkeypatch):
    monkeypatch.setattr("gradsurgery_integrations.city.sparse_model.FEWEST_POINTS", 0)
    small, large = (
        len(load_scene(write_city(tmp_path / str(n), width=48 * n, height=32 * n)).points)
        for n in (1, 2)
    )
    assert 2.5 < large / small < 4.5
