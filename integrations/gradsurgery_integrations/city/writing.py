"""The city on disk, as an ordinary COLMAP scene."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
from PIL import Image

from gradsurgery_integrations.city.camera_paths import Pinhole, place_cameras
from gradsurgery_integrations.city.ground import paint_ground
from gradsurgery_integrations.city.layouts import LAYOUTS
from gradsurgery_integrations.city.raycast import RayCaster
from gradsurgery_integrations.city.sensors import Sensors
from gradsurgery_integrations.city.sparse_model import Snapshot, build_model
from gradsurgery_integrations.city.town import build_town


def write_city(
    folder: str | os.PathLike[str],
    *,
    layout: str = "block",
    seed: int = 0,
    width: int = 160,
    height: int = 112,
    aerial_views: int = 200,
    street_views: int = 58,
    texture: bool = True,
    second_camera: bool = False,
    auto_exposure: bool = False,
) -> Path:
    """Write `images/aerial/`, `images/street/` and `sparse/0/` into a new or empty folder.

    Args:
        folder: Where the scene goes. It is also the return value.
        layout: "block" is square. "anisotropic" is four times as long as it is wide.
        seed: Picks the buildings, trees and cars, and jitters the cameras.
        width: Of every image. The model has a point for every 770 pixels, and at least 6,000.
        height: Of every image.
        aerial_views: How many images are taken from the air.
        street_views: How many are taken from the street.
        texture: Give surfaces bricks and slabs, which only street views resolve.
        second_camera: Give the street views warmer colours and another tone curve.
        auto_exposure: Bring the middle of each image to one brightness.
    """
    folder = Path(folder)
    if layout not in LAYOUTS:
        raise ValueError(f"unknown layout {layout!r}; expected one of {', '.join(LAYOUTS)}")
    if min(width, height) < 2:
        raise ValueError(f"images must be at least 2x2, got {width}x{height}")
    if min(aerial_views, street_views) < 0 or aerial_views + street_views < 2:
        raise ValueError(
            f"expected at least 2 views, got {aerial_views} aerial and {street_views} street"
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder}: already exists; the city needs a new or empty folder")

    plan = LAYOUTS[layout]
    # Separate streams keep the city the same whatever the number and size of its views.
    town_rng, camera_rng, point_rng = map(
        np.random.default_rng, np.random.SeedSequence(seed).spawn(3)
    )
    town = build_town(plan, town_rng)
    caster = RayCaster(town.solids, paint_ground(plan, town), plan.horizon, texture)
    sensors = Sensors(second_camera, auto_exposure)
    cameras = place_cameras(plan, camera_rng, aerial_views, street_views, width, height)

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:  # an interrupted run leaves no half scene
        draft = Path(name)
        snapshots = _photograph(caster, sensors, cameras, draft / "images")
        (draft / "sparse/0").mkdir(parents=True)
        build_model(snapshots, point_rng).write_binary(draft / "sparse/0")
        for part in ("images", "sparse"):
            (draft / part).rename(folder / part)
    return folder


def _photograph(
    caster: RayCaster, sensors: Sensors, cameras: list[Pinhole], folder: Path
) -> list[Snapshot]:
    def take(camera: Pinhole) -> Snapshot:
        pixels, depths = caster.render(camera)
        pixels = sensors.develop(pixels, is_street=camera.name.startswith("street"))
        snapshot = Snapshot(camera, pixels, depths)
        path = folder / camera.name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(snapshot.pixels).save(path, compress_level=1)
        return snapshot

    with ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS) as pool:
        return list(pool.map(take, cameras))
